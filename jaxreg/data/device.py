"""X on an accelerator. Only its products are made there; a value for each row lives on the host."""

from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg import backend
from jaxreg.backend import Array, is_jax, jax, jnp
from jaxreg.data.matrices import Index, LazyMatrix, Matrix
from jaxreg.linalg.blocks import Block

LEAST_CELLS = 2**21  # the host finishes a smaller X before a device's programs are compiled
_MOST_CELLS = 2**25  # in a block: 256 MB
_LEAST_ROWS = 256


class DeviceMatrix(LazyMatrix):
    """An array on an accelerator. Indexing it copies those rows to the host."""

    is_compact = True

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape = array.shape[0], array.shape[1]
        (self.device,) = array.devices()

    def __getitem__(self, rows: Index) -> ndarray:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        padded = np.resize(numbers, _size_class(len(numbers))) if len(numbers) else numbers
        with jax.enable_x64(True):
            return np.array(self.array[padded], np.float64)[: len(numbers)]


def is_on_accelerator(X: Any) -> bool:
    """Whether X is a real matrix on one accelerator, and large enough to leave there."""
    if not is_jax(X) or X.ndim != 2 or X.size < LEAST_CELLS or len(X.devices()) > 1:
        return False
    return X.dtype.kind != "c" and backend.is_accelerator(*X.devices())


def is_worth_a_device(X: Matrix, device: Any) -> bool:
    return len(X) * X.shape[1] >= LEAST_CELLS and backend.is_accelerator(device)


class DeviceWindows:
    """X divided into windows: ranges of rows of one size, which suits the device's memory.

    Windows that are sent from the host stay on the device, if all of them fit.
    """

    def __init__(self, X: Matrix, device: Any) -> None:
        self._X = X
        self._device = device
        n, d = X.shape
        memory = device.memory_stats() or {}
        free_cells = (memory.get("bytes_limit", 2**32) - memory.get("bytes_in_use", 0)) // 8
        most_rows = max(min(_MOST_CELLS, free_cells // 32) // d, _LEAST_ROWS)
        self._resident = X.array if isinstance(X, DeviceMatrix) and X.device == device else None
        all_rows = _size_class(n) if self._resident is None else n
        self._size = min(_size_class(most_rows + 1) // 2, all_rows)
        self._sent: dict[int, Array] = {}
        self._keeps_sent = n * d < free_cells // 3
        self.ranges = [range(at, min(at + self._size, n)) for at in range(0, n, self._size)]

    def block(self, window: range, numbers: range | ndarray) -> "DeviceBlock":
        """Return the block of these rows, which lie in one of the `ranges`."""
        if self._resident is None:
            array, start, first_row = self._send(window), 0, window.start
        else:  # the last window overlaps the one before, so that it has the same size
            array = self._resident
            start = first_row = min(window.start, len(self._X) - self._size)
        places: Index
        if isinstance(numbers, range):
            places = slice(numbers.start - first_row, numbers.stop - first_row)
        else:
            places = numbers - first_row
        return DeviceBlock(array, start, self._size, places, len(numbers))

    def _send(self, window: range) -> Array:
        if window.start in self._sent:
            return self._sent[window.start]
        rows = self._X[window.start : window.stop]
        if len(rows) < self._size:
            rows = np.pad(rows, ((0, self._size - len(rows)), (0, 0)))
        with jax.enable_x64(True):
            array = jax.device_put(rows, self._device)
        if self._keeps_sent:
            self._sent[window.start] = array
        return array


class DeviceBlock(Block):
    """The rows at `places` in a window of a device's array. Its arithmetic is all in float64."""

    def __init__(self, array: Array, start: int, size: int, places: Index, count: int) -> None:
        self._array = array
        self._start = start
        self._size = size
        self._places = places
        self._shift = np.zeros(array.shape[1])
        self.shape = count, array.shape[1]

    def matvec(self, w: ndarray) -> ndarray:
        return self._run(_matvec, w)[self._places]

    def rmatvec(self, v: ndarray) -> ndarray:
        return self._run(_rmatvec, self._in_window(v))

    def gram(self, weights: ndarray | None = None, columns: ndarray | None = None) -> ndarray:
        weights = np.ones((self.shape[0], 1)) if weights is None else weights
        gram = self._run(_gram, self._in_window(weights))
        return gram if columns is None else gram[np.ix_(columns, columns)]

    def dense(self, columns: ndarray | None = None) -> ndarray:
        rows = self._run(_window)[self._places]
        return rows if columns is None else rows[:, columns]

    def shifted(self, shift: ndarray) -> "DeviceBlock":
        other = copy(self)
        other._shift = self._shift + shift
        return other

    def _in_window(self, values: ndarray) -> ndarray:
        """Spread a value for each row over the window, with zeros for the rows left out."""
        if len(values) == self._size:
            return values
        padded = np.zeros((self._size, values.shape[1]))
        padded[self._places] = values
        return padded

    def _run(self, function: Callable[..., Array], *values: ndarray) -> ndarray:
        with jax.enable_x64(True):
            arguments = self._size, self._array, self._start, self._shift, *values
            return np.array(_compiled(function)(*arguments))


@cache
def _compiled(function: Callable[..., Array]) -> Callable[..., Array]:
    return jax.jit(function, static_argnums=0)


def _window(size: int, X: Array, start: Array, shift: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(X, start, size).astype(jnp.float64) - shift[None]


def _matvec(size: int, X: Array, start: Array, shift: Array, w: Array) -> Array:
    return _window(size, X, start, shift) @ w


def _rmatvec(size: int, X: Array, start: Array, shift: Array, v: Array) -> Array:
    # A row that is left out may hold NaN.
    rows = jnp.where(v.any(axis=1, keepdims=True), _window(size, X, start, shift), 0)
    return rows.T @ v


def _gram(size: int, X: Array, start: Array, shift: Array, weights: Array) -> Array:
    rows = jnp.where(weights != 0, jnp.sqrt(weights) * _window(size, X, start, shift), 0)
    return rows.T @ rows


def _size_class(count: int) -> int:
    """Round up to a power of two, so that a new count of rows seldom compiles anything."""
    return 1 << max(count - 1, 0).bit_length()
