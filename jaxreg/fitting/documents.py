"""Versioned JSON files of plain data, with a checksum."""

import hashlib
import json
from collections.abc import Callable, Iterator
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import jaxreg
from jaxreg.atomic import replacing
from jaxreg.errors import InputError
from jaxreg.fitting.records import decode, encode

Result = TypeVar("Result")

VERSION = 2

# Other programs may write 1.0 as 1. These keys hold floats, and the next ones hold whichever
# of the two the user gave.
_FLOATS = {
    *("coef", "intercept", "lam", "factors", "delta", "q", "fill", "rounding", "blur", "origin"),
    *("log_weights", "total_weight", "smoothness", "stable_rate", "condition_number"),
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
    """The document as it is, and then as it may have been before its floats lost their points."""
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
    """Of the content, so that spacing, line ends and the order of keys may change."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
