"""Versioned JSON files of plain data. Reading one builds only the record types listed here."""

import base64
import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

import jaxreg
from jaxreg.atomic import replacing
from jaxreg.core.features import Fourier, Polynomial, RadialBasis
from jaxreg.core.likelihoods import Logistic, Poisson, Softmax
from jaxreg.core.losses import Huber, Quantile, Squared
from jaxreg.core.penalties import L1, L2, ElasticNet
from jaxreg.core.scaling import Scaling
from jaxreg.core.twofloat import TwoFloat
from jaxreg.data.encoding import Encoding, Input
from jaxreg.data.maps import BesideIndicators
from jaxreg.data.scattered.layout import Layout
from jaxreg.data.terms import Terms
from jaxreg.errors import InputError
from jaxreg.solvers.digest import Digest
from jaxreg.solvers.estimate import Dependence, Geometry, Likelihood, Shifted

Result = TypeVar("Result")

VERSION = 1

# These names and their fields are part of the format: a change needs a new version.
_RECORDS: dict[str, Any] = {
    each.__name__: each
    for group in (
        (Squared, Huber, Quantile, Logistic, Softmax, Poisson, L1, L2, ElasticNet),
        (Terms, Encoding, Input, Polynomial, Fourier, RadialBasis, BesideIndicators, Scaling),
        (Geometry, Dependence, Likelihood, Shifted, TwoFloat),
        (Digest, Layout),
    )
    for each in group
}
_READABLE = 10_000  # numbers; a larger array is written as bytes, which is ten times as fast


def write_document(path: str | PathLike[str], kind: str, content: dict[str, Any]) -> None:
    document = {
        "format": f"jaxreg {kind}",
        "version": VERSION,
        "written_by": f"jaxreg {jaxreg.__version__}",
        **{key: _encode(value) for key, value in content.items()},
    }
    document["checksum"] = _checksum(document)
    lines = [f' "{key}": {json.dumps(value, allow_nan=False)}' for key, value in document.items()]
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_document(
    path: str | PathLike[str], kind: str, build: Callable[[dict[str, Any]], Result]
) -> Result:
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or no jaxreg {kind}: it is not valid JSON") from error
    if not isinstance(document, dict) or document.get("format") != f"jaxreg {kind}":
        raise InputError(f"{path} is not a saved jaxreg {kind}")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, from a newer jaxreg; this one reads up to "
            f"version {VERSION}, so upgrade it"
        )
    if document.pop("checksum", None) != _checksum(document):
        raise InputError(f"{path} is damaged or has been edited: its checksum does not match")
    try:
        return build({key: _decode(value) for key, value in document.items()})
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error


def _checksum(document: dict[str, Any]) -> str:
    """Of the content, so that spacing, line ends and the order of keys may change."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _encode(value: Any) -> Any:
    if _RECORDS.get(name := type(value).__name__) is type(value):
        keys = getattr(value, "_fields", None) or [each.name for each in fields(value)]
        return {"type": name} | {key: _encode(getattr(value, key)) for key in keys}
    if hasattr(value, "shape"):
        array = np.asarray(value)
        return _encode_array(array) if array.ndim else _encode(array.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if type(value) in (list, tuple, set):
        return list(map(_encode, value))
    if type(value) is dict:
        return {key: _encode(each) for key, each in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    raise InputError(
        f"this model holds your own function or class ({repr(value)[:80]}), and a saved model "
        "holds no code; use a built-in one, or save coef and intercept yourself"
    )


def _encode_array(array: ndarray) -> dict[str, Any]:
    # BLAS rounds by the memory order, so that is kept too.
    order: Any = "F" if array.ndim > 1 and array.strides[0] < array.strides[1] else "C"
    flat = array.ravel(order).astype(array.dtype.newbyteorder("<"), copy=False)
    record = {"type": "array", "dtype": flat.dtype.str, "shape": array.shape, "order": order}
    if flat.dtype.kind in "mMS" or (flat.dtype.kind != "O" and flat.size > _READABLE):
        return record | {"base64": base64.b64encode(flat.tobytes()).decode()}
    if flat.dtype.kind == "O" and not all(isinstance(each, str | int | float) for each in flat):
        raise InputError(f"only text and numbers can be saved as class labels, not {flat[0]!r}")
    return record | {"values": _encode(flat.tolist())}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    record = {key: _decode(each) for key, each in value.items()}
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
