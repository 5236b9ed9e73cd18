"""One choice of features and penalty, scored on held-out rows at each λ."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.custom import on_host
from jaxreg.core.penalties import Penalty
from jaxreg.data.splits import MOST_FOLDS, Folds
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.fitting.problem import Data, Setting
from jaxreg.solvers.choose import Problem
from jaxreg.solvers.held_out import GroupSummaries, Part, mean_losses
from jaxreg.solvers.leave_one_out import leave_one_out
from jaxreg.solvers.paths import PathSolver


@dataclass(frozen=True, eq=False)
class Trial:
    """The scores of one feature map with one penalty. Lower is better.

    scores: (folds, λ), the weighted mean loss on each fold's held-out rows.
    mean, standard_error: (λ,), over the folds.
    training: (λ,), the same mean on the rows that were fitted.
    """

    features: Any
    penalty: Penalty | None
    terms: int
    lambdas: ndarray = field(repr=False)
    scores: ndarray = field(repr=False)
    mean: ndarray = field(repr=False)
    standard_error: ndarray = field(repr=False)
    training: ndarray = field(repr=False)


class Validator:
    """The data under one feature map. `folds` is None to leave out one row at a time."""

    def __init__(self, data: Any, features: Any, folds: Folds | None) -> None:
        self.features, self.folds = features, folds
        self.data = data._replace(loss=on_host(data.loss))  # compiled once for all the folds
        learns, has_many = getattr(features, "learns", False), folds and len(folds.train) > 1
        self.summary, self._groups = None, None
        if folds and has_many and data.loss.is_quadratic and not learns and isinstance(data, Data):
            design = data._replace(scale=None).under(features).design
            if GroupSummaries.suit(design, folds):
                self._groups = groups = GroupSummaries(design, folds, data.scale)
                self.setting = Setting(design, data, groups.scaling(None, design.rows))
                self.summary = groups.whole
                return
        self.setting = data.under(features)

    def run(self, penalty: Penalty | None, lambdas: ndarray | int) -> Trial:
        """`penalty` has λ = 1."""
        whole = PathSolver(self.setting.problem(penalty), self.summary)
        self.summary, price = whole.squares.summary, whole.problem.price
        if isinstance(lambdas, int):
            lambdas = whole.grid(lambdas) if price.penalised.any() else np.zeros(1)
        if self.folds is None:
            scores, training = self._leave_one_out(whole, penalty, lambdas)
            weights = self.data.rows.weights
            share = _shares(None if weights is None else weights[weights > 0], len(scores))
        else:
            each = [self._fold(fold, penalty, lambdas) for fold in range(len(self.folds.train))]
            scores, squares, trainings = np.stack(each, axis=1)
            share, training = _shares(None, len(scores)), trainings.mean(axis=0)

        with np.errstate(invalid="ignore", over="ignore"):
            mean, square = share @ scores, np.einsum("i,ij,ij->j", share, scores, scores)
            if self.folds and len(scores) == 1:  # one fold has no spread, but its rows have
                rows, weights = self.folds.rows(self.folds.test[0]), self.data.rows.weights
                share = _shares(None if weights is None else weights[rows], len(rows))
                square = squares[0]
            overlap = share @ share
            error = np.sqrt(np.maximum(square - mean**2, 0) * overlap / max(1 - overlap, 1e-9))
        terms = self.setting.design.rows.terms.count
        return Trial(self.features, penalty, terms, lambdas, scores, mean, error, training)

    def _fold(self, fold: int, penalty: Penalty | None, lambdas: ndarray) -> tuple[ndarray, ...]:
        """The held-out mean loss, the mean of its square, and the training mean loss."""
        assert self.folds is not None
        groups, train, test = self._groups, self.folds.train[fold], self.folds.test[fold]
        try:
            if groups and (part := groups.part(train)).suits_summary():
                setting = Setting(part.design, self.data, groups.scaling(train, part.design.rows))
                thetas = PathSolver(setting.problem(penalty), part.summary).solve(lambdas)
                held_out = groups.part(test).mean_losses(thetas)
                return held_out, np.nan * held_out, part.mean_losses(thetas)
            setting = self.data.subset(self.folds.rows(train)).under(self.features)
            return self._score(setting.problem(penalty), self.folds.rows(test), lambdas)
        except (ConvergenceError, InputError) as error:
            raise type(error)(f"on the training rows of fold {fold}: {error}") from error

    def _score(self, problem: Problem, test: ndarray, lambdas: ndarray) -> tuple[ndarray, ...]:
        design, thetas, loss = problem.design, PathSolver(problem).solve(lambdas), self.data.loss
        held = self.data.held_out(test, self.features, design)
        return *mean_losses(held, loss, thetas), mean_losses(design, loss, thetas)[0]

    def _leave_one_out(
        self, whole: PathSolver, penalty: Penalty | None, lambdas: ndarray
    ) -> tuple[ndarray, ndarray]:
        design, data = self.setting.design, self.data
        scores, training = leave_one_out(whole.squares, whole.problem.price.l2, lambdas)
        used = np.flatnonzero(data.is_used) if np.isnan(scores.sum()) else np.zeros(0, int)
        doubtful = np.flatnonzero(np.isnan(scores).any(axis=1)) if len(used) else used
        if len(doubtful) > MOST_FOLDS:
            raise InputError('the unpenalised columns are too close to dependent for cv="loo"')
        for row in doubtful:  # with the features and the scaling of all the rows, like the rest
            others = design.rows.subset(np.delete(used, row))
            rest, columns = (
                data._replace(rows=others, scale=None).under(None),
                np.isnan(scores[row]),
            )
            problem = rest.problem(penalty, self.setting.unit)
            scores[row, columns] = self._score(problem, used[[row]], lambdas[columns])[0]
        if not np.isnan(training).any():
            return scores, training
        thetas = whole.solve(lambdas)
        if self.summary is None:
            return scores, mean_losses(design, data.loss, thetas)[0]
        return scores, Part(design, self.summary).mean_losses(thetas)


def _shares(weights: ndarray | None, count: int) -> ndarray:
    return np.full(count, 1 / count) if weights is None else weights / weights.sum(dtype=float)
