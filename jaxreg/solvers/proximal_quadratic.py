"""The minimum of a convex quadratic plus a penalty that is known by its value and its prox.

Two methods take turns. Accelerated proximal gradient steps (FISTA) always make progress, and find
the entries that belong at zero or at a bound. Newton's method then solves for the other entries,
however their columns are scaled. Its steps are kept only if they lower the cost, so a penalty with
kinks that it cannot see is left to the first method.
"""

import math
from contextlib import suppress
from functools import partial

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.errors import InputError
from jaxreg.model.proximal import GroupHessian, ProximalPenalty
from jaxreg.solvers.conjugate_gradients import conjugate_gradients

_MAX_ROUNDS = 100
_MOST_STEPS = 20_000  # of FISTA in one round, when Newton's method has been of no help
_MOST_WORK = 1e11  # multiplications, in all the steps of FISTA
_MAX_NEWTON_STEPS = 100
_MOST_HALVINGS = 6  # of a Newton step, once no entry crosses zero
_MOST_RATE_CUTS = 8
_FEW_ENTRIES = 200  # up to here, a factorisation is quicker than conjugate gradients
_REDUCTION = 1e-3  # of the residual, that is asked of those in one step of Newton's method
_JITTER = 1e-13  # of the Hessian's diagonal, so that dependent columns give a finite step


class ProximalQuadratic:
    """Minimises gradient·(V − start) + ½(V − start)ᵀH(V − start) + penalty(V).

    The arrays are (terms, targets), and H is for them flattened by rows. `tolerance` is the error
    in each entry of the gradient that counts as rounding.
    """

    def __init__(self, H: ndarray, penalty: ProximalPenalty) -> None:
        self._H = H
        self._penalty = penalty
        k = len(H) // len(penalty.units)
        self._blocks = penalty.blocks(k)
        self._has_kink = (penalty.marks > 0).repeat(k)
        # Gershgorin's bound on the scaled Hessian makes these rates safe.
        sizes = penalty.shared(H.diagonal().reshape(-1, k).max(axis=1).clip(0))
        sizes[sizes == 0] = sizes.max() or 1.0
        self._sizes = sizes.repeat(k)
        inverse_roots = self._sizes**-0.5
        self._rates = 1 / (sizes * ((inverse_roots * (abs(H) @ inverse_roots)).max() or 1.0))
        self._rate_cuts = 0
        self._tries_products = True

    def minimise(
        self, start: ndarray, gradient: ndarray, tolerance: ndarray, reduction: float = 0.0
    ) -> tuple[ndarray, bool]:
        """Return the minimiser, or `start` itself if that is one, and whether it was reached.

        With a `reduction`, it is enough to leave that share of the optimality error at the start.
        """
        self._start, self._start_gradient, self._tolerance = start, gradient, tolerance
        if reduction:
            self._tolerance = tolerance * max(
                reduction * self._optimality_error(start, gradient), 1
            )
        V = start
        steps, work = 1, 0.0
        least_error = math.inf
        for _ in range(_MAX_ROUNDS):
            gradient = self._gradient(V)
            error = self._optimality_error(V, gradient)
            if error > 1:
                V = self._accelerate(V, gradient, steps)
            improved = self._newton(V)
            if error <= 1 and improved is V:
                return V, True
            V = improved
            work += steps * (self._H.size + 1e5)
            if work > _MOST_WORK:
                break
            if error > least_error / 2:
                steps = min(4 * steps, _MOST_STEPS)
            least_error = min(error, least_error)
        return V, False

    def _gradient(self, V: ndarray) -> ndarray:
        if V is self._start:
            return self._start_gradient
        return self._start_gradient + (self._H @ (V - self._start).ravel()).reshape(V.shape)

    def _proximal_step(self, V: ndarray, gradient: ndarray) -> ndarray:
        return self._penalty.prox(V - self._rates[:, None] * gradient, self._rates)

    def _optimality_error(self, V: ndarray, gradient: ndarray) -> float:
        """Return how far a proximal step moves V, in units of rounding. A minimum stays put."""
        rates = self._rates[:, None]
        rounding = rates * self._rounding(V, gradient) + 8 * EPS * abs(V) + 1e-300
        return float((abs(self._proximal_step(V, gradient) - V) / rounding).max())

    def _rounding(self, V: ndarray, gradient: ndarray) -> ndarray:
        """Return what the gradient may be off by, which grows with the distance from the start."""
        roots = np.sqrt(abs(self._H.diagonal())).reshape(V.shape)
        distance = np.linalg.norm(roots * (V - self._start))
        return self._tolerance + 16 * EPS * (roots * distance + abs(gradient))

    def _rise(self, V: ndarray, gradient: ndarray, end: ndarray, value: float) -> float:
        """Return how much the cost rises from V, whose penalty is `value`, beyond its rounding."""
        move = end - V
        terms = move * (gradient + (self._H @ move.ravel()).reshape(V.shape) / 2)
        rounding = 16 * EPS * (abs(value) + abs(terms).sum() + abs(gradient * V).sum())
        return terms.sum() + self._penalty.value(end) - value - rounding

    def _accelerate(self, V: ndarray, gradient: ndarray, steps: int) -> ndarray:
        """Take steps of FISTA, whose momentum starts afresh whenever it points uphill."""
        value = self._penalty.value(V)
        while self._rise(V, gradient, last := self._proximal_step(V, gradient), value) > 0:
            self._cut_rates()
        ahead, age = last, 0
        for count in range(1, steps):
            V = self._proximal_step(ahead, self._gradient(ahead))
            is_uphill = ((ahead - V) * (V - last) / self._rates[:, None]).sum() > 0
            age = 0 if is_uphill else age + 1
            ahead, last = V + age / (age + 3) * (V - last), V
            if count % 32 == 0 and self._optimality_error(V, self._gradient(V)) <= 1:
                break
        return last

    def _cut_rates(self) -> None:
        """A prox of a penalty that is not convex may hold only for small rates."""
        self._rate_cuts += 1
        if self._rate_cuts > _MOST_RATE_CUTS:
            raise InputError(
                f"{type(self._penalty.penalty).__name__}'s prox does not agree with its value: "
                "prox(w, rate) must be the v that minimises rate·value(v) + ½‖v − w‖²"
            )
        self._rates = self._rates / 3

    def _newton(self, V: ndarray) -> ndarray:
        """Solve for the entries that are at no kink or bound. Return V itself if it is as good."""
        penalty = self._penalty
        last_size = math.inf
        for _ in range(_MAX_NEWTON_STEPS):
            gradient = self._gradient(V)
            is_stuck = penalty.is_stuck(V, V - self._rates[:, None] * gradient, self._rates)
            entries = np.flatnonzero(~is_stuck)
            residual = (gradient + penalty.gradient(V)).ravel()[entries]
            size = (abs(residual) / (self._rounding(V, gradient).ravel()[entries] + 1e-300)).max(
                initial=0
            )
            if size <= 1:
                break
            step = np.zeros(V.size)
            step[entries] = self._solve(V, entries, -residual, max(0.1 / size, _REDUCTION))
            found = self._search(V, gradient, step)
            if found is None:
                break
            end, is_plain = found
            if is_plain and size >= last_size:  # only rounding is left, or a hidden kink
                break
            V = end
            last_size = size if is_plain else math.inf
        return V

    def _solve(self, V: ndarray, entries: ndarray, right: ndarray, reduction: float) -> ndarray:
        """Solve Newton's equations in these entries, or reduce their residual by `reduction`."""
        hessian = self._penalty.hessian_operator(V)
        if hessian is not None and self._tries_products and len(entries) > _FEW_ENTRIES:
            if (step := self._solve_by_products(hessian, entries, right, reduction)) is not None:
                return step
            self._tries_products = False
        matrix = self._H[np.ix_(entries, entries)]
        diagonal = matrix.diagonal()
        matrix.flat[:: len(matrix) + 1] += _JITTER * diagonal + (diagonal <= 0) * 1e-150
        self._penalty.add_hessian(V, entries, matrix)
        scale = (abs(matrix.diagonal()) + 1e-300) ** -0.5
        matrix *= scale
        matrix *= scale[:, None]
        with suppress(np.linalg.LinAlgError):
            return scale * np.linalg.solve(matrix, scale * right)
        return 0 * right

    def _solve_by_products(
        self, hessian: GroupHessian, entries: ndarray, right: ndarray, reduction: float
    ) -> ndarray | None:
        """Use conjugate gradients, unless they take longer than a factorisation would."""
        is_used, whole = np.zeros((2, len(self._H)))
        is_used[entries], whole[entries] = 1, right
        precondition = partial(hessian.solve, self._sizes)
        goal = reduction**2 * (whole @ precondition(whole))
        step, is_solved = conjugate_gradients(
            lambda v: (self._H @ v + hessian.times(v)) * is_used,
            precondition,
            whole,
            lambda _, size: size <= goal,
            budget=len(entries) // 8,
        )
        return step[entries] if is_solved else None

    def _search(self, V: ndarray, gradient: ndarray, step: ndarray) -> tuple[ndarray, bool] | None:
        """Return a lower point along the step, and whether no block has reached zero on the way.

        A block of entries that would cross zero stops there.
        """
        flat, blocks = V.ravel(), self._blocks
        inward = -np.bincount(blocks, flat * step * self._has_kink)
        crossings = np.full(len(inward), np.inf)
        np.divide(np.bincount(blocks, flat**2), inward, out=crossings, where=inward > 0)
        ordered = np.sort(crossings[crossings < 1])
        # After the whole step, try ever fewer of the crossings, and then ever shorter steps.
        lengths = [1.0, *ordered[len(ordered) >> np.arange(1, len(ordered).bit_length() + 1)]]
        lengths += [lengths[-1] / 2**count for count in range(1, _MOST_HALVINGS + 1)]
        value = self._penalty.value(V)
        for length in lengths if step.any() else ():
            has_crossed = crossings[blocks] <= length
            end = self._penalty.project(
                np.where(has_crossed, 0, flat + length * step).reshape(V.shape)
            )
            if self._rise(V, gradient, end, value) <= 0:
                return end, not has_crossed.any()
        return None
