"""Many fits in one process: one after another, and at once."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from streams import MODELS, table
from threadpoolctl import threadpool_info

import jaxreg
from jaxreg.traced import descent_scan


def test_a_thousand_shapes_leave_nothing_behind(rng, compilations):
    def fit_shapes(shapes):
        for at in shapes:
            X, penalty = rng.standard_normal((20 + at, 1 + at % 23)), [None, jaxreg.L2(1)][at % 2]
            jaxreg.fit(X, X[:, 0] + rng.random(len(X)), penalty=penalty).predict(X)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    fit_shapes(range(50))
    compilations.clear()
    tracemalloc.start()
    grown = fit_shapes(range(50, 1050))
    tracemalloc.stop()
    assert grown < 200_000
    assert not compilations


@pytest.mark.slow
def test_only_recent_programs_of_gradient_descent_are_kept(rng):
    def programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    def fit(rows):
        X = rng.standard_normal((rows, 1))
        jaxreg.fit(X, X[:, 0], loss=jaxreg.Huber(1.0), solver=jaxreg.GradientDescent(0.1, 1))

    fit(9)
    before = programs()
    for rows in range(10, 18 + descent_scan._KEPT_PROGRAMS):
        fit(rows)
    assert programs() <= before + descent_scan._KEPT_PROGRAMS


def test_fits_in_several_threads():
    small, large = table(), table(400_000)
    jobs = [(small, *each) for each in MODELS.values()]
    jobs += [
        (small, "y", {"solver": jaxreg.GradientDescent()}),
        (small, "y", {"loss": jaxreg.Quantile()}),
    ]
    jobs += [(large, *MODELS[name]) for name in ("least squares", "lasso", "logistic")]

    def fit(job):
        (X, targets, _), target, keywords = job
        return np.append(*jaxreg.fit(X, targets[target], **keywords).params)

    expected, pools = list(map(fit, jobs)), threadpool_info()
    with ThreadPoolExecutor(6) as pool:
        for found, right in zip(pool.map(fit, jobs * 2), expected * 2, strict=True):
            assert_allclose(found, right, rtol=1e-11)
    assert threadpool_info() == pools
    assert not jax.config.jax_enable_x64
