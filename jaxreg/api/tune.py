"""`tune`: choosing λ, the elastic-net mix and the feature map on held-out rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.api.inputs import FitInputs, array_inputs, open_inputs
from jaxreg.api.path import check_lambdas, check_path_penalty
from jaxreg.api.result import Fit
from jaxreg.api.validation import Trial, Validator
from jaxreg.data.arrays import Order, as_labels, declared_order, select_columns
from jaxreg.data.dataset import ArrayDataset, Dataset, make_dataset
from jaxreg.data.encoding import Missing
from jaxreg.data.matrices import stack_rows
from jaxreg.data.missing import count_missing, drop_incomplete_rows
from jaxreg.data.sources import Batch
from jaxreg.data.splits import (
    DEFAULT_FOLDS,
    MOST_FOLDS,
    MOST_STREAM_FOLDS,
    Folds,
    StreamFolds,
    equal_folds,
    given_folds,
)
from jaxreg.design.streaming import StreamDataset
from jaxreg.errors import ConvergenceError, InputError, require_aligned, require_count
from jaxreg.model.losses import SQUARED
from jaxreg.model.penalties import L1, ElasticNet, Penalty
from jaxreg.model.scaling import Method
from jaxreg.progress import shows_progress
from jaxreg.solvers.paths import PathSolver

_LASSO = L1()


@dataclass(frozen=True, eq=False)
class Tuning:
    """The result of `tune`.

    best: the choice of lowest mean score, refitted on all the rows; `best_lambda` is its λ.
    one_se: likewise, the simplest choice within one standard error of that score.
    lambdas, scores: those of the best choice's trial; `scores` is (folds, λ).
    trials: one for each feature map and penalty, in the order given.
    """

    best: Fit = field(repr=False)
    best_lambda: float
    one_se: Fit = field(repr=False)
    one_se_lambda: float
    best_trial: Trial
    trials: list[Trial] = field(repr=False)

    @property
    def lambdas(self) -> ndarray:
        return self.best_trial.lambdas

    @property
    def scores(self) -> ndarray:
        return self.best_trial.scores


@shows_progress
def tune(
    X: Any,
    y: Any = None,
    *,
    penalty: Any = _LASSO,
    lambdas: Any = None,
    cv: Any = None,
    validation: Any = None,
    seed: int = 0,
    loss: Any = SQUARED,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    features: Any = None,
    scale: Method | None = None,
    device: Any = None,
    missing: Missing = "raise",
    categorical: Any = (),
) -> Tuning:
    """Score each λ, and each of several `features` or penalties, by the held-out mean loss.

    cv: a number of folds (5 by default) shuffled by `seed`, "loo", or (train, test) pairs of rows.
    validation: in place of `cv`, held-out rows as (X, y), with their weights and offset if any.
    With no y, X is a stream, as for `fit_batches`, and `cv` must be a number.
    """
    inputs = open_inputs(
        X, y, loss, weights, offset, intercept, scale, missing, categorical, device
    )
    folds: Folds | None = None  # None leaves out one row at a time, by ridge's shortcut
    if isinstance(inputs.dataset, StreamDataset):
        inputs, folds = _stream_folds(inputs, inputs.dataset, cv, validation, seed)
    penalties = _each_penalty(penalty, inputs.dataset)
    grid = check_lambdas(lambdas)
    maps = list(features) if isinstance(features, list | tuple) else [features]
    if not maps or not penalties:
        raise InputError("features and penalty must each leave at least one choice")

    if folds is not None:
        if len(maps) > 1:
            inputs.dataset.require_repeat("each of the features takes a pass")
    elif validation is None:
        is_ridge = inputs.loss.is_quadratic and all(e is None or e.is_smooth for e in penalties)
        folds = _array_folds(inputs, cv, seed, is_ridge, X, y)
    elif cv is None:
        inputs, folds = _with_validation(inputs, validation, declared_order(y))
    else:
        raise InputError("give either cv or validation, not both")
    if inputs.loss.lacks_scale:
        inputs = _with_one_scale(inputs, folds, maps, penalties[0])

    validators: dict[Trial, Validator] = {}
    for each in maps:
        validators |= _run_trials(inputs, each, folds, penalties, grid)
    failures = (each.failure for each in validators.values() if each.failure)
    best, simplest = _choose(list(validators), next(failures, None))
    best_fit = validators[best.trial].refit(best.trial.penalty, best.lam)
    one_se = best_fit
    if simplest != best:
        one_se = validators[simplest.trial].refit(simplest.trial.penalty, simplest.lam)
    return Tuning(best_fit, best.lam, one_se, simplest.lam, best.trial, list(validators))


def _run_trials(
    inputs: FitInputs,
    features: Any,
    folds: Folds | None,
    penalties: list[Penalty | None],
    grid: ndarray | int,
) -> dict[Trial, Validator]:
    """Score one feature map with each penalty. Return each trial with what can refit it."""
    trials = {}
    shared: dict[bool, Validator] = {}
    for penalty in penalties:
        may_centre = penalty is None and features is not None  # a penalty is on the user's terms
        if may_centre not in shared:
            shared[may_centre] = Validator(inputs._replace(may_centre=may_centre), features, folds)
        validator = shared[may_centre]
        trials[validator.run(penalty, 1 if penalty is None else grid)] = validator
    for validator in shared.values():
        validator.release()
    return trials


class _Choice(NamedTuple):
    """One λ of one trial."""

    trial: Trial
    at: int

    @property
    def lam(self) -> float:
        return float(self.trial.lambdas[self.at])

    @property
    def score(self) -> float:
        return self.trial.mean[self.at]

    def complexity(self) -> tuple[int, float]:
        return self.trial.terms, -self.lam


def _choose(trials: list[Trial], failure: Exception | None) -> tuple[_Choice, _Choice]:
    """Return the choice of lowest score, and the simplest one within its standard error."""
    lowest = []  # of each trial
    for trial in trials:
        if len(finite := np.flatnonzero(np.isfinite(trial.mean))):
            order = np.lexsort([-trial.lambdas[finite], trial.mean[finite]])
            lowest.append(_Choice(trial, int(finite[order[0]])))
    if not lowest:
        raise failure or ConvergenceError(
            "every choice has an infinite or undefined loss on held-out rows"
        )
    best = min(lowest, key=lambda choice: (choice.score, choice.complexity()))
    limit = best.score + np.nan_to_num(best.trial.standard_error[best.at], posinf=0)
    near = [
        _Choice(trial, at)
        for trial in trials
        if trial.penalty is best.trial.penalty
        for at in np.flatnonzero(np.isfinite(trial.mean) & (trial.mean <= limit)).tolist()
    ]
    return best, min(near, key=_Choice.complexity)


def _each_penalty(penalty: Any, dataset: Dataset) -> list[Penalty | None]:
    """Return the checked penalties to try, from one, a list, or an elastic net of several mixes."""
    if isinstance(penalty, ElasticNet) and np.ndim(penalty.l1_ratio) == 1:
        penalty = [replace(penalty, l1_ratio=ratio) for ratio in penalty.l1_ratio]
    if isinstance(penalty, list | tuple):
        return [one for each in penalty for one in _each_penalty(each, dataset)]
    return [None if penalty is None else check_path_penalty(penalty, dataset)]


def _stream_folds(
    inputs: FitInputs, dataset: StreamDataset, cv: Any, validation: Any, seed: int
) -> tuple[FitInputs, Folds]:
    """Have the stream assign its rows to folds as they come."""
    count = cv.size if isinstance(cv, StreamFolds) else DEFAULT_FOLDS if cv is None else cv
    if validation is not None or not isinstance(count, Integral) or int(count) > MOST_STREAM_FOLDS:
        raise InputError(
            f"where no one array holds the rows, cv must be from 2 to {MOST_STREAM_FOLDS}"
        )
    require_count("cv", count, least=2)
    require_count("seed", seed, least=0)
    folds = cv if isinstance(cv, StreamFolds) else StreamFolds(int(count), int(seed))
    test = np.eye(folds.size, dtype=bool)
    return inputs._replace(dataset=replace(dataset, folds=folds)), Folds(None, ~test, test)


def _array_folds(
    inputs: FitInputs, cv: Any, seed: int, is_ridge: bool, X: Any, y: Any
) -> Folds | None:
    """Return the folds that `cv` asks for, or None for ridge's leave-one-out."""
    dataset = inputs.dataset.in_memory()
    cv = DEFAULT_FOLDS if cv is None else cv
    if isinstance(cv, str) and cv.lower() == "loo":
        if dataset.n_obs < 2:
            raise InputError('cv="loo" needs at least 2 rows')
        return None if is_ridge else equal_folds(dataset.is_used, dataset.n_obs, None, None)
    if isinstance(cv, Integral):
        require_count("cv", cv, least=2)
        require_count("seed", seed, least=0)
        classes = None
        if dataset.classes is not None:
            classes = dataset.y.argmax(axis=1) if inputs.loss.is_joint else dataset.y[:, 0]
        return equal_folds(dataset.is_used, int(cv), seed, classes)
    if isinstance(cv, str | type) or not (isinstance(cv, Iterable) or hasattr(cv, "split")):
        raise InputError(f'cv must be a count, "loo", or (train, test) pairs of rows, not {cv!r}')
    try:
        pairs = list(islice(cv.split(X, y), MOST_FOLDS + 1)) if hasattr(cv, "split") else cv
    except ValueError as error:
        raise InputError(
            f"cv failed: {error} For groups, pass cv=cv.split(X, y, groups)"
        ) from error
    return given_folds(dataset.is_used, pairs, X)


def _with_one_scale(
    inputs: FitInputs, folds: Folds | None, maps: list[Any], penalty: Penalty | None
) -> FitInputs:
    """Fix the loss's scale at the least noise that any map leaves, so that scores compare."""
    seen = (
        inputs.training_rows(folds.rows(folds.train[0]))
        if folds and len(folds.train) == 1
        else inputs
    )
    losses = [PathSolver(seen.problem(penalty or _LASSO, each)).loss for each in maps]
    if np.ndim(losses[0].spread):
        loss = inputs.loss
        raise InputError(
            f"with several targets, tune needs a {loss.scale_field} for {type(loss).__name__}"
        )
    return inputs._replace(loss=min(losses, key=lambda each: each.spread))


def _with_validation(
    inputs: FitInputs, validation: Any, class_order: Order
) -> tuple[FitInputs, Folds]:
    """Return the training rows with the validation rows below them, and the fold that they make."""
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 4:
        raise InputError("validation must be (X, y), (X, y, weights) or (X, y, weights, offset)")
    train = inputs.dataset.in_memory()
    given = Batch(*validation)
    given = given._replace(y=select_columns("y", given.y, train.target_names))
    if train.has_offset != (given.offset is not None):
        raise InputError("an offset must be given for both the training and the validation rows")
    try:
        held, held_y = _read_validation(train, given)
    except InputError as error:
        raise InputError(f"in validation, {error}") from error

    y = train.y
    if train.classes is not None:  # the validation rows may add a class, so go back to labels
        y = train.classes[y.argmax(axis=1)[:, None] if inputs.loss.is_joint else y.astype(int)]
        if y.dtype != held_y.dtype:
            y, held_y = y.astype(object), held_y.astype(object)
    weights = None
    if weighted := [each for each in (train, held) if each.weights is not None]:
        mean = weighted[0].total_weight / weighted[0].n_obs  # for the rows that have none
        parts = [np.full(len(e.y), mean) if e.weights is None else e.weights for e in (train, held)]
        weights = np.concatenate(parts)
    offsets = [each.offset for each in (train, held) if each.offset is not None]
    both = array_inputs(
        stack_rows(train.X, held.X),
        np.concatenate([y, held_y]),
        inputs.loss,
        weights,
        np.concatenate(offsets) if offsets else None,
        inputs.has_intercept,
        inputs.scale,
        device=train.device,
        schema=train.schema,
        class_order=class_order,
    )
    dataset = both.dataset.in_memory()
    dataset.target_names = train.target_names
    held_missing = count_missing(held.X, given.weights, held.weights)
    dataset.missing_counts = train.missing_counts.merge(held_missing)
    return both, given_folds(dataset.is_used, [np.split(np.arange(len(dataset.y)), [len(y)])])


def _read_validation(train: ArrayDataset, given: Batch) -> tuple[ArrayDataset, ndarray]:
    """Check the validation rows, encoded as the training rows are. Also return their own y."""
    require_aligned(**given._asdict())
    X = train.schema.match(given.X)
    y, weights, offset = drop_incomplete_rows(train.schema.missing, X, *given[1:])
    labels = None
    if train.classes is not None:
        labels = as_labels(y, weights)[0]
        y = np.zeros((len(labels), train.n_targets))
    held = make_dataset(X, y, weights, offset, train.schema)
    held.refuse_bad_values()
    if held.n_targets != train.n_targets:
        raise InputError(f"y has {held.n_targets} columns, not {train.n_targets}")
    return held, held.y if labels is None else labels
