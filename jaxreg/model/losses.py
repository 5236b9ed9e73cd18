"""The `Loss` interface, the losses that depend only on the residual, and a user's own loss.

A loss that is a likelihood is a `Family`: see `family.py`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray

from jaxreg.backend import (
    AnyArray,
    Array,
    is_jax,
    jax,
    jnp,
    like,
    namespace,
    on_cpu,
    once_loaded,
    register,
)
from jaxreg.errors import InputError
from jaxreg.model.subclasses import defining_class, is_overridden

# A custom loss takes NumPy arrays in chunks of these sizes, so JAX compiles it twice at most.
_SMALL_CHUNK = 2**10
_LARGE_CHUNK = 2**13


class Loss:
    """The loss of a prediction z = x·w + b + offset against its target y.

    The methods work elementwise on NumPy or JAX arrays, and apply no weights and no sums. z is
    the linear predictor, such as the log-odds, and derivatives are taken with respect to it.

    A new loss is a frozen dataclass under `@register`, so that JAX traces its parameters. It
    defines `value` and `derivative`, and `curvature` if it is smooth. The class attributes tell
    the solvers what they may assume. Saving and the command line find it in `registry.py`.
    """

    title: ClassVar[str]  # the model's name, as a summary shows it
    link_name: ClassVar[str] = "Linear predictor"  # what a classifier's summary calls z
    requirement: ClassVar[str] = ""  # the error message for parameters that fail `is_valid`
    scale_field: ClassVar[str] = ""  # the parameter that is estimated if it is None
    is_smooth: ClassVar[bool] = True  # the derivative has no jump
    max_curvature: ClassVar[float | None] = None  # None if unbounded or unknown; NaN at a kink
    follows_residual: ClassVar[bool] = False  # it depends on y − z alone, so both may be shifted
    is_likelihood: ClassVar[bool] = False  # it is a `Family`, whose minimum may lie at infinity
    is_classifier: ClassVar[bool] = False  # y holds class labels
    is_joint: ClassVar[bool] = False  # a row has a z for each class, and they share one loss

    @property
    def is_quadratic(self) -> bool:
        """Whether this is exactly the squared loss, which sufficient statistics can minimise."""
        return False

    @property
    def lacks_scale(self) -> bool:
        """Whether a scale parameter, such as Huber's δ, must still be estimated from the data."""
        return bool(self.scale_field) and getattr(self, self.scale_field) is None

    def with_scale(self, scale: Any) -> Self:
        return replace(self, **{self.scale_field: scale})  # type: ignore[type-var]

    @property
    def spread(self) -> Any:
        """The scale parameter, or its inverse if a larger one means less noise."""
        return getattr(self, self.scale_field)

    @property
    def is_convex(self) -> bool:
        return True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """Return the loss of each prediction."""
        raise NotImplementedError

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """Return ∂value/∂prediction. It is 0 at a kink."""
        raise NotImplementedError

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """Return the second derivative, ∂²value/∂prediction²."""
        raise NotImplementedError

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Return the value, derivative and curvature. The value may omit a term in y alone."""
        arguments = prediction, y
        return self.value(*arguments), self.derivative(*arguments), self.curvature(*arguments)

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        """Return the mean of y for each prediction, such as a probability for the log-odds."""
        return prediction

    def link(self, mean: AnyArray) -> AnyArray:
        """Return the prediction that gives this mean of y."""
        return mean

    def growth_rate(self, direction: AnyArray, y: AnyArray) -> AnyArray:
        """Return a rate that is positive where the loss grows without bound along `direction`.

        If it is positive in no row, the minimum lies at infinity, as it does under separation.
        """
        return abs(direction)

    def dual_form(self) -> "DualForm | None":
        """Return the loss in the form that the interior-point method takes, if it has one."""
        return None

    def is_valid(self) -> bool | AnyArray:
        """Whether the loss's parameters are in range. For traced ones, this is a JAX boolean."""
        return True


class DualForm(NamedTuple):
    """A loss in the dual form that the interior-point method takes.

    For a residual r, the loss is the maximum of a·r − softness·a²/2 over low ≤ a ≤ high. Zero
    softness gives a kink, as in the quantile loss; Huber's has a softness of 1.
    """

    low: float
    high: float
    softness: float


@register
@dataclass(frozen=True)
class Squared(Loss):
    """½r², for r = y − ŷ."""

    title = "Least squares"
    max_curvature = 1.0
    follows_residual = True

    @property
    def is_quadratic(self) -> bool:
        return type(self) is Squared  # a subclass has changed the formula

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return 0.5 * (prediction - y) ** 2

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return prediction - y

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return namespace(prediction).ones_like(prediction)


SQUARED = Squared()


@register
@dataclass(frozen=True)
class Huber(Loss):
    """½r² up to |r| = δ, then δ(|r| − δ/2). With no δ, `fit` and `path` estimate one."""

    delta: Any = None

    title = "Huber regression"
    max_curvature = 1.0
    requirement = "Huber's delta must be a positive number"
    scale_field = "delta"
    follows_residual = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        derivative = self.derivative(prediction, y)
        return derivative * (prediction - y - 0.5 * derivative)

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        if self.delta is None:
            raise InputError(
                "Huber() needs a delta here, such as Huber(1.0); only fit and path estimate it"
            )
        delta = like(prediction, self.delta)
        return namespace(prediction).clip(prediction - y, -delta, delta)

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return (abs(prediction - y) <= like(prediction, self.delta)).astype(prediction.dtype)

    def dual_form(self) -> DualForm:
        return DualForm(-float(self.delta), float(self.delta), 1.0)

    def is_valid(self) -> bool | AnyArray:
        return self.delta is None or (self.delta > 0) & (self.delta < math.inf)


@register
@dataclass(frozen=True)
class Quantile(Loss):
    """max(qr, (q − 1)r), whose minimiser is the q-quantile of y given x."""

    q: Any = 0.5

    title = "Quantile regression"
    requirement = "Quantile's q must be a number between 0 and 1, such as 0.9"
    is_smooth = False
    max_curvature = math.nan
    follows_residual = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return (prediction - y) * self.derivative(prediction, y)

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        q = like(prediction, self.q)
        return xp.where(prediction > y, 1 - q, xp.where(prediction < y, -q, 0 * (prediction - y)))

    def dual_form(self) -> DualForm:
        return DualForm(float(self.q) - 1, float(self.q), 0.0)

    def is_valid(self) -> bool | AnyArray:
        return (self.q > 0) & (self.q < 1)


class CustomLoss(Loss):
    """A loss given as function(prediction, y, *numbers), elementwise and in `jax.numpy`.

    Its derivatives come from autodiff. The numbers are traced. `inverse_link`, such as `jnp.exp`,
    turns a prediction into the mean of y, for a fit's `predict`, `score` and `residuals`.
    """

    title = "Regression with a custom loss"
    is_convex = False  # it may be, but the solvers cannot assume so

    def __init__(
        self,
        function: Callable[..., Any],
        *numbers: Any,
        inverse_link: Callable[[Any], Any] | None = None,
    ) -> None:
        if inverse_link is not None and not callable(inverse_link):
            raise InputError(f"inverse_link must be a function, such as jnp.exp: {inverse_link!r}")
        self.function = function
        self.numbers = numbers
        self._inverse_link = inverse_link

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", "function")
        return f"CustomLoss({', '.join([name, *map(repr, self.numbers)])})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        if isinstance(self.function, jax.tree_util.Partial):
            return (self.function, self.numbers), (None, self._inverse_link)
        return (None, self.numbers), (self.function, self._inverse_link)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> "CustomLoss":
        function, inverse_link = static
        return cls(function or children[0], *children[1], inverse_link=inverse_link)

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        if self._inverse_link is None:
            return prediction
        if is_jax(prediction):
            return self._inverse_link(prediction)
        with jax.enable_x64(True), on_cpu():
            return np.array(self._inverse_link(prediction), np.float64)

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
        return jnp.where(jnp.isfinite(curvature), curvature, 0)  # that of |r|^1.5 is infinite at 0


once_loaded(lambda: jax.tree_util.register_pytree_node_class(CustomLoss))


def as_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise InputError(
            "loss must be a built loss, such as jaxreg.Huber(), or a function of "
            f"(prediction, y), not {loss!r}"
        )
    return CustomLoss(loss)


def uncached(loss: Loss) -> Loss:
    """Return a copy of a custom loss that misses JAX's cache, as its globals may have changed."""
    if not isinstance(loss, CustomLoss):
        return loss
    return CustomLoss(partial(loss.function), *loss.numbers)


def on_host(loss: Loss) -> Loss:
    """Return the loss with an `evaluate` that takes NumPy arrays. A custom one is compiled anew."""
    if not isinstance(loss, CustomLoss):
        return loss
    return _HostLoss(jax.jit(lambda pairs: jnp.stack(loss.evaluate(*pairs))))


@dataclass(frozen=True)
class _HostLoss(Loss):
    """A custom loss on NumPy arrays. `program` is its compiled `evaluate`, for stacked (z, y)."""

    program: Callable[[ndarray], Array]

    is_convex = False

    def value(self, prediction: ndarray, y: ndarray) -> ndarray:
        return self.evaluate(prediction, np.broadcast_to(y, prediction.shape))[0]

    def evaluate(self, prediction: ndarray, y: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        n = prediction.size
        size = _LARGE_CHUNK if n > _SMALL_CHUNK else _SMALL_CHUNK
        pairs = np.zeros((2, math.ceil(n / size) * size))
        pairs[0, :n] = prediction.ravel()
        pairs[1, :n] = y.ravel()
        with jax.enable_x64(True), on_cpu():
            parts = [self.program(pairs[:, at : at + size]) for at in range(0, n, size)]
        results = np.concatenate([np.empty((3, 0)), *parts], axis=1)[:, :n]
        value, derivative, curvature = results.reshape(3, *prediction.shape)
        return value, derivative, curvature


def require_solvable(loss: Loss | None) -> None:
    """Refuse a user's subclass of a loss whose value the solvers would ignore.

    They use the closed forms of the built-in classes, and would silently fit those.
    """
    if not is_overridden(loss, "value"):
        return
    for method in "derivative", "evaluate", "dual_form":
        if defining_class(loss, method) not in (None, Loss) and not is_overridden(loss, method):
            raise InputError(
                f"{type(loss).__name__} has its own value, but the solvers would use its parent's "
                f"{method}; pass the loss as a function of (prediction, y)"
            )


def _differentiate(function: Callable[[Array, Array], Array], prediction: Array, y: Array) -> Array:
    return jax.jvp(lambda z: function(z, y), (prediction,), (jnp.ones_like(prediction),))[1]
