"""A user's own loss: one elementwise function, with derivatives from autodiff."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.deferred import (
    Array,
    jax,
    jnp,
    once_loaded,
)
from jaxreg.core.devices import on_cpu
from jaxreg.core.losses import Loss
from jaxreg.errors import InputError

_CHUNKS = 2**10, 2**13  # NumPy arrays go to JAX in these sizes, so that little is compiled


class CustomLoss(Loss):
    """function(prediction, y, *numbers), written with `jax.numpy`. The numbers are traced."""

    title = "Regression with a custom loss"
    is_convex = False  # as far as anyone knows

    def __init__(self, function: Callable[..., Any], *numbers: Any) -> None:
        self.function, self.numbers = function, numbers

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", "function")
        return f"CustomLoss({', '.join([name, *map(repr, self.numbers)])})"

    def tree_flatten(self) -> tuple[Any, Any]:
        if isinstance(self.function, jax.tree_util.Partial):
            return (self.function, self.numbers), None
        return (None, self.numbers), self.function

    @classmethod
    def tree_unflatten(cls, function: Any, children: Any) -> "CustomLoss":
        return cls(function or children[0], *children[1])

    def value(self, prediction: Array, y: Array) -> Array:
        try:
            values = jnp.asarray(self.function(prediction, y, *self.numbers))
        except (TypeError, ValueError) as error:
            raise InputError(
                "the loss function must take (prediction, y) as arrays, and be written with "
                f"jax.numpy, with jnp.where in place of if. It raised: {str(error)[:200]}"
            ) from error
        if values.shape != prediction.shape:
            raise InputError(
                "the loss function must give one value for each prediction, with no sum or mean"
            )
        return values.astype(prediction.dtype)

    def derivative(self, prediction: Array, y: Array) -> Array:
        return _differentiate(self.value, prediction, y)

    def curvature(self, prediction: Array, y: Array) -> Array:
        curvature = _differentiate(self.derivative, prediction, y)
        return jnp.where(jnp.isfinite(curvature), curvature, 0)  # as |r|^1.5 has at r = 0


once_loaded(lambda: jax.tree_util.register_pytree_node_class(CustomLoss))


def _differentiate(function: Callable[[Array, Array], Array], prediction: Array, y: Array) -> Array:
    return jax.jvp(lambda z: function(z, y), (prediction,), (jnp.ones_like(prediction),))[1]


@dataclass(frozen=True)
class _OnHost(Loss):
    program: Callable[[ndarray], Array]

    is_convex = False

    def value(self, prediction: ndarray, y: ndarray) -> ndarray:
        return self.evaluate(prediction, np.broadcast_to(y, prediction.shape))[0]

    def evaluate(self, prediction: ndarray, y: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        n = prediction.size
        size = _CHUNKS[n > _CHUNKS[0]]
        pairs = np.zeros((2, -(-n // size) * size))
        pairs[0, :n], pairs[1, :n] = prediction.ravel(), y.ravel()
        with jax.enable_x64(True), on_cpu():
            parts = [self.program(pairs[:, at : at + size]) for at in range(0, n, size)]
        results = np.concatenate([np.empty((3, 0)), *parts], axis=1)[:, :n]
        value, derivative, curvature = results.reshape(3, *prediction.shape)
        return value, derivative, curvature


def on_host(loss: Loss) -> Loss:
    """The loss, with an `evaluate` that takes NumPy arrays and is traced afresh."""
    if not isinstance(loss, CustomLoss):
        return loss
    return _OnHost(jax.jit(lambda pairs: jnp.stack(loss.evaluate(*pairs))))


def afresh(loss: Loss) -> Loss:
    """The loss as JAX has never seen it, since a function may read a variable that has changed."""
    return (
        CustomLoss(partial(loss.function), *loss.numbers) if isinstance(loss, CustomLoss) else loss
    )


def as_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            "loss must be a built loss, such as jaxreg.Huber(), or a function of "
            f"(prediction, y), not {loss!r}"
        )
    return CustomLoss(loss)
