"""An experiment's TOML file, checked against the records that it fills."""

import tomllib
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from jaxreg.cli.files.roles import Reading
from jaxreg.cli.recipe import Model, Solver
from jaxreg.errors import InputError, require_count, suggestion

_MOST_CELLS = 2 * 10**9
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Simulation:
    rows: int
    columns: int
    nonzero: int | None = None
    correlation: float = 0.5
    noise: float = 1.0

    def __post_init__(self) -> None:
        require_count("rows", self.rows, least=1)
        require_count("columns", self.columns, least=1)
        if self.rows * self.columns > _MOST_CELLS:
            raise InputError(f"rows times columns may be {_MOST_CELLS:,} at most")
        if not 0 <= (self.nonzero or 0) <= self.columns:
            raise InputError(f"nonzero must be from 0 to {self.columns}, the number of columns")
        if not (0 <= self.correlation < 1 and self.noise >= 0):
            raise InputError("correlation must be from 0 to below 1, and noise not negative")


@dataclass(frozen=True)
class Data(Reading):
    target: str = ""
    path: str | list[str] | None = None
    simulate: Simulation | None = None
    test: float = 0.0

    def __post_init__(self) -> None:
        if (self.simulate is None) != bool(self.path) or (self.path and not self.target):
            raise InputError("give either path and target, or simulate")
        for key, default in vars(Reading("")).items():
            if self.simulate and getattr(self, key) != default:
                raise InputError(f"{key} goes with path, and not with simulate")
        if not 0 <= self.test < 1:
            raise InputError(f"test must be a share from 0 to below 1, not {self.test}")


@dataclass(frozen=True)
class Config:
    data: Data
    model: Model = field(default_factory=Model)
    solver: Solver = field(default_factory=Solver)
    seed: int = 0
    device: str = "cpu"
    out: str | None = None

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)


def load_config(path: Path) -> Config:
    try:
        return _build(Config, tomllib.loads(path.read_text(encoding="utf-8-sig")), "")
    except (tomllib.TOMLDecodeError, UnicodeError, InputError) as error:
        raise InputError(f"in {path}, {error}") from error
    except RecursionError:
        raise InputError(f"in {path}, the values are nested too deeply") from None
    except (ValueError, OverflowError):
        raise InputError(f"in {path}, a number has too many digits") from None


def _build(record: Any, table: dict[str, Any], prefix: str) -> Any:
    types = get_type_hints(record)
    known = {"lambda" if each.name == "lam" else each.name: each for each in fields(record)}
    for key in table:
        if key not in known:
            raise InputError(
                f"there is no key {prefix + key!r}; {suggestion(key, [*known], 'keys')}"
            )
    values = {}
    for key, each in known.items():
        if key in table:
            values[each.name] = _value(types[each.name], table[key], prefix + key)
        elif each.default is each.default_factory is MISSING:
            raise InputError(f"the key {prefix + key!r} is missing")
    try:
        return record(**values)
    except InputError as error:
        raise InputError(f"[{prefix[:-1]}]: " * bool(prefix) + str(error)) from error


def _value(hint: Any, value: Any, key: str) -> Any:
    wanted = []
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{key} holds a null character")
    for choice in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
        if is_dataclass(choice):
            if isinstance(value, dict):
                return _build(choice, value, f"{key}.")
            wanted.append("a table")
        elif get_origin(choice) is Literal:
            if value in get_args(choice):
                return value
            wanted += map(repr, get_args(choice))
        elif get_origin(choice) is list:
            if isinstance(value, list) and all(isinstance(each, str) for each in value):
                return value
            wanted.append("a list of texts")
        elif type(value) is int and abs(value) >= 2**63:  # beyond what TOML allows
            raise OverflowError
        elif type(value) is choice or (choice, type(value)) == (float, int):
            return choice(value)
        elif choice in _WORDS:
            wanted.append(_WORDS[choice])
    raise InputError(f"{key} must be {' or '.join(wanted)}, not {repr(value)[:80]}")
