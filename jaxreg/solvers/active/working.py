"""The active-set method on the host, over a working set of the columns that may matter."""

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.solvers.active import signs
from jaxreg.solvers.active.inverse import ActiveInverse, arithmetic_noise
from jaxreg.solvers.price import PenaltyWeights

_WELL_CONDITIONED = 100  # up to here, one solve needs no refinement
_SPARE = 32  # candidates in a working set, besides half as many as are in use
_DAMPING = 1e-10  # of a singular Gram matrix, relative to its diagonal


def working_set(
    penalty: PenaltyWeights, theta: ndarray, gradient: ndarray, norms: ndarray
) -> ndarray:
    """The entries in use, and those that are nearest to leaving zero."""
    held = (theta != 0) | penalty.free
    size = int(held.sum()) * 3 // 2 + _SPARE
    if 3 * size >= 2 * len(theta):
        return np.arange(len(theta))
    with np.errstate(over="ignore"):
        pull = np.where(held, np.inf, penalty.excess(gradient) / np.where(norms > 0, norms, 1e-300))
    return np.sort(np.argpartition(pull, -size)[-size:])


def outsiders(
    penalty: PenaltyWeights, gradient: ndarray, tolerance: ndarray, columns: ndarray
) -> ndarray:
    """Which entries outside the working set should leave zero."""
    pulls = penalty.excess(gradient) > tolerance
    pulls[columns] = False
    return pulls


def gram_root(gram: ndarray) -> tuple[ndarray, ndarray]:
    """A with AAᵀ = gram + damping, and that diagonal damping: zero unless the gram needs it."""
    squares = np.where(gram.diagonal() > 0, gram.diagonal(), 1)
    damping = squares - gram.diagonal()
    for extra in (0, _DAMPING, 1e4 * _DAMPING):
        try:
            A = np.linalg.cholesky(gram + np.diag(damping + extra * squares))
        except np.linalg.LinAlgError:
            continue
        if extra or (A.diagonal() ** 2 > _DAMPING * squares).all():
            return A, damping + extra * squares
    raise FloatingPointError("the Hessian holds NaN or infinity")


class ActiveSet:
    """Minimises ½‖θ·A − target‖² + linear·θ − ½Σ damping·θ² + a penalty. Row j of A is column j.

    It keeps its factor from one problem to the next. `noise` is that of the rank rule, for the
    columns that no penalty holds back.
    """

    def __init__(self, A: ndarray, damping: ndarray | None, noise: ndarray) -> None:
        self.A, self.norms = A, np.sqrt(np.vecdot(A, A))
        self._damping, self._noise = damping, noise
        self.inverse: ActiveInverse | None = None

    def step(
        self, penalty: PenaltyWeights, theta: ndarray, gradient: ndarray, pull: float
    ) -> tuple[ndarray, bool]:
        """From θ towards the minimum, where A gives the Hessian; and whether it gets there."""
        if penalty.is_smooth:
            everything = np.arange(len(theta))
            return -self._inverse_for(penalty).solve(
                everything, gradient + penalty.l2 * theta
            ), True
        if (step := self._keeping_signs(penalty, theta, gradient)) is not None:
            return step, True
        found, _, is_solved = self.minimise(
            penalty, theta, gradient, theta @ self.A, gradient, pull
        )
        return found - theta, is_solved

    def _keeping_signs(
        self, penalty: PenaltyWeights, theta: ndarray, gradient: ndarray
    ) -> ndarray | None:
        """The step, if it changes no sign: as most do, once Newton's method is under way."""
        sign, inverse, step = np.sign(theta), self._inverse_for(penalty), np.zeros(len(theta))
        is_active = (sign != 0) | penalty.free
        (active,) = np.nonzero(is_active)
        if len(active) > self.A.shape[1] or self._damping is not None:
            return None
        step[active] = -inverse.solve(
            active, (gradient + penalty.l2 * theta + penalty.l1 * sign)[active]
        )
        stays = np.where(
            is_active,
            penalty.free | (sign * (theta + step) > 0),
            penalty.excess(gradient + self.A @ (step @ self.A)) < 0,
        )
        return step if stays.all() and inverse.condition() < _WELL_CONDITIONED else None

    def minimise(
        self,
        penalty: PenaltyWeights,
        theta: ndarray,
        gradient: ndarray,
        target: ndarray,
        linear: ndarray,
        pull: float,
        is_solved: bool = False,
    ) -> tuple[ndarray, ndarray, bool]:
        """θ, its gradient and whether it is optimal, from a start. `pull` is residuals' norm."""
        tolerance = 8 * EPS * (self.norms * np.linalg.norm(target) + abs(linear))
        tolerance += ~penalty.penalised * self._noise * pull
        self._inverse_for(penalty)

        for _ in range(100):
            columns = working_set(penalty, theta, gradient, self.norms)
            is_all = len(columns) == len(theta)
            index = slice(None) if is_all else columns
            rows = self.A[index]
            quadratic = self._quadratic(rows, columns, target, linear[index], tolerance[index])
            found, is_done = signs.minimise_by_signs(
                quadratic, penalty.take(index), theta[index], is_solved
            )
            is_solved = True
            theta = np.zeros(len(theta))
            theta[index] = found
            gradient = self.A @ (found @ rows - target) + linear
            gradient -= 0 if self._damping is None else self._damping * theta
            rounding = 8 * EPS * (self.norms * np.linalg.norm(self.norms * theta) + abs(gradient))
            if (
                not is_done
                or is_all
                or not outsiders(penalty, gradient, tolerance + rounding, columns).any()
            ):
                return theta, gradient, bool(is_done)
        return theta, gradient, False

    def extrapolate(
        self,
        penalty: PenaltyWeights,
        lam: float,
        lambdas: ndarray,
        theta: ndarray,
        gradient: ndarray,
    ) -> tuple[ndarray, ndarray, int]:
        """From optimum for lam·penalty, θ and its gradient along `lambdas` while no sign changes.

        The last result counts those that are optimal. One more may follow that lacks a column.
        """
        (active,), turn = np.nonzero((theta != 0) | penalty.free), np.zeros(len(theta))
        inverse, pull, drift = self._inverse_for(penalty), penalty.l1 * np.sign(theta), 0 * turn
        damping = 0 * turn if self._damping is None else self._damping
        for _ in range(2 if damping.any() else 1):  # the second round takes the damping out
            turn[active] += inverse.solve(active, (pull - drift)[active])
            drift = self.A @ (turn @ self.A) - damping * turn
        gaps = (lam - lambdas)[:, None]
        thetas, gradients = theta + gaps * turn, gradient + gaps * drift
        size = np.sqrt(np.square(self.norms * thetas).sum(axis=1, keepdims=True))
        errors = penalty._replace(l1=lambdas[:, None] * penalty.l1).violation(thetas, gradients)
        keeps_signs = (penalty.free | (thetas * theta >= 0)).all(axis=1)
        is_right = (errors <= 32 * EPS * (self.norms * size + abs(gradient))).all(axis=1)
        count = int(np.cumprod(is_right & keeps_signs).sum())
        end = count + int(keeps_signs[count : count + 1].sum())
        return thetas[:end], gradients[:end], count

    def _inverse_for(self, penalty: PenaltyWeights) -> ActiveInverse:
        if self.inverse is None or not np.array_equal(self.inverse.ridge, penalty.l2):
            noise = arithmetic_noise(self.norms)
            noise = np.where(penalty.penalised, noise, np.maximum(noise, self._noise))
            noise *= self.norms > 0
            self.inverse = ActiveInverse(self.A, self.norms, penalty.l2, noise)
        return self.inverse

    def _quadratic(
        self, rows: ndarray, columns: ndarray, target: ndarray, linear: ndarray, noise: ndarray
    ) -> signs.Quadratic:
        inverse, damping = self.inverse, 0 if self._damping is None else self._damping[columns]
        assert inverse is not None

        def gradient(theta: ndarray) -> ndarray:
            return rows @ (theta @ rows - target) + (linear - damping * theta)

        def solve(active: ndarray, v: ndarray, is_slow: ndarray) -> ndarray:
            if is_slow:  # rounding has built up in the factor, or a ridge is no longer needed
                inverse.clear()
            result = np.zeros(len(v))
            result[active] = inverse.solve(columns[active], v[active])
            return result

        return signs.Quadratic(gradient, solve, self.norms[columns], noise, rows.shape[1])
