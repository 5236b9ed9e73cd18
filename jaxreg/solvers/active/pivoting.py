"""Many small, well-conditioned problems side by side, where each NumPy call is what costs."""

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.solvers.price import PenaltyWeights

_ROUNDS = 12  # most problems take three to six, but a few would cycle for ever


@np.errstate(over="ignore", invalid="ignore")  # a prohibitive penalty may overflow
def minimise_each(
    gram: ndarray, cross: ndarray, penalties: PenaltyWeights, start: ndarray
) -> tuple[ndarray, ndarray]:
    """The minimisers of ½θ·gram·θ − cross·θ plus each row of the penalties, and which were found.

    Each round solves for a guess of the signs, and corrects every wrong one at once. A guess that
    needs no correction meets the optimality conditions.
    """
    norms, count = np.sqrt(gram.diagonal()), len(penalties.l1)
    gram, cross = gram / norms / norms[:, None], cross / norms
    l1 = np.minimum(
        penalties.l1 / norms, 1e6 * abs(cross).sum()
    )  # which holds an entry at zero too
    l2, free = penalties.l2 / norms**2, penalties.free
    thetas, is_found = np.zeros(l1.shape), np.zeros(count, bool)

    def corrected(sign: ndarray, theta: ndarray, l1: ndarray) -> ndarray:
        """Entries that have crossed zero leave, and those at zero that pull enough enter."""
        gradient = theta @ gram - cross
        rounding = 8 * EPS * (np.sqrt(np.vecdot(theta, theta))[..., None] + abs(cross))
        pulls = (PenaltyWeights(l1, l2, penalties.positive).excess(gradient) > rounding) * -np.sign(
            gradient
        )
        return np.where(sign == 0, pulls, sign * (sign * theta > 0)) * ~free

    pending, sign = np.arange(count), corrected(np.sign(start), start * norms, l1)
    for _ in range(_ROUNDS):
        active = free | (sign != 0)
        (used,) = np.nonzero(active.any(axis=0))
        own, diagonal = active[:, used], np.arange(len(used))
        blocks = gram[used[:, None], used] * (own[:, :, None] & own[:, None])
        blocks[:, diagonal, diagonal] = 1 + l2[:, used]
        theta, right = np.zeros(l1.shape), (cross - l1 * sign)[:, used] * own
        theta[:, used] = np.linalg.solve(blocks, right[..., None])[..., 0]

        guess = corrected(sign, theta, l1)
        is_wrong = ((guess != sign) | ~np.isfinite(theta)).any(axis=1)
        thetas[pending], is_found[pending] = theta, ~is_wrong
        if not is_wrong.any():
            break
        pending, sign, l1, l2, free = (each[is_wrong] for each in (pending, guess, l1, l2, free))
    return thetas / norms + 0.0, is_found  # with no −0
