"""What a loss offers the solvers, and the losses that depend on the residual alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.backend import AnyArray, Array, jax, jnp, like, namespace, on_cpu, once_loaded, register
from jaxreg.errors import InputError


class Box(NamedTuple):
    """A loss written as the maximum of a·r − softness·a²/2 over a from `low` to `high`."""

    low: float
    high: float
    softness: float


class Loss:
    """The loss of each prediction, on NumPy or JAX arrays.

    A loss is a registered dataclass, so its numbers are traced. It defines `value` and
    `derivative`, and `curvature` if it is smooth. The rest tells the solvers what it can do.
    """

    title: ClassVar[str]
    rule: ClassVar[str] = ""  # what `is_valid` asks for
    domain: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # of y
    is_smooth: ClassVar[bool] = True
    max_curvature: ClassVar[float | None] = None  # a bound on the curvature, if there is one
    is_convex: ClassVar[bool] = True
    follows_residual: ClassVar[bool] = False  # it depends on y − prediction alone
    is_likelihood: ClassVar[bool] = False  # its minimum may then lie at infinity: see `rise`
    is_classifier: ClassVar[bool] = False
    is_joint: ClassVar[bool] = False  # a row's predictions, one for each class, share one loss

    @property
    def is_quadratic(self) -> bool:
        return False

    @property
    def lacks_scale(self) -> bool:
        """Whether the data have yet to supply the loss's scale."""
        return False

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """The loss of each prediction."""
        raise NotImplementedError

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """∂value/∂prediction, written out. It is 0 at a kink."""
        raise NotImplementedError

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """∂derivative/∂prediction."""
        raise NotImplementedError

    def evaluate(self, prediction: AnyArray, y: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """All three at once. The value may leave out a term in y alone."""
        arguments = prediction, y
        return self.value(*arguments), self.derivative(*arguments), self.curvature(*arguments)

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        """What x·w + b says about y."""
        return prediction

    def link(self, inverse_link: AnyArray) -> AnyArray:
        """The inverse of `inverse_link`."""
        return inverse_link

    def rise(self, direction: AnyArray, y: AnyArray) -> AnyArray:
        """How fast each prediction moves in a way that makes its loss grow without end."""
        return abs(direction)

    def box(self) -> Box | None:
        """The loss in the form that the interior-point method takes, if it has one."""
        return None

    def is_valid(self) -> Any:
        """Whether the loss's own numbers make sense."""
        return True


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
    rule = "Huber's delta must be a positive number"
    follows_residual = True

    @property
    def lacks_scale(self) -> bool:
        return self.delta is None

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

    def box(self) -> Box:
        return Box(-float(self.delta), float(self.delta), 1.0)

    def is_valid(self) -> Any:
        return self.delta is None or (self.delta > 0) & (self.delta < math.inf)


@register
@dataclass(frozen=True)
class Quantile(Loss):
    """max(qr, (q − 1)r), whose minimiser is the q-quantile of y given x."""

    q: Any = 0.5

    title = "Quantile regression"
    rule = "Quantile's q must be a number between 0 and 1, such as 0.9"
    is_smooth = False
    max_curvature = math.nan
    follows_residual = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        return (prediction - y) * self.derivative(prediction, y)

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp, q = namespace(prediction), like(prediction, self.q)
        return xp.where(prediction > y, 1 - q, xp.where(prediction < y, -q, 0 * (prediction - y)))

    def box(self) -> Box:
        return Box(float(self.q) - 1, float(self.q), 0.0)

    def is_valid(self) -> Any:
        return (self.q > 0) & (self.q < 1)


# A user's own loss: one elementwise function, with derivatives from autodiff.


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
class _HostLoss(Loss):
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
    return _HostLoss(jax.jit(lambda pairs: jnp.stack(loss.evaluate(*pairs))))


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


# Refusing a subclass of a loss or a penalty whose own formulas a solver would pass over.


def require_solvable(loss: Loss | None = None, penalty: Any = None) -> None:
    """The solvers use closed forms of the built-in classes, and would fit those in silence."""
    if not (_is_user_class(type(loss)) or _is_user_class(type(penalty))):
        return
    for method in "value", "gradient", "prox":
        if _is_user_class(_defining_class(penalty, method)):
            raise InputError(
                f"{type(penalty).__name__} has its own {method}, which the solvers cannot use; "
                "the penalty must be L1, L2 or ElasticNet, perhaps with factors="
            )
    if not _is_user_class(_defining_class(loss, "value")):
        return
    for method in "derivative", "evaluate", "box":
        if (owner := _defining_class(loss, method)) not in (None, Loss) and not _is_user_class(
            owner
        ):
            raise InputError(
                f"{type(loss).__name__} has its own value, but the solvers would use its parent's "
                f"{method}; pass the loss as a function of (prediction, y)"
            )


def _defining_class(instance: Any, method: str) -> type | None:
    """The class that defines the method."""
    return next((each for each in type(instance).__mro__ if method in vars(each)), None)


def _is_user_class(owner: type | None) -> bool:
    return owner is not None and not owner.__module__.startswith(("jaxreg.", "builtins"))
