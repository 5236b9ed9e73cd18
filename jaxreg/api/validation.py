"""One choice of features and penalty, scored on held-out rows at each λ."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.api.fit import fit_design
from jaxreg.api.inputs import FitInputs
from jaxreg.api.result import Fit
from jaxreg.caching import cached_property
from jaxreg.data.splits import MOST_FOLDS, Folds
from jaxreg.design.design import Design
from jaxreg.errors import ConvergenceError, InputError, NoMinimum
from jaxreg.model.losses import Loss, on_host
from jaxreg.model.penalties import Penalty
from jaxreg.solvers.cross_validation import FoldDesigns, mean_losses, mean_squared_losses
from jaxreg.solvers.leave_one_out import leave_one_out
from jaxreg.solvers.paths import LARGEST_PATH, PathSolver, blank_path
from jaxreg.solvers.problem import Problem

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
    """Scores penalties under one feature map. `folds` is None to leave out one row at a time."""

    def __init__(self, inputs: FitInputs, features: Any, folds: Folds | None) -> None:
        self._loss = inputs.loss
        self._inputs = inputs._replace(loss=on_host(inputs.loss))  # compiled once for all the folds
        self._features = features
        self._folds = folds
        self.failure: NoMinimum | None = None  # the first reason to pass a choice over
        self._fold_designs = None
        # Folds can share one pass if they have the same terms and need only a Gram matrix.
        may_share = inputs.loss.is_quadratic and not getattr(features, "learns", False)
        if folds and len(folds.train) > 1 and may_share and inputs.dataset.is_in_memory:
            design = inputs._replace(scale=None).design(features)
            if FoldDesigns.suit(design, folds):
                self._fold_designs = FoldDesigns(design, folds, inputs.scale)
        self.design = self._fold_designs.whole if self._fold_designs else inputs.design(features)

    def path_solver(self, penalty: Penalty | None) -> PathSolver:
        """Return a solver for all the rows."""
        return PathSolver(Problem.of(self.design, self._loss, penalty))

    def release(self) -> None:
        """Let go of what only scoring needs, so that the next feature map has its memory."""
        self._fold_designs = None
        if self.design.is_wide:  # whose statistics are a copy of its rows
            self.design = self.design.on(self.design.dataset)

    def refit(self, penalty: Penalty | None, lam: float) -> Fit:
        """Fit all the rows, with the penalty at this λ."""
        chosen = None if penalty is None else penalty.with_lam(np.asarray(lam))
        return fit_design(self.design, self._loss, chosen)

    def run(self, penalty: Penalty | None, lambdas: ndarray | int) -> Trial:
        """Score a penalty that has λ = 1, at these values or on an automatic grid of this size."""
        try:
            whole = self.path_solver(penalty)
            is_automatic = isinstance(lambdas, int) and whole.problem.penalty.penalised.any()
            if isinstance(lambdas, int):
                lambdas = whole.grid(lambdas) if is_automatic else np.zeros(1)
        except NoMinimum as error:  # the unpenalised columns alone separate the classes
            self.failure = self.failure or error
            never = np.full(1, np.inf)
            terms = self.design.dataset.schema.n_terms
            return Trial(
                self._features, penalty, terms, np.ones(1), never, never, never, never[None]
            )
        trial = self._trial(whole, penalty, lambdas)
        return self._extended(whole, trial) if is_automatic else trial

    def _extended(self, whole: PathSolver, trial: Trial) -> Trial:
        """Stretch the grid, with as many values, for as long as its last λ is the best."""
        for _ in range(_MOST_EXTENSIONS):
            if not _is_still_falling(trial, self._loss):
                break
            lambdas = trial.lambdas
            grid = np.geomspace(lambdas[0], lambdas[-1] / _EXTENSION, len(lambdas))
            try:
                longer = self._trial(whole, trial.penalty, grid)
            except ConvergenceError:  # so faint a penalty is beyond the solver
                break
            if not np.nanmin(longer.mean, initial=np.inf) < trial.mean[-1]:
                break
            trial = longer
        return trial

    def _trial(self, whole: PathSolver, penalty: Penalty | None, lambdas: ndarray) -> Trial:
        if self._folds is None:
            figures = self._by_rows(whole, penalty, lambdas)
        else:
            figures = self._by_folds(self._folds, penalty, lambdas)
        return Trial(self._features, penalty, self.design.dataset.schema.n_terms, lambdas, *figures)

    def _by_folds(self, folds: Folds, penalty: Penalty | None, lambdas: ndarray) -> _Figures:
        count = len(folds.train)
        _require_room(count, lambdas)
        scores = np.empty((count, len(lambdas)))
        training = np.zeros(len(lambdas))
        for fold in range(count):
            try:
                scores[fold], squares, own = self._score_fold(folds, fold, penalty, lambdas)
            except (ConvergenceError, InputError) as error:
                raise type(error)(f"on the training rows of fold {fold}: {error}") from error
            training += own / count
        if count == 1:  # one fold has no spread, but its rows have
            rows = folds.rows(folds.test[0])
            weights = self._inputs.dataset.in_memory().weights
            shares = _shares(None if weights is None else weights[rows], len(rows))
            return scores[0], _standard_error(scores[0], squares, shares), training, scores
        # A fold that holds out only classes which it has not trained on has no score.
        scored = scores[~np.isnan(scores[:, 0])] if self._loss.is_joint else scores
        return *_mean_and_error(scored, _shares(None, len(scored))), training, scores

    def _score_fold(
        self, folds: Folds, fold: int, penalty: Penalty | None, lambdas: ndarray
    ) -> ndarray:
        """Return three rows: the held-out mean loss, that of its square, and the training loss."""
        train, test = folds.train[fold], folds.test[fold]
        if self._fold_designs and (design := self._fold_designs.training_design(train)):
            thetas = PathSolver(Problem.of(design, self._loss, penalty)).solve(lambdas)
            held_out = mean_squared_losses(self._fold_designs.design(test), thetas)
            return np.array([held_out, np.nan * held_out, mean_squared_losses(design, thetas)])
        problem = self._inputs.training_rows(folds.rows(train)).problem(penalty, self._features)
        return self._score(problem, folds.rows(test), lambdas)

    def _score(self, problem: Problem, test: ndarray, lambdas: ndarray) -> ndarray:
        """Return `_score_fold`'s rows for one problem. With no minimum, they are infinite."""
        design, loss, _ = problem
        thetas = blank_path(design, lambdas)
        try:
            PathSolver(problem).fill(lambdas, thetas)
        except NoMinimum as error:
            self.failure = self.failure or NoMinimum(f"on the training rows of a fold: {error}")
        losses = np.full((3, len(lambdas)), np.inf)
        is_solved = ~np.isnan(thetas[:, 0, 0])
        if is_solved.any():
            thetas = thetas if is_solved.all() else thetas[is_solved]
            losses[:2, is_solved] = mean_losses(self._inputs.held_out(test, design), loss, thetas)
            losses[2, is_solved] = mean_losses(design, loss, thetas)[0]
        return losses

    def _by_rows(self, whole: PathSolver, penalty: Penalty | None, lambdas: ndarray) -> _Figures:
        """Leave out each row, for a few λ at a time if all the scores would be larger than X."""
        dataset = self._inputs.dataset.in_memory()
        weights = None if dataset.weights is None else dataset.weights[dataset.is_used]
        shares = _shares(weights, dataset.n_obs)
        size = max(self.design.n_params, _KEPT_SCORES // dataset.n_obs)
        parts = []
        for at in range(0, len(lambdas), size):
            scores, training = self._leave_one_out(whole, penalty, lambdas[at : at + size])
            parts.append([*_mean_and_error(scores, shares), training])
        mean, error, training = np.hstack(parts)
        again = partial(self._rescore, penalty, lambdas, shares, mean)
        return mean, error, training, scores if len(parts) == 1 else again

    def _rescore(
        self, penalty: Penalty | None, lambdas: ndarray, shares: ndarray, mean: ndarray
    ) -> ndarray:
        """Work out again the leave-one-out scores that were too many to keep."""
        _require_room(len(shares), lambdas)
        scores = self._leave_one_out(self.path_solver(penalty), penalty, lambdas)[0]
        if not np.allclose(shares @ scores, mean, rtol=1e-9, atol=0):
            raise InputError("so many scores are worked out on request, and X or y has changed")
        return scores

    def _leave_one_out(
        self, whole: PathSolver, penalty: Penalty | None, lambdas: ndarray
    ) -> tuple[ndarray, ndarray]:
        """Return each row's score and the training loss. Refit wherever the shortcut fails."""
        design = self.design
        scores, training = leave_one_out(design, whole.problem.penalty.l2, lambdas)
        if np.isnan(scores.sum()):
            (doubtful,) = np.nonzero(np.isnan(scores).any(axis=1))
            if len(doubtful) > MOST_FOLDS:
                raise InputError('the unpenalised columns are too close to dependent for cv="loo"')
            used = np.flatnonzero(design.dataset.in_memory().is_used)
            for row in doubtful:  # with the features and the scaling of all the rows, like the rest
                others = Design(design.dataset.subset(np.delete(used, row)), design.has_intercept)
                problem = Problem.of(others.with_scaling(design.scaling), self._loss, penalty)
                columns = np.isnan(scores[row])
                scores[row, columns] = self._score(problem, used[[row]], lambdas[columns])[0]
        if np.isnan(training).any():
            training = mean_squared_losses(design, whole.solve(lambdas))
        return scores, training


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
def _mean_and_error(scores: ndarray, shares: ndarray) -> tuple[ndarray, ndarray]:
    mean = shares @ scores
    return mean, _standard_error(mean, np.einsum("i,ij,ij->j", shares, scores, scores), shares)


@np.errstate(invalid="ignore", over="ignore")
def _standard_error(mean: ndarray, square: ndarray, shares: ndarray) -> ndarray:
    overlap = shares @ shares
    return np.sqrt(np.maximum(square - mean**2, 0) * overlap / max(1 - overlap, 1e-9))


def _shares(weights: ndarray | None, count: int) -> ndarray:
    return np.ones(count) / count if weights is None else weights / weights.sum(dtype=float)
