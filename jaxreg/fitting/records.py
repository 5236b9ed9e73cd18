"""Results as plain data, and back. Decoding builds only the record types listed here."""

import base64
import math
from dataclasses import fields
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.centred import CentredPolynomial
from jaxreg.core.features import Fourier, Polynomial, RadialBasis
from jaxreg.core.likelihoods import Logistic, Poisson, Softmax
from jaxreg.core.losses import Huber, Quantile, Squared
from jaxreg.core.penalties import L1, L2, ElasticNet
from jaxreg.core.scaling import Scaling
from jaxreg.core.twofloat import TwoFloat
from jaxreg.data.encoding import Encoding, Input
from jaxreg.data.maps import BesideIndicators
from jaxreg.data.missing import Gaps
from jaxreg.data.scattered.layout import Layout
from jaxreg.data.terms import Terms
from jaxreg.errors import InputError
from jaxreg.solvers.digest import Digest
from jaxreg.solvers.estimate import Dependence, Geometry, Likelihood, Shifted
from jaxreg.solvers.summary import Summary
from jaxreg.text import Notation

# These names and their fields are part of the format: a change needs a new version.
_RECORDS: dict[str, Any] = {
    each.__name__: each
    for group in (
        (Squared, Huber, Quantile, Logistic, Softmax, Poisson, L1, L2, ElasticNet),
        (Terms, Encoding, Input, Polynomial, Fourier, RadialBasis, BesideIndicators, Scaling),
        (Geometry, Dependence, Likelihood, Shifted, TwoFloat),
        (Digest, Layout),
        (CentredPolynomial, Gaps, Notation),  # since version 2
        (Summary,),  # which only hosts exchange
    )
    for each in group
}
_READABLE = 10_000  # numbers; a larger array is written as bytes, which is ten times as fast


def encode(value: Any) -> Any:
    """The value as what JSON holds. Every kind of sequence comes back as a tuple."""
    if _RECORDS.get(name := type(value).__name__) is type(value):
        keys = getattr(value, "_fields", None) or [each.name for each in fields(value)]
        return {"type": name} | {key: encode(getattr(value, key)) for key in keys}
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
        case name:
            return _RECORDS[name](**record)
