"""`tune`: choosing λ, the elastic-net mix and the feature map on held-out rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.api.fit import fit_setting
from jaxreg.api.inputs import Data, check_data
from jaxreg.api.opening import open_data
from jaxreg.api.path import check_lambdas, unit_penalty
from jaxreg.api.result import Fit
from jaxreg.api.streams import ScatteredData
from jaxreg.api.validation import Trial, Validator
from jaxreg.data.arrays import in_order
from jaxreg.data.dataset import check_rows
from jaxreg.data.labels import Order, as_labels, declared_order
from jaxreg.data.matrices import StackedRows
from jaxreg.data.missing import count_missing, drop_incomplete_rows
from jaxreg.data.schema import Missing
from jaxreg.data.splits import (
    MOST_FOLDS,
    MOST_STREAM_FOLDS,
    Folds,
    StreamFolds,
    equal_folds,
    given_folds,
)
from jaxreg.errors import ConvergenceError, InputError, require_aligned, require_count
from jaxreg.model.losses import SQUARED
from jaxreg.model.penalties import L1, ElasticNet, Penalty
from jaxreg.model.scaling import Method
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
    data = open_data(X, y, loss, weights, offset, intercept, scale, missing, categorical, device)
    folds: Any = None
    if not isinstance(data, Data):
        data, folds = _dealt_as_they_come(data, 5 if cv is None else cv, validation, seed)
    penalties, grid = _penalties(penalty, data), check_lambdas(lambdas)
    maps = list(features) if isinstance(features, list | tuple) else [features]
    if not maps or not penalties:
        raise InputError("features and penalty must each leave at least one choice")
    if not isinstance(data, Data):
        if len(maps) > 1:
            data.source.require_repeat("each of the features takes a pass")
    elif validation is None:
        has_shortcut = data.loss.is_quadratic and all(
            each is None or each.is_smooth for each in penalties
        )
        folds = _folds(data, 5 if cv is None else cv, seed, has_shortcut, (X, y))
    elif cv is None:
        count, data = len(data.rows.X), with_validation(data, validation, declared_order(y))
        folds = given_folds(data.is_used, [np.split(np.arange(len(data.rows.X)), [count])])
    else:
        raise InputError("give either cv or validation, not both")
    if data.loss.lacks_scale:
        data = _with_one_scale(data, folds, maps, penalties[0])

    settings, failure = {}, None
    for each in maps:
        validators: dict[bool, Validator] = {}
        for one in penalties:
            may_centre = one is None and each is not None  # a penalty is on the user's own terms
            if may_centre not in validators:
                own = data._replace(may_centre=may_centre)
                validators[may_centre] = Validator(own, each, folds)
            validator = validators[may_centre]
            trial = validator.run(one, 1 if one is None else grid)
            settings[trial] = validator.setting, validator.summary
            failure = failure or validator.failure
    trials = list(settings)

    def refit(trial: Trial, at: int) -> tuple[Fit, float]:
        (setting, summary), lam = settings[trial], float(trial.lambdas[at])
        chosen = trial.penalty and replace(trial.penalty, lam=np.asarray(lam))
        return fit_setting(setting, chosen, summary=summary), lam

    best, simplest = _choose(trials, failure)
    found = refit(*best)
    return Tuning(*found, *(found if simplest == best else refit(*simplest)), best[0], trials)


def _choose(
    trials: list[Trial], failure: Exception | None
) -> tuple[tuple[Trial, int], tuple[Trial, int]]:
    """The lowest score; and within its standard error, the fewest terms and then the largest λ."""
    choices = [
        (trial, int(at)) for trial in trials for at in np.flatnonzero(np.isfinite(trial.mean))
    ]
    if not choices:
        raise failure or ConvergenceError(
            "every choice has an infinite or undefined loss on held-out rows"
        )
    best = trial, at = min(
        choices, key=lambda c: (c[0].mean[c[1]], c[0].terms, -c[0].lambdas[c[1]])
    )
    limit = trial.mean[at] + np.nan_to_num(trial.standard_error[at], posinf=0)
    near = (c for c in choices if c[0].penalty is trial.penalty and c[0].mean[c[1]] <= limit)
    return best, min(near, key=lambda c: (c[0].terms, -c[0].lambdas[c[1]]))


def _penalties(penalty: Any, data: Any) -> list[Penalty | None]:
    if isinstance(penalty, ElasticNet) and np.ndim(penalty.l1_ratio) == 1:
        penalty = [replace(penalty, l1_ratio=ratio) for ratio in penalty.l1_ratio]
    if isinstance(penalty, list | tuple):
        return [one for each in penalty for one in _penalties(each, data)]
    return [None if penalty is None else unit_penalty(penalty, data)]


def _dealt_as_they_come(
    data: ScatteredData, cv: Any, validation: Any, seed: int
) -> tuple[ScatteredData, Folds]:
    count = cv.size if isinstance(cv, StreamFolds) else cv
    if validation is not None or not isinstance(count, Integral) or int(count) > MOST_STREAM_FOLDS:
        raise InputError(
            f"where no one array holds the rows, cv must be from 2 to {MOST_STREAM_FOLDS}"
        )
    require_count("cv", count, least=2)
    require_count("seed", seed, least=0)
    deal = cv if isinstance(cv, StreamFolds) else StreamFolds(int(count), int(seed))
    test = np.eye(deal.size, dtype=bool)
    return data._replace(deal=deal), Folds(None, ~test, test)


def _folds(data: Data, cv: Any, seed: int, has_shortcut: bool, given: Any) -> Folds | None:
    """None for ridge's leave-one-out."""
    if isinstance(cv, str) and cv.lower() == "loo":
        if data.rows.n_obs < 2:
            raise InputError('cv="loo" needs at least 2 rows')
        return None if has_shortcut else equal_folds(data.is_used, data.rows.n_obs, None, None)
    if isinstance(cv, Integral):
        require_count("cv", cv, least=2)
        require_count("seed", seed, least=0)
        y, classes = data.rows.y, None
        if data.classes is not None:
            classes = y.argmax(axis=1) if data.loss.is_joint else y[:, 0]
        return equal_folds(data.is_used, int(cv), seed, classes)
    if isinstance(cv, str | type) or not (isinstance(cv, Iterable) or hasattr(cv, "split")):
        raise InputError(f'cv must be a count, "loo", or (train, test) pairs of rows, not {cv!r}')
    try:
        pairs = list(islice(cv.split(*given), MOST_FOLDS + 1)) if hasattr(cv, "split") else cv
    except ValueError as error:
        raise InputError(
            f"cv failed: {error} For groups, pass cv=cv.split(X, y, groups)"
        ) from error
    return given_folds(data.is_used, pairs, given[0])


def _with_one_scale(
    data: Any, folds: Folds | None, maps: list[Any], penalty: Penalty | None
) -> Any:
    """Scores under different values of Huber's δ cannot be compared, so take the least."""
    seen = data.subset(folds.rows(folds.train[0])) if folds and len(folds.train) == 1 else data
    losses: list[Any] = [
        PathSolver(seen.under(each).problem(penalty or _LASSO)).loss for each in maps
    ]
    if np.ndim(losses[0].delta):
        raise InputError("with several targets, tune needs a delta for Huber")
    return data._replace(loss=min(losses, key=lambda each: each.delta))


# `tune`'s validation rows, set below the training rows and encoded as those are.


def with_validation(train: Data, validation: Any, class_order: Order) -> Data:
    """The training rows followed by the validation rows."""
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 4:
        raise InputError("validation must be (X, y), (X, y, weights) or (X, y, weights, offset)")
    X_held, y_held, held_weights, held_offset = (list(validation) + [None] * 2)[:4]
    rows, y_held = train.rows, in_order("y", y_held, train.target_names)
    y, weights, offset = rows.y, rows.weights, rows.offset
    if (offset is None) != (held_offset is None):
        raise InputError("an offset must be given for both the training and the validation rows")
    try:
        require_aligned(X=X_held, y=y_held, weights=held_weights, offset=held_offset)
        given_weights = held_weights
        X_held = rows.terms.match(X_held)
        y_held, held_weights, held_offset = drop_incomplete_rows(
            rows.terms.missing, X_held, y_held, held_weights, held_offset
        )
        if train.classes is not None:
            chosen = y.argmax(axis=1)[:, None] if train.loss.is_joint else y.astype(int)
            y, y_held = train.classes[chosen], as_labels(y_held, held_weights)[0]
            y, y_held = (
                each if y.dtype == y_held.dtype else each.astype(object) for each in (y, y_held)
            )
        targets = y_held if train.classes is None else np.zeros((len(y_held), rows.y.shape[1]))
        held = check_rows(X_held, targets, held_weights, held_offset, rows.terms)
        held.reduce(held.refuse_bad_values, lambda *_: None)
        if held.y.shape[1] != rows.y.shape[1]:
            raise InputError(f"y has {held.y.shape[1]} columns, not {rows.y.shape[1]}")
    except InputError as error:
        raise InputError(f"in validation, {error}") from error

    if weights is not None or held_weights is not None:  # rows without any get the others' mean
        given = [each for each in (rows, held) if each.weights is not None]
        mean = given[0].total_weight / given[0].n_obs
        weights = np.concatenate(
            [
                np.full(len(each.X), mean) if each.weights is None else each.weights
                for each in (rows, held)
            ]
        )
    X = StackedRows(rows.X, held.X)
    y = np.concatenate([y, held.y if train.classes is None else y_held])
    offset = None if offset is None else np.concatenate([rows.offset, held.offset])  # type: ignore[arg-type]
    both = check_data(
        X,
        y,
        train.loss,
        weights,
        offset,
        train.intercept,
        train.scale,
        terms=rows.terms,
        device=rows.device,
        class_order=class_order,
    )
    gaps = train.gaps.merge(count_missing(held.X, given_weights, held.weights))
    return both._replace(target_names=train.target_names, gaps=gaps)
