"""What a run of gradient descent did, in plain words, and what to change."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.traced.standin import Frame, StandIn

_SMALL = 64  # inputs; up to here their cross-products cost next to nothing
_SCALE = "start again with scale='zscore', or with no learning_rate, optimizer or init"
_WRONG_GRADIENT = (
    "The gradient is wrong: a step lowered the cost by less than the descent lemma guarantees at "
    "any rate, and finite differences disagree with the loss's derivative. Mend the loss; "
    "jaxreg.check_gradient will confirm it."
)


class Figures(NamedTuple):
    smoothness: float = math.nan  # β, the Hessian's largest eigenvalue
    condition_number: float = math.nan  # β over the least eigenvalue that is not zero
    scaled_condition_number: float = math.nan  # the same, once the columns are z-scored

    @property
    def is_unscaled(self) -> bool:
        return self.condition_number > max(100, 10 * self.scaled_condition_number)


class Diagnosis(str):
    """A sentence or two on how a fit ended. It is a string, with these attributes.

    verdict: "converged", "falling", "crawling", "oscillating", "diverging" or "wrong gradient".
    smoothness: β, in the units that the steps were taken in. NaN for an exact fit or a kinked loss.
    stable_rate: 2/β. Plain full-batch steps with a lower rate never raise the cost.
    condition_number: β over the least curvature that is not zero.
    """

    verdict: str
    smoothness: float
    stable_rate: float
    condition_number: float

    @staticmethod
    def of(verdict: str, text: str, figures: Figures) -> "Diagnosis":
        beta, condition, _ = figures
        if not math.isnan(beta):
            text += (
                f" Here β = {beta:.3g}, so plain full-batch steps are stable for a learning_rate "
                f"below 2/β = {2 / beta:.2e}; the condition number is {condition:.3g}."
            )
        found = Diagnosis(text)
        found.verdict, found.smoothness = verdict, beta
        found.stable_rate, found.condition_number = 2 / beta, condition
        return found


EXACT = Diagnosis.of("converged", "Converged: solved exactly, with no gradient steps.", Figures())


class Conditioning:
    """The Hessian's extreme eigenvalues, worked out on request. It keeps none of the rows."""

    def __init__(self, rows: StandIn, frame: Frame, bend: float = 1.0) -> None:
        """`bend` bounds the loss's curvature in a prediction."""
        p = len(frame.unit)
        self._frame = rows.design.shift[:p], frame.centre[:p], frame.unit, frame.lam, frame.lead
        self.bend, A = bend, rows.Z[:, :p]
        if p <= max(_SMALL, len(A)):
            self._gram, self._rows = A.T @ A, len(A)
        else:
            self.figures = self._measure(A / math.sqrt(len(A)))

    @cached_property
    def figures(self) -> Figures:
        unit = np.sqrt(np.where(self._gram.diagonal() > 0, self._gram.diagonal(), 1))
        values, V = np.linalg.eigh(self._gram / unit / unit[:, None])
        kept = values > 1e-15 * len(values) * values[-1]
        return self._measure((V[:, kept] * np.sqrt(values[kept] / self._rows)).T * unit)

    def _measure(self, root: ndarray) -> Figures:
        shift, centre, unit, lam, lead = self._frame
        if math.isnan(self.bend) or not root.any():
            return Figures()
        own = (root + root[:, :1] * lead * (shift - centre)) / unit.T
        scaled = own.copy()
        scaled[:, lead:] = (root - root[:, :1] * lead * (root[:, 0] @ root))[:, lead:] / unit[
            lead:
        ].T
        spread = np.linalg.norm(scaled, axis=0)
        varies = spread > 1e-12 * np.linalg.norm(root / unit.T, axis=0)
        spread = np.where(varies, np.sqrt(spread**2 + lam[:, 0] / self.bend), np.inf)
        singular = np.linalg.svd(scaled / spread, compute_uv=False)
        rank = max(int((singular > 1e-8 * singular[0]).sum()), 1)
        top, least = self._extremes(own, lam[:, 0], rank)
        scaled_top, scaled_least = self._extremes(scaled / spread, lam[:, 0] / spread**2, rank)
        return Figures(top, top / least, scaled_top / scaled_least)

    def _extremes(self, root: ndarray, lam: ndarray, rank: int) -> tuple[float, float]:
        root = root * math.sqrt(self.bend)
        if lam.any() and len(lam) <= max(_SMALL, len(root)):
            root, lam = np.vstack([root, np.diag(lam**0.5)]), 0 * lam
        values = np.linalg.svd(root, compute_uv=False) ** 2
        return float(values[0] + lam.max()), float(values[rank - 1] + np.median(lam)) or 1e-300


def diagnose(history: ndarray, run: Any, has_converged: bool) -> Diagnosis:
    """`run` is the driver's record of the steps behind this history."""
    figures = run.conditioning.figures
    if has_converged:
        text = f"Converged within {len(history) - 1:,} steps, to a cost of {history[-1]:.6g}."
        return Diagnosis.of("converged", text, figures)
    if run.has_wrong_gradient:
        return Diagnosis.of("wrong gradient", _WRONG_GRADIENT, figures)
    if run.has_diverged or history[-1] > history[0] + abs(history[0]):
        text = "Gradient descent diverged, because the rate is too high. Lower the rate"
        if run.is_plain and run.rate * figures.smoothness < 2:  # so this β was only a local one
            return Diagnosis.of("diverging", f"{text}, or leave it out.", Figures())
        return Diagnosis.of(
            "diverging", text + f", or {_SCALE}" * figures.is_unscaled + ".", figures
        )
    return Diagnosis.of(*_unfinished(history, run, figures), figures)


def _unfinished(history: ndarray, run: Any, figures: Figures) -> tuple[str, str]:
    steps, safe = len(history) - 1, f"{1 / figures.smoothness:.2e}"
    reach = run.rate * figures.smoothness if run.optimizer is None else math.nan  # 2 at the edge
    tail = history[[0, -1]] if run.batch_size else history[-max(steps // 5, 1) - 1 :]
    is_flat = steps > 0 and np.ptp(tail) <= 1e-7 * abs(tail[-1])

    if run.batch_size:
        had_time = steps >= 20 and not reach * steps < 20 and not figures.is_unscaled
        if had_time and not _is_falling(history[steps // 2 : -1]):
            return "oscillating", (
                "The cost oscillates, and the minibatches' noise hides any further fall. Raise "
                "batch_size or, if the cost is near its minimum, lower the rate or decay it."
            )
    else:
        zigzags = reach > 1.9 and run.is_quadratic and not figures.is_unscaled
        if zigzags or (steps and not is_flat and (np.diff(tail) > 0).mean() > 0.1):
            remedy = (
                f"Lower the rate, to {safe} say" if reach > 1 else "Lower the rate, or decay it"
            )
            return "oscillating", f"The steps oscillate around the minimum. {remedy}."
    if figures.is_unscaled:
        return "crawling", (
            "The cost is crawling, because the columns differ in scale or lie far from zero: "
            "a rate for the steepest direction hardly moves the flattest. Scaling brings the "
            f"condition number down to {figures.scaled_condition_number:.3g}, so {_SCALE}."
        )

    remedy = "Take more steps, with init=fit to resume"
    if reach < 0.2:
        remedy = f"The rate is low: raise it towards {safe}, or take more steps"
    elif is_flat and run.optimizer is not None:
        remedy = "If a schedule has decayed the rate to nothing, lengthen it; if not, it is close"
    elif figures.condition_number > 1e3:
        other = "" if run.is_proximal else "optax.lbfgs() or "
        remedy = f"The columns are strongly correlated, so try {other}the exact solver"
    span = steps if run.batch_size else min(len(tail) - 1, steps)
    state = "has all but stopped falling" if is_flat else "is still falling"
    return "falling", f"The cost {state}, by {tail[0] - tail[-1]:.3g} in {span:,} steps. {remedy}."


def _is_falling(costs: ndarray) -> bool:
    """Whether the second half of these noisy costs is clearly below the first."""
    early, late = np.array_split(costs, 2)
    return bool(early.mean() - late.mean() > 2 * np.std(np.diff(costs)) / math.sqrt(len(late)))
