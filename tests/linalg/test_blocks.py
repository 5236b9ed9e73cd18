"""Every kind of block keeps one contract."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxreg.data.device import DeviceWindows
from jaxreg.linalg.blocks import DenseBlock, InterceptBlock
from jaxreg.linalg.sparse_blocks import CategoricalBlock, Factor, PartlyDenseBlock, SparseBlock


def on_device(X):
    windows = DeviceWindows(X, jax.devices()[0])
    return windows.block(windows.ranges[0], range(len(X)))


def as_codes(X):
    """The first and last columns must be numbers, and the two between them indicators."""
    codes = np.where(X[:, 1:3].any(axis=1), X[:, 1:3].argmax(axis=1), 2)
    return PartlyDenseBlock(
        CategoricalBlock([Factor(codes, 1, 2)], 4), np.array([0, 3]), X[:, [0, 3]]
    )


KINDS = {
    "dense": DenseBlock,
    "float32": lambda X: DenseBlock(X.astype(np.float32)),
    "strided": lambda X: DenseBlock(X.repeat(2, axis=1)[:, ::2]),
    "copy": lambda X: DenseBlock(X.copy(order="F"), is_copy=True),
    "device": on_device,
    "sparse": lambda X: SparseBlock(sparse.csr_array(np.vstack([X, X])), len(X), 2 * len(X)),
    "codes": as_codes,
}


@pytest.mark.parametrize("has_intercept", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 2**32), n=st.integers(5, 8), is_shifted=st.booleans())
def test_a_block_is_its_dense_matrix(kind, has_intercept, seed, n, is_shifted):
    rng = np.random.default_rng(seed)
    X = rng.integers(-3, 4, (n, 4)).astype(float)
    X[:, 1:3] = np.eye(3)[rng.integers(3, size=n), :2]
    shift, given = rng.standard_normal(4) * (rng.random(4) < 0.6) * is_shifted, X.copy()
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
    assert_allclose(block.squares(v), A.T**2 @ v, atol=1e-13)
    assert_allclose(block.extremes(), [A.min(axis=0), A.max(axis=0)])
    assert_allclose(
        block.with_columns(columns).matvec(w[columns]), A[:, columns] @ w[columns], atol=1e-13
    )
    assert_array_equal(given, X)


@given(seed=st.integers(0, 2**32), widths=st.lists(st.integers(0, 6), min_size=1, max_size=5))
def test_factors_that_share_a_sweep_keep_their_products(seed, widths):
    rng = np.random.default_rng(seed)
    starts = np.cumsum([0, *widths])
    factors = [
        Factor(rng.integers(w + 1, size=200), at, w) for at, w in zip(starts, widths, strict=False)
    ]
    A = np.hstack([np.eye(each.width + 1)[each.codes, :-1] for each in factors])
    block = CategoricalBlock(factors, starts[-1])
    w, v = rng.random((starts[-1], 2)), rng.random((200, 2))
    assert_allclose(block.matvec(w), A @ w)
    assert_allclose(block.rmatvec(v), A.T @ v)
    assert_allclose(block.gram(v[:, :1]), A.T @ (v[:, :1] * A))
    assert_array_equal(block.gram(), A.T @ A)
