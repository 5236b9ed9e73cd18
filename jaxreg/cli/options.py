"""The user's choices, as the command line or an experiment's config gives them.

`jaxreg --help` loads this module, so it imports the library only inside functions. It takes
penalties from their own modules, because their public names would load JAX.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

import jaxreg
from jaxreg.errors import InputError
from jaxreg.model.registry import find_loss, option_names, parameters_of

if TYPE_CHECKING:
    from jaxreg.model.losses import Loss
    from jaxreg.model.penalties import Penalty

PenaltyName = Literal["none", "l1", "lasso", "l2", "ridge", "elasticnet", "group-lasso"]
ScaleName = Literal["none", "zscore", "mean", "max"]
CovName = Literal["classical", "quasi", "HC0", "HC1", "HC2", "HC3"]
SolverName = Literal["exact", "descent", "adam"]
MissingPolicy = Literal["drop", "mean", "raise"]
IntervalKind = Literal["prediction", "confidence"]
UnseenPolicy = Literal["error", "blank"]

# The option that sets each parameter of a loss.
_LOSS_OPTIONS = {"delta": "delta", "q": "quantile", "power": "power", "theta": "theta"}


def split_names(options: Iterable[str]) -> list[str]:
    """Return the column names in these options, each of which may be a list with commas."""
    return [name for option in options for name in option.split(",")]


@dataclass(frozen=True)
class TableOptions:
    """Which columns a fit uses, and how their cells are written."""

    target: str
    columns: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    weights: str | None = None
    offset: str | None = None
    missing: MissingPolicy = "drop"
    decimal: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    exposure: str | None = None

    @property
    def named_columns(self) -> list[str]:
        """The columns that the options name, apart from the target."""
        given = [*self.columns, *self.exclude, *self.categorical, self.weights, self.offset]
        given.append(self.exposure)
        return split_names(filter(None, given))


@dataclass(frozen=True)
class PredictOptions:
    interval: IntervalKind | None
    level: float
    keep: list[str]
    weights: str | None
    offset: str | None
    unseen: UnseenPolicy
    decimal: str | None
    encoding: str | None
    date_format: str | None
    exposure: str | None = None


@dataclass(frozen=True)
class ModelOptions:
    loss: str = "squared"
    delta: float | None = None
    quantile: float | None = None
    power: float | None = None
    theta: float | None = None
    penalty: PenaltyName = "none"
    lam: float | Literal["cv"] | None = None
    l1_ratio: float | None = None
    folds: int | Literal["loo"] | None = None
    degree: int = 1
    scale: ScaleName | None = None
    intercept: bool = True
    cov: CovName = "classical"

    def __post_init__(self) -> None:
        self.make_loss()
        for value, suits, rule in [
            (
                self.lam,
                self.penalty != "none",
                "lambda needs a penalty: l1, l2, elasticnet or group-lasso",
            ),
            (self.l1_ratio, self.penalty == "elasticnet", "l1_ratio goes with elasticnet"),
            (self.folds, self.is_tuned, "folds go with a penalty whose lambda is cv"),
        ]:
            if value is not None and not suits:
                raise InputError(rule)
        if self.cov != "classical" and self.penalty != "none":
            raise InputError("a penalised fit has no standard errors, so leave out cov")

    @property
    def is_tuned(self) -> bool:
        return self.penalty != "none" and self.lam in (None, "cv")

    @property
    def scaling(self) -> Literal["zscore", "mean", "max"] | None:
        """The value of `scale=`. A penalty gets z-scores by default, to treat all columns alike."""
        name = self.scale or ("none" if self.penalty == "none" else "zscore")
        return None if name == "none" else name

    def make_loss(self) -> Loss:
        cls = find_loss(self.loss)
        given = {name: getattr(self, option) for name, option in _LOSS_OPTIONS.items()}
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() - parameters_of(cls):
            owners = [each for each in option_names() if name in parameters_of(find_loss(each))]
            raise InputError(f"{_LOSS_OPTIONS[name]} goes with the {' or '.join(owners)} loss")
        for each in fields(cls):
            if each.default is MISSING and each.name not in given:
                raise InputError(f"the {self.loss} loss needs a {each.name}")
        return cls(**given)

    def make_penalty(self, lam: Any) -> Penalty | None:
        from jaxreg.model.group_lasso import GroupLasso
        from jaxreg.model.penalties import L1, L2, ElasticNet

        if self.penalty == "elasticnet":
            return ElasticNet(lam, 0.5 if self.l1_ratio is None else self.l1_ratio)
        if self.penalty == "group-lasso":
            return GroupLasso(lam)
        if self.penalty == "none":
            return None
        return L1(lam) if self.penalty in ("l1", "lasso") else L2(lam)


@dataclass(frozen=True)
class SolverOptions:
    name: SolverName = "exact"
    learning_rate: float | None = None
    steps: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.name == "exact" and {self.learning_rate, self.steps, self.batch_size} != {None}:
            raise InputError(
                "a learning rate, steps and a batch size need the solver descent or adam"
            )
        if self.name == "adam" and self.learning_rate is None:
            raise InputError("the solver adam needs a learning rate")

    def make(self) -> jaxreg.GradientDescent | None:
        if self.name == "exact":
            return None
        import optax

        optimizer = optax.adam if self.name == "adam" else None
        return jaxreg.GradientDescent(self.learning_rate, self.steps, optimizer, self.batch_size)
