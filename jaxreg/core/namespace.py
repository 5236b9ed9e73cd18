"""For code that is written once and runs on both NumPy and JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg

Matrix = Any  # a NumPy or a JAX array


def libraries(array: Matrix) -> tuple[Any, Any]:
    """The `numpy` and `scipy.linalg` that go with this array."""
    return (jnp, jax.scipy.linalg) if isinstance(array, jax.Array) else (np, scipy.linalg)
