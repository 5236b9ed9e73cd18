"""From the user's arguments to a checked dataset, and from that to a design."""

from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy import ndarray

from jaxreg.api.records import decode, encode
from jaxreg.api.row_summary import RowSummary
from jaxreg.backend import find_device, is_jax
from jaxreg.data.arrays import Order, check_weights, column_names, declared_order, encode_labels
from jaxreg.data.batches import BatchReader
from jaxreg.data.dataset import Dataset, make_dataset
from jaxreg.data.encoding import Missing
from jaxreg.data.frames import categorical_positions, read_inputs
from jaxreg.data.missing import count_missing, drop_incomplete_rows
from jaxreg.data.schema import Schema
from jaxreg.data.shards import Codec, Shards, is_sharded
from jaxreg.data.sources import Batch, Partitions, Source, Stream, is_dask
from jaxreg.design.design import Design
from jaxreg.design.scaling import learn_design_scaling
from jaxreg.design.streaming import StreamDataset, StreamDesign
from jaxreg.errors import InputError, require_aligned
from jaxreg.model.family import Family
from jaxreg.model.group_lasso import GroupLasso
from jaxreg.model.losses import SQUARED, Loss, as_loss, require_solvable
from jaxreg.model.penalties import BaseElasticNet, Penalty, require_penalty
from jaxreg.model.scaling import Method, require_method
from jaxreg.model.subclasses import is_user_class
from jaxreg.solvers.problem import Problem

LARGEST_LAMBDA = 1e200
_MISSING = get_args(Missing)
_LARGEST_FACTOR = 1e40  # of a penalty


class FitInputs(NamedTuple):
    """A dataset, and what the user asks of it besides features and a penalty."""

    dataset: Dataset
    loss: Loss
    has_intercept: bool
    scale: Method | None
    may_centre: bool = False  # whether a polynomial may be fitted about another origin
    is_fold: bool = False

    def design(self, features: Any = None) -> Design:
        """Learn the feature map and the scaling from the rows, and return their design."""
        dataset = self.dataset
        if features is not None:
            dataset = dataset.with_features(features, self.may_centre and self.has_intercept)
        if self.loss.is_likelihood and (self.is_fold or not dataset.is_in_memory):
            dataset = _with_present_classes(dataset, self.loss)
        design = (Design if dataset.is_in_memory else StreamDesign)(dataset, self.has_intercept)
        if self.scale is not None:
            design.scaling = learn_design_scaling(design, self.scale)
        return design if self.loss.is_quadratic else design.for_iterating(self.loss)

    def problem(self, penalty: Penalty | None, features: Any = None) -> Problem:
        return Problem.of(self.design(features), self.loss, penalty)

    def training_rows(self, selection: ndarray) -> "FitInputs":
        """Return the training rows of a fold."""
        return self._replace(dataset=self.dataset.subset(selection), is_fold=True)

    def held_out(self, selection: ndarray, training: Design) -> Design:
        """Return the design of these rows, with the terms, shift and classes of the training's."""
        dataset = self.dataset.subset(selection).with_terms_of(training.dataset)
        kept = training.dataset.kept_classes
        return training.on(dataset if kept is None else dataset.with_classes(kept))


def open_inputs(
    X: Any,
    y: Any,
    loss: Any,
    weights: Any,
    offset: Any,
    intercept: bool,
    scale: Method | None,
    missing: Missing,
    categorical: Any,
    device: Any,
) -> FitInputs:
    """Check the arguments of `fit`, `path` or `tune`. With no y, X is a stream of batches."""
    if device is not None:
        device = find_device(device)
    source = _as_source(Batch(X, y, weights, offset))
    if source is None:
        return array_inputs(
            X, y, loss, weights, offset, intercept, scale, missing, categorical, device
        )
    loss = _check_options(loss, intercept, scale, missing)
    if not loss.is_smooth:
        raise InputError(
            f"{type(loss).__name__} needs all the rows in one array; batches, shards and "
            "partitions take the smooth losses, such as Huber"
        )
    if not loss.is_quadratic:
        source.require_repeat(f"{type(loss).__name__} takes several passes")
    if missing == "mean":
        source.require_repeat('missing="mean" takes a pass of its own')
    reader = BatchReader(loss, missing, categorical, device)
    dataset = StreamDataset(source, reader, bool(intercept), scale in ("max", "mean"))
    return FitInputs(dataset, loss, bool(intercept), scale)


def array_inputs(
    X: Any,
    y: Any,
    loss: Any = SQUARED,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    scale: Method | None = None,
    missing: Missing = "raise",
    categorical: Any = (),
    device: Any = None,
    schema: Schema | None = None,
    class_order: Order = None,
) -> FitInputs:
    """Check rows in memory. `schema` and `class_order` are those of earlier rows, if X has them."""
    loss = _check_options(loss, intercept, scale, missing)
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    given_y, given_weights = y, weights
    if schema is None:
        raw = read_inputs(X, categorical_positions(categorical, X), None, missing)
        if not len(raw.values):
            raise InputError("X has no rows")
        if missing != "raise":
            y, weights, offset = drop_incomplete_rows(missing, raw.values, y, weights, offset)
        needs_weights = weights is not None and (missing != "raise" or raw.non_numeric)
        checked = check_weights(weights, len(raw.values)) if needs_weights else None
        schema = Schema.learn(raw, checked, missing, bool(intercept))
        X = schema.encode(raw)
    else:
        y, weights, offset = drop_incomplete_rows(schema.missing, X, y, weights, offset)

    classes = None
    if loss.is_classifier:
        y, classes = encode_labels(y, weights, loss, class_order or declared_order(given_y))
    dataset = make_dataset(X, y, weights, offset, schema, device)
    dataset.classes = classes
    if loss.is_joint and offset is not None and np.shape(offset) != dataset.y.shape:
        shape = dataset.y.shape
        raise InputError(f"offset must have a column for each class, so the shape {shape}")
    dataset.refuse_targets_outside(loss)
    _require_some_events(dataset, loss)
    if dataset.n_targets > 1 and not loss.is_joint:
        dataset.target_names = column_names(given_y)
    if missing != "raise":
        dataset.missing_counts = count_missing(X, given_weights, dataset.weights)
    return FitInputs(dataset, loss, bool(intercept), scale)


def adopt_summary(inputs: FitInputs, features: Any) -> Any:
    """If the source is a `RowSummary`, take its first pass. Return the features to fit with."""
    dataset = inputs.dataset
    if not (isinstance(dataset, StreamDataset) and isinstance(dataset.source, RowSummary)):
        return features
    summary = dataset.source
    if features is not None or dataset.reader.categorical or dataset.reader.missing != "raise":
        raise InputError("features, missing and categorical are given to the RowSummary itself")
    if not summary.n_obs:
        raise InputError("this RowSummary has no rows yet")
    dataset.features = summary.features
    dataset.accept(summary.first_pass)
    return summary.features


def check_penalty(penalty: Any, dataset: Dataset) -> Penalty | None:
    """Return the penalty with its numbers as float64 arrays, in the order of X's columns."""
    if penalty is None:
        return None
    require_penalty(penalty)
    if not isinstance(penalty, BaseElasticNet | GroupLasso):
        return penalty.with_lam(_check_lam(penalty.lam, dataset))
    if isinstance(penalty, BaseElasticNet):
        if not isinstance(penalty.positive, bool | np.bool_):
            raise InputError(f"positive must be True or False, not {penalty.positive!r}")
        ratio = np.asarray(penalty.ratio)
        if ratio.dtype.kind not in "fiu" or ratio.ndim or not 0 <= ratio <= 1:
            raise InputError(f"l1_ratio must be one number from 0 to 1, not {penalty.ratio!r}")
    factors = None
    if penalty.factors is not None:
        factors = check_strength("factors", _by_name(penalty.factors, dataset), _LARGEST_FACTOR)
    return replace(penalty, lam=_check_lam(penalty.lam, dataset), factors=factors)


def _check_lam(lam: Any, dataset: Dataset) -> ndarray:
    return check_strength("the penalty's lam (λ)", _by_name(lam, dataset))


def check_strength(name: str, values: Any, most: float = LARGEST_LAMBDA) -> ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub" or not ((array >= 0) & (array.astype(float) <= most)).all():
        raise InputError(
            f"{name} must be finite and not negative (and {most:g} at most), "
            f"not {repr(values)[:80]}"
        )
    return array.astype(np.float64)


def _by_name(values: Any, dataset: Dataset) -> Any:
    """Turn a dict or a series of numbers into a list, by the names of the terms or the columns."""
    if not hasattr(values, "keys"):
        return values
    schema = dataset.schema  # which for a stream takes a pass
    columns = schema.columns
    named = {str(name): value for name, value in values.items()}
    if set(named) == set(schema.input_names):
        return [named[name] for name in schema.input_names]
    if columns and schema.encoding and set(named) == set(columns):
        return np.repeat([named[column] for column in columns], schema.encoding.widths)
    if columns and set(named) < set(columns):
        missing = [column for column in columns if column not in named]
        raise InputError(f"the penalty has no number for the columns {missing}")
    return values


def _check_options(loss: Any, intercept: bool, scale: Method | None, missing: Missing) -> Loss:
    """Check the options that do not depend on the rows, and return the loss."""
    if not isinstance(intercept, bool | np.bool_):
        raise InputError(f"intercept must be True or False, not {intercept!r}")
    if scale is not None:
        require_method(scale)
    if not isinstance(missing, str) or missing not in _MISSING:
        raise InputError(f"missing must be one of {_MISSING}, not {missing!r}")
    loss = as_loss(loss)
    require_solvable(loss)
    if isinstance(loss, Family) and is_user_class(type(loss)):
        _require_numpy_results(loss)
    if not loss.requirement:
        return loss
    given = {name: value for name, value in vars(loss).items() if value is not None}
    numbers = list(map(np.asarray, given.values()))
    is_one_number = len(numbers) == 1 and numbers[0].dtype.kind in "fiu" and not numbers[0].ndim
    if not (loss.lacks_scale or (is_one_number and loss.is_valid())):
        raise InputError(f"{loss.requirement}, but the loss is {loss!r}")
    return replace(loss, **{name: float(value) for name, value in given.items()})


def _require_numpy_results(family: Family) -> None:
    """Refuse a user's family that lacks a method, or gives JAX's arrays, which may be float32."""
    half = np.full((1, 1), 0.5)
    try:
        with np.errstate(all="ignore"):
            results = [family.value(half, half), *family.evaluate(half, half)]
            results += [family.inverse_link(half), family.link(half)]
    except NotImplementedError:
        raise InputError(f"{type(family).__name__} needs value, derivative and curvature") from None
    if any(map(is_jax, results)):
        raise InputError(
            f"{type(family).__name__} must compute with the library of its arguments: "
            "use xp = prediction.__array_namespace__() in place of jax.numpy"
        )


def _as_source(whole: Batch) -> Source | None:
    """Return the source of these rows, or None if arrays in memory hold them."""
    if type(whole.X) is ndarray and whole.y is not None:
        return None
    if whole.y is None:
        if whole.weights is not None or whole.offset is not None:
            raise InputError("weights and offsets go in the batches, as (X, y, weights, offset)")
        return whole.X if isinstance(whole.X, Source) else Stream(whole.X)
    if is_dask(whole.X):
        return Partitions(whole)
    return Shards(whole, Codec(encode, decode)) if is_sharded(whole.X) else None


def _require_some_events(dataset: Dataset, loss: Loss) -> None:
    has_floor = isinstance(loss, Family) and not loss.is_classifier and loss.domain[0] == 0
    if has_floor and not dataset.count_positive().all():
        raise InputError(f"y is zero in every row, so a {type(loss).__name__} fit has no minimum")


def _with_present_classes(dataset: Dataset, loss: Loss) -> Dataset:
    """Check y for a fold or a stream. Softmax goes without any class that a fold lacks."""
    if not loss.is_classifier:
        if not dataset.is_in_memory:
            _require_some_events(dataset, loss)
        return dataset
    counts = dataset.count_positive()
    if loss.is_joint and 1 < np.count_nonzero(counts) < len(counts):
        return dataset.with_classes(counts > 0)
    if not counts.all() or (counts == dataset.n_obs).any():
        raise InputError("a class is missing; each needs rows in every training set")
    return dataset
