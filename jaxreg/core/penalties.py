"""Penalties on the coefficients. The intercept is never penalised."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from jaxreg.core.namespace import AnyArray, like, namespace
from jaxreg.core.pytree import register
from jaxreg.errors import InputError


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
        """The multipliers of |w| and of w²/2, each in the shape of w."""
        lam = _per_column("lam", self.lam, w)
        if self.factors is not None:
            lam = lam * _per_column("factors", self.factors, w)
        ratio = like(w, self.ratio)
        return lam * ratio, lam * (1 - ratio)

    def value(self, w: AnyArray) -> AnyArray:
        l1, l2 = self.strengths(w)
        if self.is_smooth:
            return 0.5 * (l2 * w**2).sum()
        return (l1 * w * namespace(w).sign(w) + 0.5 * l2 * w**2).sum()  # abs has slope 1 at 0

    def gradient(self, w: AnyArray) -> AnyArray:
        """∂value/∂w, written out. |w| has slope 0 at w = 0."""
        l1, l2 = self.strengths(w)
        return l2 * w if self.is_smooth else l1 * namespace(w).sign(w) + l2 * w

    def prox(self, w: AnyArray, rate: AnyArray) -> AnyArray:
        """The proximal step for the |w| term and the constraint. It gives exact zeros."""
        xp, reach = namespace(w), rate * self.strengths(w)[0]
        return w - (xp.minimum(w, reach) if self.positive else xp.clip(w, -reach, reach))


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


def require_penalty(penalty: Any) -> None:
    if not isinstance(penalty, Penalty | None):
        raise InputError(
            f"penalty must be None, jaxreg.L2(lam), L1(lam) or ElasticNet(lam), not {penalty!r}"
        )


def _per_column(name: str, values: Any, w: AnyArray) -> AnyArray:
    values, columns = like(w, values), w.shape[:1] or (1,)
    if values.shape not in ((), columns):
        raise InputError(
            f"the penalty's {name} has shape {values.shape}, but must be one number or "
            f"one for each of the {columns[0]} terms"
        )
    shape = (-1, 1)[: w.ndim] if values.ndim else ()
    return namespace(w).broadcast_to(values.reshape(shape), w.shape)
