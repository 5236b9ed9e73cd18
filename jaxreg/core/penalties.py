"""Penalties on the coefficients. The intercept is never penalised."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg.core.losses import Loss, Squared
from jaxreg.errors import InputError


class Penalty(Protocol):
    """A penalty on w. It is a pytree, so its numbers are traced."""

    def value(self, w: Array) -> Array:
        """The penalty, a scalar."""

    def gradient(self, w: Array) -> Array:
        """∂value/∂w, written out."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class L2:
    """The ridge penalty λ/2·‖w‖²."""

    lam: ArrayLike = 1.0

    def value(self, w: Array) -> Array:
        return 0.5 * jnp.sum(jnp.asarray(self.lam, w.dtype) * w**2)

    def gradient(self, w: Array) -> Array:
        return jnp.asarray(self.lam, w.dtype) * w


def ridge_strength(loss: Loss, penalty: Penalty | None) -> ArrayLike:
    """λ of a least-squares or ridge problem. Any other problem is refused."""
    if type(loss) is not Squared:
        raise InputError(f"loss must be jaxreg.Squared(), not {loss!r}")
    if penalty is None:
        return 0.0
    if type(penalty) is not L2:
        raise InputError(f"penalty must be None or jaxreg.L2(lam), not {penalty!r}")
    if np.ndim(penalty.lam):
        raise InputError(f"the penalty's lam (λ) must be one number, not {penalty.lam!r}")
    return penalty.lam
