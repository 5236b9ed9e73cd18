"""X on an accelerator. Only its products are made there; a value for each row lives on the host."""

from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg import backend
from jaxreg.backend import is_jax, jax, jnp
from jaxreg.data.matrices import Index, LazyMatrix, Matrix

LEAST_CELLS = 2**21  # the host finishes a smaller X before a device's programs are compiled
_MOST_CELLS = 2**25  # in a block: 256 MB
_LEAST_ROWS = 256


class DeviceMatrix(LazyMatrix):
    """A device's array. Indexing copies a block to the host."""

    is_compact = True

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, array.shape
        (self.device,) = array.devices()

    def __getitem__(self, rows: Index) -> ndarray:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        padded = np.resize(numbers, _size_class(len(numbers))) if len(numbers) else numbers
        with jax.enable_x64(True):
            return np.array(self.array[padded], np.float64)[: len(numbers)]


def is_on_accelerator(X: Any) -> bool:
    if not is_jax(X) or X.ndim != 2 or X.size < LEAST_CELLS or len(X.devices()) > 1:
        return False
    return X.dtype.kind != "c" and backend.is_accelerator(*X.devices())


class DeviceWindows:
    """X in blocks that are sized for a device. Those sent from the host stay there if all fit."""

    def __init__(self, X: Matrix, device: Any) -> None:
        self._X, self._device, (n, d) = X, device, X.shape
        memory = device.memory_stats() or {}
        free = (memory.get("bytes_limit", 2**32) - memory.get("bytes_in_use", 0)) // 8
        most = _size_class(max(min(_MOST_CELLS, free // 32) // d, _LEAST_ROWS) + 1) // 2
        self._is_there = isinstance(X, DeviceMatrix) and X.device == device
        self._size = min(most, n if self._is_there else _size_class(n))
        self._sent: dict[int, Any] | None = {} if n * d < free // 3 else None
        self.ranges = [range(at, min(at + self._size, n)) for at in range(0, n, self._size)]

    def block(self, window: range, numbers: range | ndarray) -> "DeviceBlock":
        """Some rows of one of the `ranges`."""
        start = min(window.start, len(self._X) - self._size) if self._is_there else window.start
        places: Any = (
            slice(numbers.start - start, numbers.stop - start)
            if isinstance(numbers, range)
            else numbers - start
        )
        array, first = (self._X.array, start) if self._is_there else (self._send(window), 0)  # type: ignore[union-attr]
        return DeviceBlock(array, first, self._size, places, len(numbers))

    def _send(self, window: range) -> Any:
        if self._sent and window.start in self._sent:
            return self._sent[window.start]
        rows = self._X[window.start : window.stop]
        rows = (
            np.pad(rows, ((0, self._size - len(rows)), (0, 0))) if len(rows) < self._size else rows
        )
        with jax.enable_x64(True):
            array = jax.device_put(rows, self._device)
        if self._sent is not None:
            self._sent[window.start] = array
        return array


class DeviceBlock:
    """Some rows of a window on a device's array, less a shift. Arithmetic is all in float64."""

    def __init__(self, array: Any, start: int, size: int, places: Index, count: int) -> None:
        self._array, self._start, self._size, self._places = array, start, size, places
        self.shape, self.shift = (count, array.shape[1]), np.zeros(array.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> ndarray:
        return self._run(_window)[self._places]

    def times(self, theta: ndarray) -> ndarray:
        return self._run(_times, theta)[self._places]

    def transposed_times(self, values: ndarray) -> ndarray:
        return self._run(_transposed_times, self._in_window(values))

    def gram(self, weights: ndarray) -> ndarray:
        """XᵀWX, for a column of weights."""
        return self._run(_gram, self._in_window(weights))

    def _in_window(self, values: ndarray) -> ndarray:
        if len(values) == self._size:
            return values
        padded = np.zeros((self._size, values.shape[1]))
        padded[self._places] = values
        return padded

    def _run(self, function: Any, *values: ndarray) -> ndarray:
        with jax.enable_x64(True):
            arguments = self._size, self._array, self._start, self.shift, *values
            return np.array(_compiled(function)(*arguments))


@cache
def _compiled(function: Any) -> Any:
    return jax.jit(function, static_argnums=0)


def _window(size: int, X: Any, start: Any, shift: Any) -> Any:
    return jax.lax.dynamic_slice_in_dim(X, start, size).astype(jnp.float64) - shift[None]


def _times(size: int, X: Any, start: Any, shift: Any, theta: Any) -> Any:
    return _window(size, X, start, shift) @ theta


def _transposed_times(size: int, X: Any, start: Any, shift: Any, values: Any) -> Any:
    # A row that is left out may hold NaN.
    rows = jnp.where(values.any(axis=1, keepdims=True), _window(size, X, start, shift), 0)
    return rows.T @ values


def _gram(size: int, X: Any, start: Any, shift: Any, weights: Any) -> Any:
    rows = jnp.where(weights != 0, jnp.sqrt(weights) * _window(size, X, start, shift), 0)
    return rows.T @ rows


def _size_class(count: int) -> int:
    """A few sizes, so that a new count of rows compiles nothing."""
    return 1 << max(count - 1, 0).bit_length()
