"""The `Penalty` interface, and the elastic nets. The intercept is never penalised.

A user gives a `Penalty`. The solvers take it as `PenaltyWeights`, with numbers for each entry of θ.
"""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from jaxreg.backend import AnyArray, jax, like, namespace, register, register_on_first_use
from jaxreg.errors import InputError
from jaxreg.model.subclasses import is_overridden, is_user_class

if TYPE_CHECKING:
    from jaxreg.model.proximal import ProximalPenalty

_PROHIBITIVE = 1e250  # stands in for an infinite l1, which times a zero coefficient would be NaN


@dataclass(frozen=True)
class Penalty:
    """A function of the coefficients w that is added to the mean loss. `lam` is its strength, λ.

    A penalty of your own is a subclass that defines `value` and `prox` in `jax.numpy`. Further
    parameters are fields of a frozen dataclass. w is (d,), or (d, k) for k targets or classes.
    """

    lam: Any = 1.0

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):  # a constructor of the user's own must be free to set `lam`
            cls.__setattr__ = object.__setattr__  # type: ignore[method-assign]

    def value(self, w: AnyArray) -> AnyArray:
        """Return the penalty at w, as one number."""
        raise NotImplementedError

    def prox(self, w: AnyArray, rate: AnyArray) -> AnyArray:
        """Return the proximal map: the v that minimises rate·value(v) + ½‖v − w‖²."""
        raise NotImplementedError

    def gradient(self, w: AnyArray) -> AnyArray:
        """Return ∂value/∂w, with 0 where there is none, as for a norm at zero."""
        return jax.numpy.nan_to_num(jax.grad(self.value)(w), posinf=0, neginf=0)

    def proximal_step(self, w: AnyArray, gradient: AnyArray, rate: AnyArray) -> AnyArray:
        """Return w after one proximal gradient step, given the gradient of the loss."""
        return self.prox(w - rate * gradient, rate)

    @property
    def is_elastic_net(self) -> bool:
        """Whether it is one of the built-in elastic nets, for which there are special solvers."""
        return False

    @property
    def is_smooth(self) -> bool:
        """Whether it is known to have neither a kink nor a constraint, whatever its numbers are."""
        return False

    def with_lam(self, lam: Any) -> Self:
        other = copy.copy(self)  # a user's class may have any constructor
        object.__setattr__(other, "lam", lam)
        return other


@dataclass(frozen=True)
class BaseElasticNet(Penalty):
    """λ·Σⱼ factorⱼ·(ratio·|wⱼ| + (1 − ratio)/2·wⱼ²), on NumPy or JAX arrays.

    `lam` and `factors` hold one number, or one for each column. `positive` keeps w ≥ 0; it binds
    the solvers and adds nothing to the value. A penalty is a pytree, so its numbers are traced.
    """

    _: KW_ONLY
    factors: Any = None
    positive: bool = field(default=False, metadata={"static": True})

    @property
    def ratio(self) -> Any:
        """The share of λ that falls on |w|."""
        raise NotImplementedError

    @property
    def is_elastic_net(self) -> bool:
        return not is_overridden(self, "value")

    def strengths(self, w: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the multipliers of |w| and of w²/2, each in the shape of w."""
        lam = strength_of_each(self.lam, self.factors, w)
        ratio = like(w, self.ratio)
        return lam * ratio, lam * (1 - ratio)

    def value(self, w: AnyArray) -> AnyArray:
        l1, l2 = self.strengths(w)
        if self.is_smooth:
            return 0.5 * (l2 * w**2).sum()
        # Autodiff gives w·sign(w) a derivative of 0 at w = 0, where it gives abs(w) one of 1.
        return (l1 * w * namespace(w).sign(w) + 0.5 * l2 * w**2).sum()

    def gradient(self, w: AnyArray) -> AnyArray:
        """Return ∂value/∂w, taking the derivative of |w| to be 0 at w = 0."""
        if not self.is_elastic_net:
            return super().gradient(w)
        l1, l2 = self.strengths(w)
        return l2 * w if self.is_smooth else l1 * namespace(w).sign(w) + l2 * w

    def prox(self, w: AnyArray, rate: AnyArray) -> AnyArray:
        return self.soft_threshold(w, rate) / (1 + rate * self.strengths(w)[1])

    def proximal_step(self, w: AnyArray, gradient: AnyArray, rate: AnyArray) -> AnyArray:
        """The ridge is smooth, and so takes a plain gradient step together with the loss."""
        if not self.is_elastic_net:
            return super().proximal_step(w, gradient, rate)
        return self.soft_threshold(w - rate * (gradient + self.strengths(w)[1] * w), rate)

    def soft_threshold(self, w: AnyArray, rate: AnyArray) -> AnyArray:
        """Apply the prox of the |w| term and of the constraint, which gives exact zeros."""
        xp = namespace(w)
        limit = rate * self.strengths(w)[0]
        return w - (xp.minimum(w, limit) if self.positive else xp.clip(w, -limit, limit))


@register
@dataclass(frozen=True)
class L2(BaseElasticNet):
    """The ridge penalty λ/2·‖w‖²."""

    ratio = 0.0

    @property
    def is_smooth(self) -> bool:
        return not self.positive and self.is_elastic_net


@register
@dataclass(frozen=True)
class L1(BaseElasticNet):
    """The lasso penalty λ‖w‖₁."""

    ratio = 1.0


@register
@dataclass(frozen=True)
class ElasticNet(BaseElasticNet):
    """λ·(l1_ratio·‖w‖₁ + (1 − l1_ratio)/2·‖w‖²), as in glmnet."""

    l1_ratio: Any = 0.5

    @property
    def ratio(self) -> Any:
        return self.l1_ratio


class PenaltyWeights(NamedTuple):
    """The penalty Σⱼ l1ⱼ·|θⱼ| + l2ⱼ/2·θⱼ², with θⱼ ≥ 0 wherever `positive` holds.

    Every solver takes its penalty in this form. Each field is a NumPy or JAX vector with an entry
    for each of the solver's coefficients θ, so the per-column factors and scales are already in
    it. An unpenalised entry, such as the intercept, has zeros.

    Any other penalty is held in `proximal`, for the proximal solver. l1 then only marks the
    entries that it applies to, with its rough strength on each.
    """

    l1: AnyArray
    l2: AnyArray
    positive: AnyArray
    proximal: "ProximalPenalty | None" = None

    @property
    def free(self) -> AnyArray:
        """A mask of the entries with no kink and no constraint at zero. They may have an l2."""
        return (self.l1 == 0) & ~self.positive

    @property
    def penalised(self) -> AnyArray:
        return (self.l1 > 0) | (self.l2 > 0)

    @property
    def is_smooth(self) -> bool:
        """Whether every entry is free, so that this is a ridge penalty at most."""
        return not (np.count_nonzero(self.l1) or np.count_nonzero(self.positive))

    @property
    def is_zero(self) -> bool:
        return self.is_smooth and not np.count_nonzero(self.l2)

    def take(self, index: slice | AnyArray) -> "PenaltyWeights":
        return self.map(lambda values: values[index])

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "PenaltyWeights":
        """Apply a function to each of the vectors."""
        return PenaltyWeights(
            function(self.l1), function(self.l2), function(self.positive), self.proximal
        )

    def repeated(self, n_classes: int) -> "PenaltyWeights":
        """Return the penalty on a θ of (entries, classes), flattened by rows."""
        return self if n_classes == 1 else self.map(lambda values: values.repeat(n_classes))

    def times(self, lam: float) -> "PenaltyWeights":
        """Return λ times the penalty. An infinite λ holds every penalised entry at zero."""
        if lam == np.inf:
            return PenaltyWeights(_PROHIBITIVE * self.penalised, 0 * self.l2, self.positive)
        if self.proximal is not None and (proximal := self.proximal.times(lam)) is not None:
            return self._replace(proximal=proximal)
        return PenaltyWeights(lam * self.l1, lam * self.l2, self.positive)

    def change(self, start: AnyArray, end: AnyArray) -> AnyArray:
        """Return the penalty at `end` less that at `start`, without cancellation."""
        l1_change = self.l1 * (abs(end) - abs(start))
        l2_change = self.l2 * (end - start) * (end + start) / 2
        return (l1_change + l2_change).sum()

    def excess(self, gradient: AnyArray) -> AnyArray:
        """Return the rate at which the cost falls as each entry moves away from zero.

        `gradient` is that of the loss alone. An entry at zero is optimal if its excess is ≤ 0.
        """
        return namespace(gradient).where(self.positive, -gradient, abs(gradient)) - self.l1

    def violation(self, theta: AnyArray, gradient: AnyArray) -> AnyArray:
        """Return how far each entry is from its optimality (KKT) condition: 0 at the minimum.

        `gradient` is that of the loss alone.
        """
        xp = namespace(theta)
        balance = gradient + self.l2 * theta + self.l1 * xp.sign(theta)
        return xp.where(theta == 0, xp.maximum(self.excess(gradient), 0), abs(balance))


def require_penalty(penalty: Any) -> None:
    """Refuse what is no penalty, or a user's subclass that lacks one of its two methods."""
    if penalty is None:
        return
    if not isinstance(penalty, Penalty) or type(penalty) is Penalty:
        raise InputError(
            "penalty must be None, jaxreg.L2(lam), L1(lam), ElasticNet(lam), GroupLasso(lam) or "
            f"your own subclass of Penalty, not {penalty!r}"
        )
    if not is_user_class(type(penalty)):
        return
    own = [each for each in ("value", "prox", "shrink") if is_overridden(penalty, each)]
    is_new = bool(own) or type(penalty).value is Penalty.value
    if is_new and own[:2] != ["value", "prox"]:
        found = f"has its own {' and '.join(own)}, but " if own else ""
        raise InputError(f"{type(penalty).__name__} {found}needs both value and prox of its own")


def require_traceable(penalty: Any) -> None:
    """Check a penalty that is about to be passed to a compiled function."""
    require_penalty(penalty)
    if is_user_class(type(penalty)):
        register_on_first_use(penalty)


def strength_of_each(lam: Any, factors: Any, w: AnyArray) -> AnyArray:
    """Return λ times the factors, in the shape of w."""
    strength = _per_column("lam", lam, w)
    return strength if factors is None else strength * _per_column("factors", factors, w)


def _per_column(name: str, values: Any, w: AnyArray) -> AnyArray:
    """Broadcast one number, or one for each column of X, to the shape of w."""
    values = like(w, values)
    columns = w.shape[:1] or (1,)
    if values.shape not in ((), columns):
        raise InputError(
            f"the penalty's {name} has shape {values.shape}, but must be one number or "
            f"one for each of the {columns[0]} terms"
        )
    shape = (-1, 1)[: w.ndim] if values.ndim else ()
    return namespace(w).broadcast_to(values.reshape(shape), w.shape)
