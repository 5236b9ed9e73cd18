"""Checks of a device against the host. They need no pytest, so that bench/gpu.py can run them."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import jax
import numpy as np
from numpy.testing import assert_allclose
from streams import MODELS, assert_same, table

import jaxreg
from jaxreg import backend
from jaxreg.data import device as on_device


@contextmanager
def as_accelerator():
    """Small problems take the way of large ones on a GPU, in several blocks, on any device."""
    with (
        patch.object(backend, "is_accelerator", lambda device: device is not None),
        patch.multiple(on_device, LEAST_CELLS=0, _MOST_CELLS=1200),
    ):
        yield


def put(device, *arrays):
    with jax.enable_x64(True):
        return jax.device_put(arrays, device)


def model(name, device):
    (X, targets, weights), (target, keywords) = (
        table(offset=1e4 * (name != "no intercept")),
        MODELS[name],
    )
    X[weights == 0], y, keywords = np.nan, targets[target], {"weights": weights, **keywords}
    expected = jaxreg.fit(X, y, **keywords)
    assert_same(jaxreg.fit(*put(device, X, y), **keywords), expected)
    assert_same(jaxreg.fit(X, y, device=device, **keywords), expected)


def resident_rows_stay(device):
    X, targets, _ = table(20_000)
    fetched, fetch = [], on_device.DeviceMatrix.__getitem__

    def counted(self, rows):
        fetched.append(len(block := fetch(self, rows)))
        return block

    with (
        patch.object(on_device.DeviceMatrix, "__getitem__", counted),
        patch("jaxreg.design.evaluation._HELD_CELLS", 0),
    ):
        for y, loss in (targets["y"], jaxreg.Squared()), (targets["binary"], jaxreg.Logistic()):
            assert_same(jaxreg.fit(*put(device, X, y), loss=loss), jaxreg.fit(X, y, loss=loss))
    assert 0 < sum(fetched) < len(X) / 2  # a few samples, over all the passes


def hard_problems_and_folds(device):
    X, targets, _ = table()
    X, y = np.column_stack([X, X[:, 0], X[:, 1] + 1e-7 * X[:, 2] ** 2]), targets["y"]
    assert_same(jaxreg.fit(*put(device, X, y)), jaxreg.fit(X, y))
    found, expected = jaxreg.tune(*put(device, X[:, :4], y)), jaxreg.tune(X[:, :4], y)
    assert_allclose(found.scores, expected.scores, rtol=1e-10)
    median = partial(jaxreg.fit, loss=jaxreg.Quantile())
    assert_same(median(*put(device, X[:, :4], y)), median(X[:, :4], y))
    batches = [(X[:600, :4], y[:600]), put(device, X[600:, :4], y[600:])]
    assert_same(jaxreg.fit_batches(batches, device=device), jaxreg.fit(X[:, :4], y))


def float32_keeps_its_digits(device):
    """TF32 would leave three."""
    rng = np.random.default_rng(0)
    X, w = rng.standard_normal((4096, 128), np.float32), rng.standard_normal((128, 64), np.float32)
    exact = X.astype(float) @ w
    X, w, y = put(device, X, w, exact.astype(np.float32))
    with jax.enable_x64(False):
        assert_allclose(jaxreg.predict(jaxreg.Params(w, None), X), exact, atol=1e-4)
        assert_allclose(jaxreg.solve(X, y).params.w, w, atol=1e-4)
        assert_allclose(jaxreg.train(jaxreg.Params(0 * w, None), X, y, 0.9, 40)[0].w, w, atol=2e-5)
    assert_allclose(jaxreg.fit(X, y).coef, w, atol=1e-6)


def gradient_steps(device):
    X, targets, _ = table(70_000)
    for size in None, 2**16:
        solver = jaxreg.GradientDescent(0.1, 20, batch_size=size)
        fit = partial(jaxreg.fit, X, targets["binary"], loss=jaxreg.Logistic(), solver=solver)
        assert_allclose(fit(device=device).history, fit(device="cpu").history, rtol=1e-10)


CHECKS = {name: partial(model, name) for name in MODELS} | {
    check.__name__.replace("_", " "): check
    for check in (
        resident_rows_stay,
        hard_problems_and_folds,
        float32_keeps_its_digits,
        gradient_steps,
    )
}
