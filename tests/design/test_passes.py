"""How often a fit reads its rows, and what a pass hands back."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from streams import MODELS, table

import jaxreg
from jaxreg.api.records import decode, encode
from jaxreg.data import dataset, sources
from jaxreg.data.sources import Stream
from jaxreg.design import streaming

# The passes over an array, and over a stream. A change that costs one more must say so here.
PASSES = {
    "least squares": (1, 1),
    "no intercept": (1, 1),
    "two targets": (2, 1),
    "lasso": (2, 1),
    "net": (2, 1),
    "logistic": (7, 8),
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


class AcrossHosts(Stream):
    """Sends each batch's result through JSON, as the hosts of one run do."""

    def reduce(self, visit, merge):
        def travel(batch, start):
            return decode(json.loads(json.dumps(encode(visit(batch, start)))))

        return super().reduce(travel, merge)


@pytest.mark.parametrize("name", [*MODELS, "almost dependent", "corrected"])
def test_the_result_of_every_pass_can_travel_between_hosts(name, monkeypatch):
    monkeypatch.setattr(sources, "_JOINED_CELLS", 0)
    X, targets, _ = table()
    target, keywords = MODELS.get(name, ("y", {}))
    if name == "almost dependent":
        X[:, 3] = X[:, 0] + 1e-7 * X[:, 3]
    if name == "corrected":  # in float64, on a second pass
        X[:, 3] = X[:, 0] + 0.05 * X[:, 3]
        monkeypatch.setattr(streaming, "_WORTH_A_PASS", 0)
    y = targets[target]
    batches = list(zip(np.array_split(X, 3), np.array_split(y, 3), strict=True))
    found = jaxreg.fit_batches(AcrossHosts(batches), **keywords)
    assert_allclose(found.coef, jaxreg.fit(X, y, **keywords).coef, rtol=1e-10, atol=1e-13)
