"""Results as plain data, and back. Decoding builds only the record types listed here."""

import base64
import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.core.centred import CentredPolynomial
from jaxreg.core.features import Fourier, Polynomial, RadialBasis
from jaxreg.core.likelihoods import Logistic, Poisson, Softmax
from jaxreg.core.losses import Huber, Quantile, Squared
from jaxreg.core.penalties import L1, L2, ElasticNet
from jaxreg.core.scaling import Scaling
from jaxreg.core.twofloat import TwoFloat
from jaxreg.data.encoding import ColumnEncoding, Encoding
from jaxreg.data.maps import BesideIndicators
from jaxreg.data.missing import MissingCounts
from jaxreg.data.scattered.layout import BatchSchema
from jaxreg.data.terms import Schema
from jaxreg.errors import InputError
from jaxreg.solvers.digest import Digest
from jaxreg.solvers.estimate import CovarianceFactor, Dependence, LikelihoodSums, ShiftedModel
from jaxreg.solvers.summary import Summary
from jaxreg.text import Notation


class _Record(NamedTuple):
    """How one class is written. The tag and the keys are the format, and must never change."""

    tag: str
    cls: type
    attributes: dict[str, str]  # for each key in the file, the attribute that holds its value


def _record(tag: str, cls: type, keys: str = "", **renamed: str) -> _Record:
    """Describe a record. `renamed` gives the attribute for each key that has another name."""
    return _Record(tag, cls, {key: renamed.get(key, key) for key in keys.split()})


_RECORDS = [
    _record("Squared", Squared),
    _record("Huber", Huber, "delta"),
    _record("Quantile", Quantile, "q"),
    _record("Logistic", Logistic),
    _record("Softmax", Softmax, "classes"),
    _record("Poisson", Poisson),
    _record("L1", L1, "lam factors positive"),
    _record("L2", L2, "lam factors positive"),
    _record("ElasticNet", ElasticNet, "lam factors positive l1_ratio"),
    _record("Terms", Schema, "inputs columns rounding blur features encoding"),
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
    ),
    _record("Dependence", Dependence, "basis dependent mix doubt involves_intercept"),
    _record("Likelihood", LikelihoodSums, "log deviance"),
    _record("Shifted", ShiftedModel, "x_shift w level"),
    _record("TwoFloat", TwoFloat, "hi lo"),
    _record("Digest", Digest, "layout R shift n_obs total_weight log_weights extremes"),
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
    # Only the hosts of one run exchange this, so it is in no file.
    _record("Summary", Summary, "gram cross squares"),
]
_BY_CLASS = {record.cls: record for record in _RECORDS}
_BY_TAG = {record.tag: record for record in _RECORDS}
_READABLE = 10_000  # numbers; a larger array is written as bytes, which is ten times as fast


def encode(value: Any) -> Any:
    """The value as what JSON holds. Every kind of sequence comes back as a tuple."""
    if record := _BY_CLASS.get(type(value)):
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
            _, cls, attributes = _BY_TAG[tag]
            return cls(**{attributes[key]: each for key, each in record.items()})
