"""How often a fit reads its rows. A change that costs a pass must say so here."""

import numpy as np
import pytest
from streams import MODELS, table

import jaxreg
from jaxreg.data import dataset

# The passes over an array, and over a stream.
PASSES = {
    "least squares": (1, 1),
    "no intercept": (1, 1),
    "two targets": (2, 1),
    "lasso": (2, 1),
    "net": (2, 1),
    "logistic": (6, 7),
    "softmax": (9, 10),
    "poisson": (8, 10),
    "huber": (21, 22),
}


def passes_over_an_array(job, monkeypatch):
    passes, map_reduce = [], dataset.map_reduce
    with monkeypatch.context() as patch:
        patch.setattr(dataset, "map_reduce", lambda *args: passes.append(1) or map_reduce(*args))
        job()
    return len(passes)


def passes_over_a_stream(X, y, keywords):
    passes = []

    def batches():
        passes.append(1)
        return zip(np.array_split(X, 3), np.array_split(y, 3), strict=True)

    jaxreg.fit_batches(batches, **keywords)
    return len(passes)


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_takes_no_more_passes_than_it_needs(name, monkeypatch):
    X, targets, _ = table()
    target, keywords = MODELS[name]
    y = targets[target]
    over_array, over_stream = PASSES[name]
    assert 0 < passes_over_an_array(lambda: jaxreg.fit(X, y, **keywords), monkeypatch) <= over_array
    assert 0 < passes_over_a_stream(X, y, keywords) <= over_stream
