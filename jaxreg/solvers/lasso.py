"""Squared loss with an L1 penalty or w ≥ 0, from the sufficient statistics alone.

`LassoSolver.solve_path` takes the cheapest of three routes that is accurate:

1. For a few well-conditioned columns, block principal pivoting solves many λ side by side.
2. Otherwise the active-set method runs on a Cholesky factor of the Gram matrix.
3. If the columns in use prove ill-conditioned, or rows are few, it runs on the rows' own factor.
"""

import math

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.data.arrays import EPS
from jaxreg.design.basis import factor_by_cholesky
from jaxreg.errors import ConvergenceError
from jaxreg.linalg.factors import gram_root
from jaxreg.linalg.gram_schmidt import HessianRoot
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers.active_set import ActiveSet
from jaxreg.solvers.problem import Problem

_FEW = 128  # columns; with more, updating one factor is quicker than making many
_GRAM_CONDITION = 300  # of the columns in use; the Gram matrix loses its square in accuracy
_ROUNDS = 12  # of pivoting; most problems take three to six, but a few would cycle for ever
_PIVOTING_CELLS = 2**16  # in the Gram matrices that are solved side by side
_LOOK_AHEAD = 16  # values of λ that the path tries to reach with no change of signs, at least
_SMALL = 2**18  # cells; up to here, looking ahead costs little even when it gets nowhere


class LassoSolver:
    """Solves with λ times the problem's penalty, each time from the last answer."""

    def __init__(self, problem: Problem) -> None:
        self.design, self.loss, self.penalty = problem
        self.statistics = self.design.statistics()
        self._targets = [
            _LassoTarget(self.design.n_params, at) for at in range(self.design.n_targets)
        ]

    def solve_path(self, lambdas: ndarray, penalty: PenaltyWeights | None = None) -> ndarray:
        """Return θ for each λ, as (λ, parameters, targets). `lambdas` are positive and falling."""
        penalty = penalty or self.penalty
        return np.stack([each.solve_path(self, penalty, lambdas) for each in self._targets], -1)

    def solve(self, lam: float) -> ndarray:
        """Return θ for one λ, which may be infinite."""
        return self.solve_path(np.ones(1), self.penalty.times(lam))[0]

    def gradients(self) -> list[ndarray]:
        """Return the gradient of the loss at the last answer, for each target."""
        return [each.gradient for each in self._targets]

    @cached_property
    def suits_pivoting(self) -> bool:
        """Whether the columns are few, and their Gram matrix is accurate for any choice of them."""
        if self.design.is_wide or self.design.n_params > _FEW:
            return False
        factor = factor_by_cholesky(self.design, np.zeros(self.design.n_params))
        return bool(factor and not factor.dependence and factor.condition < _GRAM_CONDITION)

    @cached_property
    def mean_gram(self) -> ndarray:
        return self.statistics.gram / self.statistics.total_weight

    @cached_property
    def gram_root(self) -> tuple[ndarray, ndarray]:
        return gram_root(self.mean_gram)

    @cached_property
    def exact_root(self) -> ndarray:
        return self.design.factored_statistics().mean_columns()

    @cached_property
    def noise(self) -> ndarray:
        lengths = np.sqrt(self.statistics.squares[: self.design.n_params])
        return self.design.noise(lengths) / math.sqrt(self.statistics.total_weight)


class _LassoTarget:
    """Where the path of one target stands. The solver holds what all the targets share."""

    def __init__(self, n_params: int, target: int) -> None:
        self._target = target
        self.theta = np.zeros(n_params)
        self.gradient = np.zeros(n_params)
        self._earlier_signs = np.zeros(n_params)  # of the answer before the last
        self._suits_next = False  # whether θ is right for the next λ, but for a missing column
        self._is_exact = False  # whether the active set works on the rows' own factor
        self._active_set: ActiveSet | None = None

    def solve_path(self, shared: LassoSolver, penalty: PenaltyWeights, lambdas: ndarray) -> ndarray:
        if shared.suits_pivoting:
            thetas, is_found = self._pivot(shared, penalty, lambdas)
            for at in np.flatnonzero(~is_found).tolist():  # try again from a closer start
                self.theta = thetas[at - 1] if at else self.theta
                if not self._pivot(shared, penalty, lambdas[at : at + 1])[1][0]:
                    self.solve(shared, penalty.times(lambdas[at]))
                thetas[at] = self.theta
            return thetas

        thetas = np.empty((len(lambdas), len(self.theta)))
        reach = 0 if penalty.l2.any() else max(_LOOK_AHEAD, 2048 // len(self.theta)) - 1
        at = 0
        while at < len(lambdas):
            lam = float(lambdas[at])
            thetas[at] = self.solve(shared, penalty.times(lam))
            at += 1
            ahead = self._look_ahead(penalty, lam, lambdas[at : at + reach])
            thetas[at : at + len(ahead)] = ahead
            at += len(ahead)
        return thetas

    def solve(self, shared: LassoSolver, penalty: PenaltyWeights) -> ndarray:
        """Solve for one penalty by the active-set method."""
        self._is_exact |= shared.design.is_wide
        active_set = self._active_set or self._open(shared)
        quadratic = self._y, self._linear, self._y_size
        theta, gradient, is_solved = active_set.minimise(
            penalty, self.theta, self.gradient, *quadratic, self._suits_next
        )
        self._suits_next = False
        if self._is_exact and penalty.l2.any():  # a faint ridge magnifies the first rounding
            theta, gradient, is_solved = active_set.minimise(penalty, theta, gradient, *quadratic)

        if not (self._is_exact or (is_solved and active_set.root.condition() < _GRAM_CONDITION)):
            self._is_exact = True
            self._active_set = None
            return self.solve(shared, penalty)
        if not is_solved:
            raise ConvergenceError(
                "the columns in use are too close to dependent to solve for; "
                "raise λ, pass scale='zscore', or use ElasticNet"
            )
        self._earlier_signs = np.sign(self.theta)
        self.theta = theta
        self.gradient = gradient
        return theta

    def _open(self, shared: LassoSolver) -> ActiveSet:
        """State the loss as ½‖θ·A − y‖² + linear·θ, with A a root of the mean Gram matrix."""
        statistics, p = shared.statistics, len(self.theta)
        total = statistics.total_weight
        self._y_size = math.sqrt(statistics.squares[p + self._target]) / math.sqrt(total)
        damping = None
        if self._is_exact:
            A = shared.exact_root
            self._y = shared.design.factored_statistics().mean_targets()[:, self._target].copy()
            self._linear = np.zeros(p)
        else:
            A, damping = shared.gram_root
            self._y = np.zeros(p)
            self._linear = -statistics.cross[:, self._target] / total
        self.gradient = A @ (self.theta @ A - self._y) + self._linear
        self._active_set = ActiveSet(HessianRoot(A, shared.noise), damping)
        return self._active_set

    def _look_ahead(self, penalty: PenaltyWeights, lam: float, lambdas: ndarray) -> ndarray:
        """Return θ at as many of `lambdas` as keep its signs. Until then, θ is linear in λ."""
        active_set = self._active_set
        assert active_set is not None
        is_changing = (
            active_set.A.size > _SMALL and (self._earlier_signs != np.sign(self.theta)).any()
        )
        if is_changing or not len(lambdas):
            return np.empty((0, len(self.theta)))
        thetas, gradients, count = active_set.extrapolate(
            penalty, lam, lambdas, self.theta, self.gradient
        )
        if len(thetas):
            self.theta = thetas[-1]
            self.gradient = gradients[-1]
        self._suits_next = len(thetas) > count
        return thetas[:count]

    def _pivot(
        self, shared: LassoSolver, penalty: PenaltyWeights, lambdas: ndarray
    ) -> tuple[ndarray, ndarray]:
        """Solve for all `lambdas` by pivoting. Return θ, and a mask of the λ that converged."""
        gram = shared.mean_gram
        cross = shared.statistics.cross[:, self._target] / shared.statistics.total_weight
        thetas = np.empty((len(lambdas), len(gram)))
        is_found = np.empty(len(lambdas), bool)
        # Neighbouring λ have much the same signs, and so share their first guess.
        size = max(_PIVOTING_CELLS // gram.size, 1)
        for at in range(0, len(lambdas), size):
            part = slice(at, at + size)
            own = lambdas[part, None]
            penalties = PenaltyWeights(own * penalty.l1, own * penalty.l2, penalty.positive)
            thetas[part], is_found[part] = _pivot_side_by_side(gram, cross, penalties, self.theta)
            if is_found[part][-1]:
                self.theta = thetas[part][-1].copy()
        self.gradient = gram @ self.theta - cross
        return thetas, is_found


@np.errstate(over="ignore", invalid="ignore")  # an infinite λ has a huge stand-in
def _pivot_side_by_side(
    gram: ndarray, cross: ndarray, penalties: PenaltyWeights, start: ndarray
) -> tuple[ndarray, ndarray]:
    """Minimise ½θ·gram·θ − cross·θ plus each row of the penalties. Also return which converged.

    Each round solves for a guess of the signs, and corrects every wrong one at once. A guess that
    needs no correction meets the optimality conditions.
    """
    scale = np.sqrt(gram.diagonal())
    gram = gram / scale / scale[:, None]
    cross = cross / scale
    l1 = np.minimum(penalties.l1 / scale, 1e6 * abs(cross).sum())  # which holds θ at zero too
    l2 = penalties.l2 / scale**2
    free = penalties.free

    def corrected(signs: ndarray, theta: ndarray) -> ndarray:
        """Entries that have crossed zero leave, and those whose gradient exceeds l1 enter."""
        gradient = theta @ gram - cross
        rounding = 8 * EPS * (np.sqrt(np.vecdot(theta, theta))[..., None] + abs(cross))
        enters = PenaltyWeights(l1, l2, penalties.positive).excess(gradient) > rounding
        return (
            np.where(signs == 0, enters * -np.sign(gradient), signs * (signs * theta > 0)) * ~free
        )

    thetas = np.zeros(l1.shape)
    is_found = np.zeros(len(l1), bool)
    pending = np.arange(len(l1))
    signs = corrected(np.sign(start), start * scale)
    for _ in range(_ROUNDS):
        active = free | (signs != 0)
        (used,) = np.nonzero(active.any(axis=0))
        own = active[:, used]
        diagonal = np.arange(len(used))
        matrices = gram[used[:, None], used] * (own[:, :, None] & own[:, None])
        matrices[:, diagonal, diagonal] = 1 + l2[:, used]
        right = (cross - l1 * signs)[:, used] * own
        theta = np.zeros(l1.shape)
        theta[:, used] = np.linalg.solve(matrices, right[..., None])[..., 0]

        guess = corrected(signs, theta)
        is_wrong = ((guess != signs) | ~np.isfinite(theta)).any(axis=1)
        thetas[pending] = theta
        is_found[pending] = ~is_wrong
        if not is_wrong.any():
            break
        pending, signs, l1, l2, free = (each[is_wrong] for each in (pending, guess, l1, l2, free))
    return thetas / scale + 0.0, is_found  # with no −0
