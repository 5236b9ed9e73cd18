"""A model as options and configs describe it, and the library call that fits it.

Imports wait for `--help`, and go past the public names, since those would load JAX.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jaxreg
from jaxreg.errors import InputError

LossName = Literal["squared", "huber", "quantile", "logistic", "softmax", "poisson"]
PenaltyName = Literal["none", "l1", "lasso", "l2", "ridge", "elasticnet"]
ScaleName = Literal["none", "zscore", "mean", "max"]
CovName = Literal["classical", "HC0", "HC1", "HC2", "HC3"]
SolverName = Literal["exact", "descent", "adam"]


@dataclass(frozen=True)
class ModelOptions:
    loss: LossName = "squared"
    delta: float | None = None
    quantile: float | None = None
    penalty: PenaltyName = "none"
    lam: float | Literal["cv"] | None = None
    l1_ratio: float | None = None
    folds: int | Literal["loo"] | None = None
    degree: int = 1
    scale: ScaleName | None = None
    intercept: bool = True
    cov: CovName = "classical"

    def __post_init__(self) -> None:
        for value, suits, rule in [
            (self.delta, self.loss == "huber", "delta goes with the huber loss"),
            (self.quantile, self.loss == "quantile", "quantile goes with the quantile loss"),
            (self.lam, self.penalty != "none", "lambda needs a penalty: l1, l2 or elasticnet"),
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
    def scaling(self) -> Any:
        """`fit`'s scale. Without one, a penalty would treat columns by their units."""
        name = self.scale or ("none" if self.penalty == "none" else "zscore")
        return None if name == "none" else name

    def make_loss(self) -> Any:
        from jaxreg.model import families, losses

        numbers = [each for each in (self.delta, self.quantile) if each is not None]
        return (vars(losses) | vars(families))[self.loss.title()](*numbers)

    def make_penalty(self, lam: Any) -> Any:
        from jaxreg.model.penalties import L1, L2, ElasticNet

        if self.penalty == "elasticnet":
            return ElasticNet(lam, 0.5 if self.l1_ratio is None else self.l1_ratio)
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

    def make(self) -> Any:
        if self.name == "exact":
            return None
        import optax

        optimizer = optax.adam if self.name == "adam" else None
        return jaxreg.GradientDescent(self.learning_rate, self.steps, optimizer, self.batch_size)


class FitOutcome(NamedTuple):
    fit: Any
    tuning: Any = None


def fit_model(
    rows: Any, model: ModelOptions, solver: SolverOptions, seed: int, cv: Any = None, **shared: Any
) -> FitOutcome:
    """`rows` is a batch, or a function that yields them. `shared` go to `fit` and `tune`.

    `cv` takes the place of the model's folds.
    """
    from jaxreg.model.features import Polynomial

    X, y, weights, offset = (rows, None, None, None) if callable(rows) else rows
    shared |= {
        "loss": model.make_loss(),
        "weights": weights,
        "offset": offset,
        "intercept": model.intercept,
        "features": None if model.degree == 1 else Polynomial(model.degree),
        "scale": model.scaling,
    }
    lam, tuning, descent = model.lam, None, solver.make()
    if model.is_tuned:
        penalty = model.make_penalty(1.0)
        tuning = jaxreg.tune(X, y, penalty=penalty, cv=cv or model.folds, seed=seed, **shared)
        if descent is None:
            return FitOutcome(tuning.best, tuning)
        lam, shared["loss"] = tuning.best_lambda, tuning.best.loss
    penalty = model.make_penalty(lam)
    fit = jaxreg.fit(X, y, penalty=penalty, solver=descent, cov=model.cov, **shared)
    return FitOutcome(fit, tuning)
