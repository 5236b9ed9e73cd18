"""What a loss offers the solvers, and the losses that depend on the residual alone."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jaxreg.core.namespace import AnyArray, like, namespace
from jaxreg.core.pytree import register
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
