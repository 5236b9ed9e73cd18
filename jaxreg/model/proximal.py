"""A penalty as the proximal solver takes it: on NumPy arrays, in float64, for one design.

Its argument V is (terms, targets): the coefficients times `units`, which is what `scale=` sets.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import ndarray

from jaxreg.backend import Array, jax, jnp, on_cpu
from jaxreg.errors import InputError
from jaxreg.model.group_lasso import GroupLasso, group_norms, shrink_groups
from jaxreg.model.penalties import Penalty

_BATCH = 32  # columns of a user's penalty's Hessian that one compiled call makes
_FEW_ENTRIES = 1000  # up to here a user's penalty, which may couple them, is solved for all at once
_VANISHING_RATE = 1e-100


class GroupHessian(NamedTuple):
    """The Hessian of λ‖v‖ in each group: λ/‖v‖ times I − uuᵀ, for the unit vector u along v.

    Each field has an entry for each of the flattened coefficients.
    """

    groups: ndarray
    curvatures: ndarray
    along: ndarray

    def times(self, v: ndarray) -> ndarray:
        return self.curvatures * (v - self._radial_part(v))

    def solve(self, shifts: ndarray, v: ndarray) -> ndarray:
        """Invert the Hessian plus a diagonal of `shifts`, which are equal within a group."""
        radial = self._radial_part(v)
        return radial / shifts + (v - radial) / (shifts + self.curvatures)

    def _radial_part(self, v: ndarray) -> ndarray:
        return self.along * np.bincount(self.groups, self.along * v)[self.groups]


class ProximalPenalty(ABC):
    penalty: Penalty  # as the user gave it, before `times`
    units: ndarray  # (terms,)
    marks: ndarray  # (terms,), the rough strength on each row of V; zero where there is none

    @abstractmethod
    def value(self, V: ndarray) -> float: ...

    @abstractmethod
    def prox(self, V: ndarray, rates: ndarray) -> ndarray:
        """Return the proximal map, with a rate for each term that `shared` has made."""

    @abstractmethod
    def gradient(self, V: ndarray) -> ndarray:
        """Return the gradient. It need be right only where the penalty is smooth."""

    @abstractmethod
    def add_hessian(self, V: ndarray, entries: ndarray, matrix: ndarray) -> None:
        """Add to the matrix the Hessian in these entries of the flattened V."""

    def hessian_operator(self, V: ndarray) -> "GroupHessian | None":
        """Return the Hessian in a form for products, if it has one."""
        return None

    @abstractmethod
    def blocks(self, n_targets: int) -> ndarray:
        """Number the flattened entries, so that those which reach zero together are alike."""

    @abstractmethod
    def shared(self, sizes: ndarray) -> ndarray:
        """Give each term the largest size among the terms that must share a rate with it."""

    @abstractmethod
    def on_terms(self, terms: ndarray) -> Self:
        """Return the penalty on these terms, with all the others at zero."""

    @abstractmethod
    def times(self, lam: float) -> Self | None:
        """Return the penalty with its λ multiplied, or None if nothing is left of it."""

    @abstractmethod
    def largest_useful_lambda(self, gradient: ndarray) -> float:
        """Return the least multiple of λ that holds V at zero against the loss's gradient there."""

    def suits_working_sets(self, n_targets: int) -> bool:
        return True

    def project(self, V: ndarray) -> ndarray:
        """Return the nearest point that meets any constraint of the penalty."""
        return V

    def is_stuck(self, V: ndarray, moved: ndarray, rates: ndarray) -> ndarray:
        """Mask the entries of V at a kink or a bound. `moved` is V after a gradient step."""
        return (V == 0) & (self.marks > 0)[:, None]


class ProximalGroups(ProximalPenalty):
    """The group lasso, by its formulas."""

    def __init__(self, penalty: GroupLasso, units: ndarray) -> None:
        self.penalty = penalty
        self.units = units
        self._codes, self._strengths = penalty.strengths(units)
        self.marks = (self._strengths / np.sqrt(np.bincount(self._codes)))[self._codes]

    def value(self, V: ndarray) -> float:
        return float(self._strengths @ self._norms(V))

    def prox(self, V: ndarray, rates: ndarray) -> ndarray:
        amounts = np.zeros(len(self._strengths))
        amounts[self._codes] = rates
        return shrink_groups(V, self._codes, amounts * self._strengths)

    def gradient(self, V: ndarray) -> ndarray:
        norms = self._norms(V)
        return V * (self._strengths / np.where(norms > 0, norms, 1))[self._codes, None]

    def add_hessian(self, V: ndarray, entries: ndarray, matrix: ndarray) -> None:
        groups, curvatures, along = (each[entries] for each in self.hessian_operator(V))
        across = np.outer(curvatures * along, along)
        across *= groups[:, None] == groups
        matrix -= across
        matrix.flat[:: len(matrix) + 1] += curvatures

    def hessian_operator(self, V: ndarray) -> GroupHessian:
        groups = self.blocks(V.shape[1])
        norms = self._norms(V)[groups]
        norms[norms == 0] = 1  # in a group that has no penalty, or is not solved for
        return GroupHessian(groups, self._strengths[groups] / norms, V.ravel() / norms)

    def blocks(self, n_targets: int) -> ndarray:
        return self._codes.repeat(n_targets)

    def shared(self, sizes: ndarray) -> ndarray:
        largest = np.zeros(len(self._strengths), sizes.dtype)
        np.maximum.at(largest, self._codes, sizes)
        return largest[self._codes]

    def on_terms(self, terms: ndarray) -> Self:
        other = copy.copy(self)
        other.units, other.marks = self.units[terms], self.marks[terms]
        other._codes = self._codes[terms]
        return other

    def times(self, lam: float) -> Self | None:
        other = copy.copy(self)
        other._strengths = lam * self._strengths
        return other if lam else None

    def largest_useful_lambda(self, gradient: ndarray) -> float:
        is_penalised = self._strengths > 0
        return float((self._norms(gradient)[is_penalised] / self._strengths[is_penalised]).max())

    def is_stuck(self, V: ndarray, moved: ndarray, rates: ndarray) -> ndarray:
        is_zero = (self._norms(V) == 0) & (self._strengths > 0)
        return np.broadcast_to(is_zero[self._codes, None], V.shape)

    def _norms(self, V: ndarray) -> ndarray:
        return group_norms(V, self._codes, len(self._strengths))


class ProximalCustom(ProximalPenalty):
    """A user's penalty. It is compiled anew for each design, as its globals may have changed."""

    def __init__(self, penalty: Penalty, units: ndarray) -> None:
        self.penalty = penalty
        self.units = units
        self.marks = np.ones(len(units))
        self._lam = np.asarray(penalty.lam, np.float64)
        self._n_terms = len(units)
        self._terms: ndarray | slice = slice(None)

        def value(lam: Array, V: Array) -> Array:
            return _checked(penalty.with_lam(lam).value, (), _as_given(V)).astype(V.dtype)

        def prox(lam: Array, V: Array, rate: Array) -> Array:
            w = _as_given(V)
            return _checked(penalty.with_lam(lam).prox, w.shape, w, rate).reshape(V.shape)

        def hessian_times(lam: Array, V: Array, directions: Array) -> Array:
            return jax.vmap(jax.linearize(lambda at: jax.grad(value, 1)(lam, at), V)[1])(directions)

        self._value = jax.jit(value)
        self._prox = jax.jit(prox)
        self._hessian_times = jax.jit(hessian_times)
        self._gradient = jax.jit(jax.grad(value, 1))

    def value(self, V: ndarray) -> float:
        return float(self._call(self._value, V))

    def prox(self, V: ndarray, rates: ndarray) -> ndarray:
        result = self._call(self._prox, V, np.float64(rates[0]))[self._terms]
        if not np.isfinite(result).all() and np.isfinite(V).all():
            raise InputError(
                f"{type(self.penalty).__name__}.prox gives NaN or infinity for a finite w; "
                "see that it never divides by a norm of zero"
            )
        return result

    def gradient(self, V: ndarray) -> ndarray:
        return np.nan_to_num(self._call(self._gradient, V)[self._terms], posinf=0, neginf=0)

    def add_hessian(self, V: ndarray, entries: ndarray, matrix: ndarray) -> None:
        k = V.shape[1]
        places = np.arange(self._n_terms * k).reshape(-1, k)[self._terms].ravel()[entries]
        for at in range(0, len(places), _BATCH):
            part = places[at : at + _BATCH]
            directions = np.zeros((_BATCH, self._n_terms * k))
            directions[np.arange(len(part)), part] = 1
            rows = self._call(self._hessian_times, V, directions.reshape(_BATCH, -1, k))
            rows = rows.reshape(_BATCH, -1)[: len(part), places]
            matrix[at : at + _BATCH] += np.nan_to_num(rows, posinf=0, neginf=0)

    def blocks(self, n_targets: int) -> ndarray:
        return np.arange(len(self.units) * n_targets)

    def shared(self, sizes: ndarray) -> ndarray:
        return np.full(len(sizes), sizes.max(initial=0))

    def on_terms(self, terms: ndarray) -> Self:
        other = copy.copy(self)
        other.units, other.marks, other._terms = self.units[terms], self.marks[terms], terms
        return other

    def times(self, lam: float) -> Self:
        other = copy.copy(self)  # even with λ = 0, it may hold a constraint
        other._lam = np.asarray(lam * self._lam)
        return other

    def largest_useful_lambda(self, gradient: ndarray) -> float:
        """Bisect on λ. It is infinite for a penalty, such as a ridge, that never gives zero."""
        rates = np.full(1, 1e-3)  # small enough for the prox of a penalty that is not convex
        size = abs(gradient).max(initial=0) or 1.0

        def holds(lam: float) -> bool:
            return not self.times(lam).prox(-rates * gradient, rates).any()

        low, high = 1e-12 * size, 1e12 * size
        probe = gradient + np.arange(1, 1 + len(gradient))[:, None]
        weak, strong = (self.times(lam).prox(probe, rates) for lam in (low, high))
        if np.array_equal(weak, strong):
            name = type(self.penalty).__name__
            raise InputError(
                f"a path varies the penalty's lam, but {name}.prox does not use self.lam"
            )
        if not holds(high):
            return math.inf
        for _ in range(64):
            middle = math.sqrt(low) * math.sqrt(high)
            low, high = (low, middle) if holds(middle) else (middle, high)
        return high

    def suits_working_sets(self, n_targets: int) -> bool:
        return self._n_terms * n_targets > _FEW_ENTRIES

    def project(self, V: ndarray) -> ndarray:
        return self.prox(V, np.full(1, _VANISHING_RATE))

    def is_stuck(self, V: ndarray, moved: ndarray, rates: ndarray) -> ndarray:
        ignores_nudge = self.prox(moved, rates) == self.prox(moved * (1 + 1e-12), rates)
        return ignores_nudge | super().is_stuck(V, moved, rates)

    def _call(self, function: Callable[..., Array], V: ndarray, *others: Any) -> ndarray:
        whole = np.zeros((self._n_terms, V.shape[1]))
        whole[self._terms] = V
        with jax.enable_x64(True), on_cpu():
            return np.array(function(self._lam, whole, *others))


def _as_given(V: Array) -> Array:
    """Return the coefficients in the shape that a user's penalty expects."""
    return V[:, 0] if V.shape[1] == 1 else V


def _checked(method: Callable[..., Any], shape: tuple[int, ...], *arguments: Array) -> Array:
    try:
        result = jnp.asarray(method(*arguments))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{method.__qualname__} must take a w of shape {arguments[0].shape}, and use only "
            "jax.numpy, numbers and arrays, with jnp.where in place of if. "
            f"It raised: {str(error)[:200]}"
        ) from error
    if result.shape != shape:
        wanted = f"an array in the shape of w, {shape}" if shape else "one number"
        raise InputError(f"{method.__qualname__} must give {wanted}, not the shape {result.shape}")
    return result
