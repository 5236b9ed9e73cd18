"""`Fit`: a fitted model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from jaxreg.core.model import Params
from jaxreg.data.arrays import as_columns, column_names
from jaxreg.data.rows import Block, check_rows, per_row, refuse_bad_values, split
from jaxreg.errors import InputError


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of `fit`. It holds no training rows.

    coef: (d,), or (d, k) for k targets.
    intercept: a float, or (k,); zero for a fit without one.
    rank: the number of independent columns, the intercept not counted. None where a penalty or
        gradient descent let the solver finish without finding it.
    n_obs: the number of rows of positive weight.
    converged: False only when gradient descent was stopped by `steps`.
    history: gradient descent's cost at the start and after each step; None for an exact fit.
    """

    coef: ndarray
    intercept: Any
    rank: int | None
    n_obs: int
    converged: bool
    history: ndarray | None = field(repr=False)
    _columns: tuple[str, ...] | None = field(repr=False)
    _has_offset: bool = field(repr=False)

    @property
    def names(self) -> list[str]:
        """A name for each coefficient: a dataframe's own, or x0, x1, …"""
        return list(self._columns or (f"x{column}" for column in range(len(self.coef))))

    @property
    def params(self) -> Params:
        """The coefficients in the form that the pure functions take."""
        return Params(self.coef, self.intercept)

    def predict(self, X: Any, offset: Any = None) -> ndarray:
        """Xw + b + offset, of shape (n,), or (n, k) for k targets."""
        X = self._inputs(X, offset)
        predictions = np.empty((len(X), np.size(self.intercept)))
        if offset is not None:
            offset = per_row("offset", offset, *predictions.shape)
        for numbers in split(len(X), X.shape[1]):
            part = slice(numbers.start, numbers.stop)
            shift = None if offset is None else offset[part]
            predictions[part] = self._predict(X[part], shift, numbers)
        return predictions.reshape(len(X), *self.coef.shape[1:])

    def score(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> float:
        """R² about the mean of y, averaged over targets. NaN if y is constant."""
        rows = check_rows(self._inputs(X, offset), y, weights, offset)
        if rows.y.shape[1] != np.size(self.intercept):
            raise InputError(
                f"y has {rows.y.shape[1]} columns, but the fit has {np.size(self.intercept)}"
            )
        origin = rows.y[0 if rows.weights is None else rows.weights.argmax()].astype(np.float64)

        def total(block: Block, values: ndarray) -> ndarray:
            refuse_bad_values("y", block.y, block.numbers)
            return (
                np.ones(len(values)) @ values if block.weights is None else block.weights @ values
            )

        def squares(block: Block) -> ndarray:
            residual = block.y - self._predict(block.X, block.offset, block.numbers)
            return total(block, np.hstack([residual, block.y - origin - mean]) ** 2)

        mean = rows.reduce(lambda block: total(block, block.y - origin), np.add) / rows.total_weight
        rss, tss = rows.reduce(squares, np.add).reshape(2, -1)
        return float(np.mean(1 - rss / np.where(tss > 0, tss, np.nan)))

    def _inputs(self, X: Any, offset: Any) -> ndarray:
        """X as an array, with its columns in the order of the fit."""
        if self._has_offset and offset is None:
            raise InputError("this model was fitted with an offset, so it needs offset= here too")
        given = column_names(X)
        if self._columns and given and given != self._columns:
            if missing := [name for name in self._columns if name not in given]:
                raise InputError(f"X lacks the columns {missing}")
            labels = dict(zip(given, X.columns, strict=True))
            X = X[[labels[name] for name in self._columns]]
        X = as_columns("X", X)
        if X.shape[1] != len(self.coef):
            raise InputError(
                f"X has {X.shape[1]} column(s), but the fit has {len(self.coef)}. "
                "A 1-D X is one feature; write a single row as [[x0, x1, …]]"
            )
        return X

    def _predict(self, X: ndarray, offset: ndarray | None, numbers: Any) -> ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            product = X.astype(np.float64, copy=False) @ self.coef
        predictions = product.reshape(len(X), np.size(self.intercept)) + self.intercept
        # BLAS may skip a column whose coefficient is zero, and any NaN in it.
        if not (np.isfinite(predictions).all() and self.coef.all()):
            refuse_bad_values("X", X, numbers)
        if offset is None:
            return predictions
        refuse_bad_values("offset", offset, numbers)
        return predictions + offset
