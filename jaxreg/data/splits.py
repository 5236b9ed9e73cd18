"""Dividing rows into those to fit on and those to hold out: one split, or folds."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import as_labels
from jaxreg.errors import InputError, require_aligned, require_count

DEFAULT_FOLDS = 5
MOST_FOLDS = 5_000
MOST_STREAM_FOLDS = 100  # each fold of a stream keeps its own sufficient statistics


class Split(NamedTuple):
    """Row numbers, each in rising order."""

    train: ndarray
    validation: ndarray
    test: ndarray


def split(
    rows: Any, validation: float = 0.2, test: float = 0.2, *, seed: int = 0, stratify: Any = None
) -> Split:
    """Deal rows at random into three parts. `rows` is their count, or anything of that length.

    `validation` and `test` are shares of the whole. With `stratify`, a label for each row, every
    part gets its share of every class.
    """
    n: Any = len(rows) if hasattr(rows, "__len__") else rows
    require_count("rows", n, least=1)
    shares = validation, test
    if not all(isinstance(each, Real) and each >= 0 for each in shares) or not sum(shares) < 1:
        raise InputError(
            f"validation and test must be shares that add up to less than 1, not {shares}"
        )
    sizes = [round(n * share) or int(share > 0) for share in shares]
    if sum(sizes) >= n:
        raise InputError(f"{n} row(s) are too few to split in the shares {shares}")
    require_aligned(rows=rows, stratify=stratify)
    classes = None
    if stratify is not None:
        labels, _ = as_labels(stratify, name="stratify")
        if labels.shape != (n, 1):
            raise InputError(f"stratify must hold one label for each of the {n} rows")
        classes = np.unique(labels[:, 0], return_inverse=True)[1]

    left = _shuffled(int(n), seed, classes)
    parts = []
    for size in sizes:  # evenly spaced along the order, and so within each class
        places = ((np.arange(size) + 0.5) * len(left) / max(size, 1)).astype(int)
        parts.append(np.sort(left[places]))
        left = np.delete(left, places)
    return Split(np.sort(left), *parts)


class Folds(NamedTuple):
    """Cross-validation folds. Each trains on some whole groups of rows, and tests on others.

    Statistics can then be computed once for each group, and added up for each fold.
    """

    group: Any  # each row's group, as an array; None for a stream, which uses `StreamFolds`
    train: ndarray  # (folds, groups): how often a fold takes each row of a group
    test: ndarray

    def rows(self, counts: ndarray) -> ndarray:
        """Return the row numbers that one row of `train` or `test` selects.

        For a stream, which has no row numbers, return the mask of groups itself.
        """
        if self.group is None:
            return counts
        return np.repeat(np.arange(len(self.group)), counts[self.group])


def equal_folds(is_used: ndarray, count: int, seed: int | None, classes: ndarray | None) -> Folds:
    """Deal the used rows into equal folds: shuffled and stratified, or in turn with no seed."""
    (used,) = np.nonzero(is_used)
    if count > len(used):
        raise InputError(f"cv={count} needs at least {count} rows, but there are {len(used)}")
    _require_few(count)
    if seed is not None:
        used = used[_shuffled(len(used), seed, None if classes is None else classes[used])]
    group = np.full(len(is_used), count, np.int32)  # the unused rows form one more group
    group[used] = np.arange(len(used)) % count
    test = np.eye(count, count + 1, dtype=np.int8)
    train = (1 - test) * (np.arange(count + 1) < count)
    return Folds(group, train, test)


def given_folds(is_used: ndarray, pairs: Iterable[Any], X: Any = None) -> Folds:
    """Build folds from the user's (train, test) pairs of row numbers, or of masks over X."""
    n = len(is_used)
    splits = []
    group = np.zeros(n, np.int64)
    for fold, pair in enumerate(pairs):
        _require_few(fold + 1)
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise InputError('cv must be a count, "loo", or (train, test) pairs of row numbers')
        masks = {f"cv[{fold}][{at}]": each for at, each in enumerate(pair) if _is_mask(each)}
        require_aligned(X=X, **masks)
        splits.append([_row_numbers(each, n, fold) for each in pair])
        train, test = (np.bincount(each, minlength=n) * is_used for each in splits[-1])
        if not (train.any() and test.any()):
            raise InputError(f"fold {fold} of cv has no rows to train on or none to test on")
        if (both := np.flatnonzero(train * test)).size:
            raise InputError(f"fold {fold} of cv both trains and tests on row {both[0]}")
        # Two rows stay in one group only while every fold treats them alike.
        state = train - test + test.max()
        group = np.unique(group * (state.max() + 1) + state, return_inverse=True)[1]
    if not splits:
        raise InputError("cv holds no splits; a generator that has been used up gives none")
    first = np.unique(group, return_index=True)[1]
    counts = np.array(
        [[(np.bincount(each, minlength=n) * is_used)[first] for each in pair] for pair in splits],
        np.int32,
    )
    return Folds(group, counts[:, 0], counts[:, 1])


class StreamFolds(NamedTuple):
    """Folds for a stream, by a hash of each row's number, since the row count is not yet known."""

    size: int = 1  # the number of folds
    seed: int = 0
    assigned: ndarray | None = None  # each row's fold, if the caller has counted the rows

    def folds(self, start: int, rows: int) -> ndarray:
        """Return the fold of each of `rows` rows, the first of which has the number `start`."""
        if self.assigned is not None:
            return self.assigned[start : start + rows]
        mixed = np.arange(start, start + rows, dtype=np.uint64)
        mixed += np.uint64((self.seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for bits, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64
            mixed = (mixed ^ (mixed >> np.uint64(bits))) * np.uint64(factor)
        return ((mixed >> np.uint64(32)) % np.uint64(self.size)).astype(np.intp)


def _is_mask(values: Any) -> bool:
    return np.asarray(values).dtype == bool


def _row_numbers(values: Any, n: int, fold: int) -> ndarray:
    numbers = np.asarray(values)
    if numbers.dtype == bool and numbers.shape == (n,):
        return np.flatnonzero(numbers)
    is_whole = numbers.ndim == 1 and (numbers.dtype.kind in "iu" or not numbers.size)
    if not is_whole or ((numbers < 0) | (numbers >= n)).any():
        raise InputError(f"fold {fold} of cv must hold row numbers from 0 to {n - 1}, or masks")
    return numbers.astype(np.int64)


def _require_few(count: int) -> None:
    if count > MOST_FOLDS:
        raise InputError(
            f"there may be {MOST_FOLDS:,} folds at most. Only ridge has a shortcut for leaving "
            "out each row in turn; use cv=10"
        )


def _shuffled(n: int, seed: Any, classes: ndarray | None) -> ndarray:
    """Return a random order of n rows, sorted by class if there are classes."""
    require_count("seed", seed, least=0)
    order = np.random.default_rng(seed).permutation(n)
    return order if classes is None else order[np.argsort(classes[order], kind="stable")]
