"""Every kind of block keeps one contract, and a new kind needs no change to any solver."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from streams import MODELS, assert_same, table

import jaxreg
from jaxreg.data.device import DeviceWindows
from jaxreg.data.matrices import SparseMatrix
from jaxreg.linalg.blocks import Block, DenseBlock, InterceptBlock


class ShiftedSparseBlock(Block):
    """It takes the shift off after each product, which will do for columns near zero."""

    def __init__(self, matrix, shift=None):
        self.matrix, self.shape = matrix, matrix.shape
        self.shift = np.zeros(self.shape[1]) if shift is None else shift

    def matvec(self, w):
        return self.matrix @ w - self.shift @ w

    def rmatvec(self, v):
        return self.matrix.T @ v - np.outer(self.shift, v.sum(axis=0))

    def gram(self, weights=None, columns=None):
        weights = np.ones((self.shape[0], 1)) if weights is None else weights
        products = (self.matrix.T @ self.matrix.multiply(weights)).toarray()
        gram = products - (self.matrix.T @ weights) * self.shift
        gram -= np.outer(self.shift, self.rmatvec(weights))
        return gram if columns is None else gram[np.ix_(columns, columns)]

    def dense(self, columns=None):
        return (self.matrix.toarray() - self.shift)[:, slice(None) if columns is None else columns]

    def shifted(self, shift):
        return ShiftedSparseBlock(self.matrix, self.shift + shift)


def on_device(X):
    windows = DeviceWindows(X, jax.devices()[0])
    return windows.block(windows.ranges[0], range(len(X)))


KINDS = {
    "dense": DenseBlock,
    "float32": lambda X: DenseBlock(X.astype(np.float32)),
    "strided": lambda X: DenseBlock(X.repeat(2, axis=1)[:, ::2]),
    "copy": lambda X: DenseBlock(X.copy(order="F"), is_copy=True),
    "device": on_device,
    "sparse": lambda X: ShiftedSparseBlock(sparse.csr_array(X)),
}


@pytest.mark.parametrize("has_intercept", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 2**32), n=st.integers(5, 8), is_shifted=st.booleans())
def test_a_block_is_its_dense_matrix(kind, has_intercept, seed, n, is_shifted):
    rng = np.random.default_rng(seed)
    X = rng.integers(-3, 4, (n, 4)).astype(float)
    shift, given = rng.standard_normal(4) * is_shifted, X.copy()
    block, A = KINDS[kind](given).shifted(shift), X - shift
    if has_intercept:
        block, A = InterceptBlock(block), np.column_stack([np.ones(n), A])
    w, v, weights = rng.random((A.shape[1], 2)), rng.random((n, 2)), rng.random((n, 1))
    columns = np.array([0, 2, 3])

    assert block.shape == A.shape
    assert_allclose(block.dense(), A)
    assert_allclose(block.dense(columns), A[:, columns])
    assert_allclose(block.matvec(w), A @ w, atol=1e-13)
    assert_allclose(block.rmatvec(v), A.T @ v, atol=1e-13)
    assert_allclose(block.gram(), A.T @ A, atol=1e-13)
    expected = A[:, columns].T @ (weights * A[:, columns])
    assert_allclose(block.gram(weights, columns), expected, atol=1e-13)
    assert_array_equal(given, X)


@pytest.mark.parametrize("name", MODELS)
def test_a_new_kind_of_block_serves_every_model(name, monkeypatch):
    (X, targets, weights), (target, keywords) = table(), MODELS[name]
    X = X * (abs(X) > 0.5)
    expected = jaxreg.fit(X, targets[target], weights=weights, **keywords)
    grams, gram = [], ShiftedSparseBlock.gram
    monkeypatch.setattr(ShiftedSparseBlock, "gram", lambda *args: grams.append(1) or gram(*args))
    monkeypatch.setattr(SparseMatrix, "block", lambda X, rows: ShiftedSparseBlock(X.matrix[rows]))
    monkeypatch.setattr("jaxreg.design.evaluation._HELD_CELLS", 0)
    found = jaxreg.fit(sparse.csr_array(X), targets[target], weights=weights, **keywords)
    assert_same(found, expected)
    assert grams
