"""Penalties on the coefficients. The intercept is never penalised.

A user gives a `Penalty`. The solvers take it as `PenaltyWeights`, with numbers for each entry of θ.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import AnyArray, like, namespace, register
from jaxreg.errors import InputError

_PROHIBITIVE = 1e250  # stands in for an infinite l1, which times a zero coefficient would be NaN


@dataclass(frozen=True)
class Penalty:
    """λ·Σⱼ factorⱼ·(ratio·|wⱼ| + (1 − ratio)/2·wⱼ²), on NumPy or JAX arrays.

    `lam` and `factors` hold one number, or one for each column. `positive` keeps w ≥ 0; it binds
    the solvers and adds nothing to the value. A penalty is a pytree, so its numbers are traced.
    """

    lam: Any = 1.0
    _: KW_ONLY
    factors: Any = None
    positive: bool = field(default=False, metadata={"static": True})

    @property
    def ratio(self) -> Any:
        """The share of λ that falls on |w|."""
        raise NotImplementedError

    @property
    def is_smooth(self) -> bool:
        """Whether it has neither a kink nor a constraint, whatever its numbers are."""
        return False

    def strengths(self, w: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the multipliers of |w| and of w²/2, each in the shape of w."""
        lam = _per_column("lam", self.lam, w)
        if self.factors is not None:
            lam = lam * _per_column("factors", self.factors, w)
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
        l1, l2 = self.strengths(w)
        return l2 * w if self.is_smooth else l1 * namespace(w).sign(w) + l2 * w

    def prox(self, w: AnyArray, rate: AnyArray) -> AnyArray:
        """Apply the prox of the |w| term and the constraint: a soft threshold, with exact zeros."""
        xp = namespace(w)
        limit = rate * self.strengths(w)[0]
        return w - (xp.minimum(w, limit) if self.positive else xp.clip(w, -limit, limit))


@register
@dataclass(frozen=True)
class L2(Penalty):
    """The ridge penalty λ/2·‖w‖²."""

    ratio = 0.0

    @property
    def is_smooth(self) -> bool:
        return not self.positive


@register
@dataclass(frozen=True)
class L1(Penalty):
    """The lasso penalty λ‖w‖₁."""

    ratio = 1.0


@register
@dataclass(frozen=True)
class ElasticNet(Penalty):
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
    """

    l1: AnyArray
    l2: AnyArray
    positive: AnyArray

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
        return PenaltyWeights(self.l1[index], self.l2[index], self.positive[index])

    def repeated(self, n_classes: int) -> "PenaltyWeights":
        """Return the penalty on a θ of (entries, classes), flattened by rows."""
        return PenaltyWeights(*(each.repeat(n_classes) for each in self))

    def times(self, lam: float) -> "PenaltyWeights":
        """Return λ times the penalty. An infinite λ holds every penalised entry at zero."""
        if lam == np.inf:
            return PenaltyWeights(_PROHIBITIVE * self.penalised, 0 * self.l2, self.positive)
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
    if not isinstance(penalty, Penalty | None):
        raise InputError(
            f"penalty must be None, jaxreg.L2(lam), L1(lam) or ElasticNet(lam), not {penalty!r}"
        )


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
