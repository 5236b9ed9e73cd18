"""One choice of features and penalty, scored on held-out rows at each λ."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.api.inputs import Data, Setting
from jaxreg.caching import cached_property
from jaxreg.data.splits import MOST_FOLDS, Folds
from jaxreg.errors import ConvergenceError, InputError, NoMinimum
from jaxreg.model.losses import Loss, on_host
from jaxreg.model.penalties import Penalty
from jaxreg.solvers.choose import Problem
from jaxreg.solvers.cross_validation import GroupSummaries, Part, mean_losses
from jaxreg.solvers.leave_one_out import leave_one_out
from jaxreg.solvers.paths import LARGEST_PATH, PathSolver, blank_path

_KEPT_SCORES = 2**21  # of leave-one-out; more are kept only if X is as large
_EXTENSION = 1000  # times further down that an automatic grid goes when its last λ is the best
_MOST_EXTENSIONS = 4
_WORTH_EXTENDING = 1e-4  # the relative fall of the score over the last halving of λ

# The mean score, its standard error, the training loss, and the scores or a way to get them.
_Figures = tuple[ndarray, ndarray, ndarray, ndarray | Callable[[], ndarray]]


@dataclass(frozen=True, eq=False)
class Trial:
    """The scores of one feature map with one penalty. Lower is better.

    scores: (folds, λ), the weighted mean loss on each fold's held-out rows. It is infinite
        where the loss has no minimum on the fold's training rows.
    mean, standard_error: (λ,), over the folds.
    training: (λ,), the same mean on the rows that were fitted.
    """

    features: Any
    penalty: Penalty | None
    terms: int
    lambdas: ndarray = field(repr=False)
    mean: ndarray = field(repr=False)
    standard_error: ndarray = field(repr=False)
    training: ndarray = field(repr=False)
    _scores: ndarray | Callable[[], ndarray] = field(repr=False)

    @cached_property
    def scores(self) -> ndarray:
        return self._scores() if callable(self._scores) else self._scores


class Validator:
    """The data under one feature map. `folds` is None to leave out one row at a time."""

    def __init__(self, data: Any, features: Any, folds: Folds | None) -> None:
        self.features, self.folds = features, folds
        self.data = data._replace(loss=on_host(data.loss))  # compiled once for all the folds
        self.failure: NoMinimum | None = None  # the first reason to pass a choice over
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
        """`penalty` has λ = 1, and `lambdas` are the values or the size of an automatic grid."""
        try:
            whole = PathSolver(self.setting.problem(penalty), self.summary)
            is_automatic = isinstance(lambdas, int) and whole.problem.penalty.penalised.any()
            if isinstance(lambdas, int):
                lambdas = whole.grid(lambdas) if is_automatic else np.zeros(1)
        except NoMinimum as error:  # the unpenalised columns alone separate the classes
            self.failure = self.failure or error
            terms, never = self.setting.design.rows.terms.count, np.full(1, np.inf)
            return Trial(
                self.features, penalty, terms, np.ones(1), never, never, never, never[None]
            )
        self.summary = whole.squares.summary
        trial = self._trial(whole, penalty, lambdas)
        return self._extended(whole, trial) if is_automatic else trial

    def _extended(self, whole: PathSolver, trial: Trial) -> Trial:
        """Stretch the grid, with as many values, for as long as its last λ is the best."""
        for _ in range(_MOST_EXTENSIONS):
            if not _is_still_falling(trial, self.data.loss):
                break
            grid = np.geomspace(
                trial.lambdas[0], trial.lambdas[-1] / _EXTENSION, len(trial.lambdas)
            )
            try:
                longer = self._trial(whole, trial.penalty, grid)
            except ConvergenceError:  # so faint a penalty is beyond the solver
                break
            if not np.nanmin(longer.mean, initial=np.inf) < trial.mean[-1]:
                break
            trial = longer
        return trial

    def _trial(self, whole: PathSolver, penalty: Penalty | None, lambdas: ndarray) -> Trial:
        terms = self.setting.design.rows.terms.count
        if self.folds is None:
            figures = self._by_rows(whole, penalty, lambdas)
        else:
            figures = self._by_folds(self.folds, penalty, lambdas)
        return Trial(self.features, penalty, terms, lambdas, *figures)

    def _by_folds(self, folds: Folds, penalty: Penalty | None, lambdas: ndarray) -> _Figures:
        _require_room(len(folds.train), lambdas)
        scores, training = np.empty((len(folds.train), len(lambdas))), np.zeros(len(lambdas))
        for fold in range(len(scores)):
            scores[fold], square, own = self._fold(fold, penalty, lambdas)
            training += own / len(scores)
        if len(scores) == 1:  # one fold has no spread, but its rows have
            rows, weights = folds.rows(folds.test[0]), self.data.rows.weights
            share = _shares(None if weights is None else weights[rows], len(rows))
            return scores[0], _standard_error(scores[0], square, share), training, scores
        # A fold that holds out only classes which it has not trained on has no score.
        scored = scores[~np.isnan(scores[:, 0])] if self.data.loss.is_joint else scores
        return *_mean_and_error(scored, _shares(None, len(scored))), training, scores

    def _by_rows(self, whole: PathSolver, penalty: Penalty | None, lambdas: ndarray) -> _Figures:
        """Leave-one-out, a few λ at a time if all the rows' scores would be larger than X."""
        design, weights = self.setting.design, self.data.rows.weights
        share = _shares(None if weights is None else weights[weights > 0], design.rows.n_obs)
        size, parts = max(design.inputs, _KEPT_SCORES // design.rows.n_obs), []
        for at in range(0, len(lambdas), size):
            scores, training = self._leave_one_out(whole, penalty, lambdas[at : at + size])
            parts.append([*_mean_and_error(scores, share), training])
        mean, error, training = np.hstack(parts)
        again = partial(self._rescore, penalty, lambdas, share, mean)
        return mean, error, training, scores if len(parts) == 1 else again

    def _rescore(
        self, penalty: Penalty | None, lambdas: ndarray, share: ndarray, mean: ndarray
    ) -> ndarray:
        """The leave-one-out scores that were too many to keep."""
        _require_room(len(share), lambdas)
        whole = PathSolver(self.setting.problem(penalty), self.summary)
        scores = self._leave_one_out(whole, penalty, lambdas)[0]
        if not np.allclose(share @ scores, mean, rtol=1e-9, atol=0):
            raise InputError("so many scores are worked out on request, and X or y has changed")
        return scores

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
        """As `_fold`. A λ at which the loss has no minimum gets infinite losses."""
        design, loss, losses = problem.design, self.data.loss, np.full((3, len(lambdas)), np.inf)
        thetas = blank_path(design, lambdas)
        try:
            PathSolver(problem).fill(lambdas, thetas)
        except NoMinimum as error:
            self.failure = self.failure or NoMinimum(f"on the training rows of a fold: {error}")
        if (is_solved := ~np.isnan(thetas[:, 0, 0])).any():
            thetas = thetas if is_solved.all() else thetas[is_solved]
            held = self.data.held_out(test, self.features, design)
            losses[:2, is_solved] = mean_losses(held, loss, thetas)
            losses[2, is_solved] = mean_losses(design, loss, thetas)[0]
        return tuple(losses)

    def _leave_one_out(
        self, whole: PathSolver, penalty: Penalty | None, lambdas: ndarray
    ) -> tuple[ndarray, ndarray]:
        design, data = self.setting.design, self.data
        scores, training = leave_one_out(whole.squares, whole.problem.penalty.l2, lambdas)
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


def _is_still_falling(trial: Trial, loss: Loss) -> bool:
    """Whether the last λ is the best, by enough that a smaller one may be better still."""
    lambdas, mean = trial.lambdas, trial.mean
    if len(mean) < 2 or not np.isfinite(mean).all() or mean.argmin() < len(mean) - 1:
        return False
    earlier = mean[max(int(np.count_nonzero(lambdas >= 2 * lambdas[-1])) - 1, 0)]
    # The loss of classes that are all but separated falls to zero, and soon ceases to matter.
    size = max(abs(mean[-1]), 10.0 if loss.is_classifier else 0.0)
    return bool(earlier - mean[-1] > _WORTH_EXTENDING * size)


def _require_room(folds: int, lambdas: ndarray) -> None:
    if folds * len(lambdas) > LARGEST_PATH:
        raise InputError(
            f"the scores of {folds:,} folds at {len(lambdas):,} values of λ are too many; "
            f"the limit is {LARGEST_PATH:,} numbers in all"
        )


@np.errstate(invalid="ignore", over="ignore")
def _mean_and_error(scores: ndarray, share: ndarray) -> tuple[ndarray, ndarray]:
    mean = share @ scores
    return mean, _standard_error(mean, np.einsum("i,ij,ij->j", share, scores, scores), share)


@np.errstate(invalid="ignore", over="ignore")
def _standard_error(mean: ndarray, square: ndarray, share: ndarray) -> ndarray:
    overlap = share @ share
    return np.sqrt(np.maximum(square - mean**2, 0) * overlap / max(1 - overlap, 1e-9))


def _shares(weights: ndarray | None, count: int) -> ndarray:
    return np.ones(count) / count if weights is None else weights / weights.sum(dtype=float)
