"""For code that is written once and runs on both NumPy and JAX arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.core.deferred import (
    is_jax,
    jax,
    jax_linalg,
    jax_special,
    jnp,
)

AnyArray = Any  # a NumPy or a JAX array


def namespace(array: AnyArray) -> Any:
    """The `numpy` that goes with this array."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def like(array: AnyArray, value: Any) -> AnyArray:
    """The value as an array of the same kind and dtype."""
    return namespace(array).asarray(value, array.dtype)


def log_gamma(values: AnyArray) -> AnyArray:
    if is_jax(values):
        return jax_special.gammaln(values)
    from scipy.special import gammaln  # slow to import, and only counts need it

    return gammaln(values)


def repeat_while(condition: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    """A while loop, which is compiled if the state starts with a JAX array."""
    if is_jax(state[0]):
        return jax.lax.while_loop(condition, step, state)
    while condition(state):
        state = step(state)
    return state


def apply_if(condition: AnyArray, function: Callable[[Any], Any], state: Any) -> Any:
    """function(state) if the condition holds, and otherwise the state."""
    if is_jax(condition):
        return jax.lax.cond(condition, function, lambda same: same, state)
    return function(state) if condition else state


def pivoted_qr(A: AnyArray) -> tuple[AnyArray, AnyArray]:
    """R and the order of the columns, largest remainder first."""
    if is_jax(A):
        return jax_linalg.qr(A, mode="r", pivoting=True)  # type: ignore[return-value]
    import scipy.linalg  # slow to import, and only hard problems need it

    return scipy.linalg.qr(A, mode="r", pivoting=True, check_finite=False)


def solve_upper(R: AnyArray, B: AnyArray) -> AnyArray:
    """R⁻¹B for an upper triangular R, by back substitution."""
    if is_jax(R):
        return jax_linalg.solve_triangular(R, B)
    # SciPy's triangular solve has a thread pool of its own, which stalls for milliseconds while
    # NumPy's is still spinning. On a triangle, NumPy's general solver swaps no rows.
    if len(R) <= 48:
        return np.linalg.solve(R, B)
    half = len(R) // 2
    lower = solve_upper(R[half:, half:], B[half:])
    return np.concatenate([solve_upper(R[:half, :half], B[:half] - R[:half, half:] @ lower), lower])


def invert_upper(R: AnyArray) -> AnyArray:
    """R⁻¹ for an upper triangular R."""
    if is_jax(R):
        return solve_upper(R, jnp.eye(len(R), dtype=R.dtype))
    if len(R) <= 48:
        return np.linalg.inv(R)
    half, inverse = len(R) // 2, np.zeros(R.shape)
    inverse[:half, :half] = invert_upper(R[:half, :half])
    inverse[half:, half:] = corner = invert_upper(R[half:, half:])
    inverse[:half, half:] = solve_upper(R[:half, :half], -R[:half, half:] @ corner)
    return inverse
