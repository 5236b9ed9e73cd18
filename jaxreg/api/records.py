"""The file format: results as versioned JSON with a checksum, which holds no code.

Decoding builds only the record types that are listed here, and the losses of the registry.
"""

import base64
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import fields
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy import ndarray

import jaxreg
from jaxreg.atomic import replacing
from jaxreg.data.batches import BatchSchema
from jaxreg.data.encoding import ColumnEncoding, Encoding
from jaxreg.data.feature_maps import BesideIndicators
from jaxreg.data.missing import MissingCounts
from jaxreg.data.schema import Schema
from jaxreg.design.evaluation import LossSums
from jaxreg.design.first_pass import FirstPass
from jaxreg.design.statistics import SufficientStatistics
from jaxreg.design.streaming import TargetSums
from jaxreg.errors import InputError
from jaxreg.linalg.extended import TwoFloat
from jaxreg.linalg.factors import Dependence
from jaxreg.model.features import CentredPolynomial, Fourier, Polynomial, RadialBasis
from jaxreg.model.group_lasso import GroupLasso
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import L1, L2, ElasticNet
from jaxreg.model.registry import parameters_of, registered_losses
from jaxreg.model.scaling import Scaling
from jaxreg.solvers.correction import ResidualSums
from jaxreg.solvers.problem import CovarianceFactor, LikelihoodSums, Separation, ShiftedModel
from jaxreg.text import Notation


class _Record(NamedTuple):
    """How one class is written. The tag and the keys are the format, and must never change."""

    tag: str
    cls: type
    attributes: dict[str, str]  # for each key in the file, the attribute that holds its value


class SavedStatistics(NamedTuple):
    """A row summary's schema and sufficient statistics, as its file holds them."""

    schema: BatchSchema
    factor: ndarray
    shift: ndarray
    n_obs: int
    total_weight: float
    log_weights: float
    extremes: ndarray | None

    @staticmethod
    def of(schema: BatchSchema, found: SufficientStatistics) -> "SavedStatistics":
        totals = found.n_obs, found.total_weight, found.log_weights
        return SavedStatistics(schema, found.R, found.shift, *totals, found.extremes)

    def to_statistics(self) -> SufficientStatistics:
        fields = self._asdict()
        n_params = len(self.shift) - fields.pop("schema").targets
        return SufficientStatistics(n_params=n_params, has_intercept=True, **fields)


def attributes_by_key(keys: str, **renamed: str) -> dict[str, str]:
    """Map each of a file's keys to the attribute of the same name, or to the one in `renamed`."""
    return {key: renamed.get(key, key) for key in keys.split()}


def _record(tag: str, cls: type, keys: str = "", **renamed: str) -> _Record:
    return _Record(tag, cls, attributes_by_key(keys, **renamed))


def _message(cls: Any) -> _Record:
    """Describe a result of a pass. Only the hosts of one run exchange it, so it is in no file."""
    names = getattr(cls, "_fields", None) or [each.name for each in fields(cls)]
    return _record(f"pass {cls.__name__}", cls, " ".join(names))


_RECORDS = [
    _record("L1", L1, "lam factors positive"),
    _record("L2", L2, "lam factors positive"),
    _record("ElasticNet", ElasticNet, "lam factors positive l1_ratio"),
    _record(
        "Terms",
        Schema,
        "inputs columns rounding blur features encoding",
        inputs="n_inputs",
        blur="absolute_rounding",
    ),
    _record("Encoding", Encoding, "inputs missing"),
    _record("Input", ColumnEncoding, "name kind levels has_reference fill"),
    _record("Polynomial", Polynomial, "degree interactions"),
    _record("Fourier", Fourier, "order period"),
    _record("RadialBasis", RadialBasis, "k width seed centres"),
    _record("BesideIndicators", BesideIndicators, "map is_indicator"),
    _record("Scaling", Scaling, "centre unit"),
    _record(
        "Geometry",
        CovarianceFactor,
        "whitener theta shift spread dependence floor",
        whitener="inverse_factor",
        spread="centred_squares",
    ),
    _record(
        "Dependence",
        Dependence,
        "basis dependent mix doubt involves_intercept",
        basis="independent",
        doubt="tolerance",
    ),
    _record("Likelihood", LikelihoodSums, "log deviance pearson n_scales"),
    _record("Shifted", ShiftedModel, "x_shift w level"),
    _record("TwoFloat", TwoFloat, "hi lo"),
    _record(
        "Digest",
        SavedStatistics,
        "layout R shift n_obs total_weight log_weights extremes",
        layout="schema",
        R="factor",
    ),
    _record(
        "Layout",
        BatchSchema,
        "columns rounding encoding orders corners targets target_names has_offset classes "
        "class_order",
    ),
    # These came with version 2.
    _record("CentredPolynomial", CentredPolynomial, "map origin spacing"),
    _record("Gaps", MissingCounts, "dropped filled"),
    _record("Notation", Notation, "column decimal separator unit date_format is_format_given"),
    # These came with version 3.
    _record("GroupLasso", GroupLasso, "lam groups factors"),
    _record("Separation", Separation, "n_rows terms"),
    *map(_message, [FirstPass, SufficientStatistics, LossSums, ResidualSums, TargetSums]),
]
_BY_CLASS = {record.cls: record for record in _RECORDS}
_BY_TAG = {record.tag: record for record in _RECORDS}
_READABLE = 10_000  # numbers; a larger array is written as bytes, which is ten times as fast


def _loss_record(cls: type | None) -> _Record | None:
    for tag, known in registered_losses().items():
        if known is cls:
            return _record(tag, known, " ".join(parameters_of(known)))
    return None


def _unknown(tag: str) -> NoReturn:
    raise _UnknownRecord(
        f"it holds a {tag[:80]!r}, which is unknown here; "
        "if that is a family of your own, run its register_family first"
    )


class _UnknownRecord(Exception):
    pass


def encode(value: Any) -> Any:
    """Return the value as what JSON holds. Every kind of sequence comes back as a tuple."""
    record = _loss_record(type(value)) if isinstance(value, Loss) else _BY_CLASS.get(type(value))
    if record is not None:
        content = {key: encode(getattr(value, name)) for key, name in record.attributes.items()}
        return {"type": record.tag} | content
    if hasattr(value, "shape"):
        array = np.asarray(value)
        return _encode_array(array) if array.ndim else encode(array.item())
    if isinstance(value, float):  # without −0, whose sign other programs may drop
        return value + 0.0 if math.isfinite(value) else {"type": "float", "value": str(value)}
    if type(value) in (list, tuple, set):
        return list(map(encode, value))
    if type(value) is dict:
        return {key: encode(each) for key, each in value.items()}
    if isinstance(value, str | int | None):
        return value
    raise InputError(
        f"this model holds your own function or class ({repr(value)[:80]}), and a saved model "
        "holds no code; use a built-in one, or save coef and intercept yourself"
    )


def _encode_array(array: ndarray) -> dict[str, Any]:
    # BLAS rounds by the memory order, so that is kept too.
    order: Any = "F" if array.ndim > 1 and array.strides[0] < array.strides[1] else "C"
    if array.dtype.kind == "T":  # NumPy's text of any length
        array = array.astype(object)
    flat = array.ravel(order).astype(array.dtype.newbyteorder("<"), copy=False)
    record = {"type": "array", "dtype": flat.dtype.str, "shape": array.shape, "order": order}
    if flat.dtype.kind in "mMS" or (flat.dtype.kind != "O" and flat.size > _READABLE):
        return record | {"base64": base64.b64encode(flat.tobytes()).decode()}
    if flat.dtype.kind == "O" and not all(isinstance(each, str | int | float) for each in flat):
        raise InputError(f"only text and numbers can be saved as class labels, not {flat[0]!r}")
    return record | {"values": encode(flat.tolist())}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(decode, value))
    if not isinstance(value, dict):
        return value
    record = {key: decode(each) for key, each in value.items()}
    match record.pop("type", None):
        case None:
            return record
        case "float":
            return float(record["value"])
        case "array":
            if "base64" in record:
                flat = np.frombuffer(base64.b64decode(record["base64"]), record["dtype"]).copy()
            else:
                flat = np.array(record["values"], record["dtype"])
            return flat.reshape(record["shape"], order=record["order"])
        case tag:
            _, cls, attributes = (
                _BY_TAG.get(tag) or _loss_record(registered_losses().get(tag)) or _unknown(tag)
            )
            return cls(**{attributes[key]: each for key, each in record.items()})


Result = TypeVar("Result")

VERSION = 3

# Other programs may write 1.0 as 1. These keys hold floats, and the next ones hold whichever
# of the two the user gave.
_FLOATS = {
    *("coef", "intercept", "lam", "factors", "delta", "q", "fill", "rounding", "blur", "origin"),
    *("log_weights", "total_weight", "smoothness", "stable_rate", "condition_number"),
    *("theta", "power"),
}
_EITHER = "l1_ratio", "period", "width"


def write_document(path: str | PathLike[str], kind: str, content: dict[str, Any]) -> None:
    document = {
        "format": f"jaxreg {kind}",
        "version": VERSION,
        "written_by": f"jaxreg {jaxreg.__version__}",
        **{key: encode(value) for key, value in content.items()},
    }
    document["checksum"] = _checksum(document)
    lines = [f' "{key}": {json.dumps(value, allow_nan=False)}' for key, value in document.items()]
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_document(
    path: str | PathLike[str], kind: str, build: Callable[[dict[str, Any]], Result]
) -> Result:
    try:
        document = json.loads(Path(path).read_bytes(), parse_int=_parse_int)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or no jaxreg {kind}: it is not valid JSON") from error
    if not isinstance(document, dict) or document.get("format") != f"jaxreg {kind}":
        raise InputError(f"{path} is not a saved jaxreg {kind}")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, from a newer jaxreg; this one reads up to "
            f"version {VERSION}, so upgrade it"
        )
    checksum = document.pop("checksum", None)
    try:
        for reading in _readings(document):
            if _checksum(reading) == checksum:
                return build({key: decode(value) for key, value in reading.items()})
    except _UnknownRecord as error:
        raise InputError(f"{path} cannot be opened: {error}") from None
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(f"{path} is damaged: {repr(error)[:200]}") from error
    raise InputError(f"{path} is damaged or has been edited: its checksum does not match")


def _parse_int(text: str) -> float:
    return -0.0 if text == "-0" else int(text)


def _readings(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the document, and then each way it may have been before floats lost their points."""
    yield document
    for count in range(len(_EITHER) + 1):
        for keys in combinations(_EITHER, count):
            yield _with_floats(document, {*_FLOATS, *keys}, False)


def _with_floats(value: Any, keys: set[str], is_float: bool) -> Any:
    if isinstance(value, list):
        return [_with_floats(each, keys, is_float) for each in value]
    if isinstance(value, dict):
        own = {*keys, "values"} if str(value.get("dtype")).startswith("<f") else keys
        return {key: _with_floats(each, keys, key in own) for key, each in value.items()}
    return float(value) if is_float and type(value) is int else value


def _checksum(document: dict[str, Any]) -> str:
    """Hash the content alone, so that spacing, line ends and the order of keys may change."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
