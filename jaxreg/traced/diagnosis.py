"""What a run of gradient descent did, in plain words, and what to change."""

import math
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from jaxreg.caching import cached_property
from jaxreg.design.basis import Basis
from jaxreg.design.design import Design
from jaxreg.model.linear import Params

_SMALL = 64  # columns; up to here their cross-products cost next to nothing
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

    def __init__(
        self, design: Design, factor: ndarray, basis: Basis, curvature: float = 1.0
    ) -> None:
        """`factor` has the design's mean cross-products, and `curvature` bounds the loss's."""
        p = design.n_params
        self.curvature = curvature
        self._shift = (design.shift - basis.design.shift)[:p]
        self._scale = basis.scale[:, 0]
        self._l2 = basis.penalty.l2
        self._has_intercept = design.has_intercept
        A = factor[:, :p]
        if p <= max(_SMALL, len(A)):
            self._gram = A.T @ A
            self._rows = len(A)
        else:
            self.figures = self._measure(A / math.sqrt(len(A)))

    @cached_property
    def figures(self) -> Figures:
        lengths = np.sqrt(np.where(self._gram.diagonal() > 0, self._gram.diagonal(), 1))
        values, V = np.linalg.eigh(self._gram / lengths / lengths[:, None])
        kept = values > 1e-15 * len(values) * values[-1]
        return self._measure((V[:, kept] * np.sqrt(values[kept] / self._rows)).T * lengths)

    def _measure(self, root: ndarray) -> Figures:
        """Measure the Hessian in the basis of the steps, and again for z-scored columns."""
        if math.isnan(self.curvature) or not root.any():
            return Figures()
        own = (root + root[:, :1] * self._shift) / self._scale
        centred = own.copy()
        if self._has_intercept:
            centred[:, 1:] = ((root - root[:, :1] * (root[:, 0] @ root)) / self._scale)[:, 1:]
        spread = np.linalg.norm(centred, axis=0)
        varies = spread > 1e-12 * np.linalg.norm(root / self._scale, axis=0)
        spread = np.where(varies, np.sqrt(spread**2 + self._l2 / self.curvature), np.inf)
        singular = np.linalg.svd(centred / spread, compute_uv=False)
        rank = max(int((singular > 1e-8 * singular[0]).sum()), 1)
        top, least = self._extremes(own, self._l2, rank)
        scaled_top, scaled_least = self._extremes(centred / spread, self._l2 / spread**2, rank)
        return Figures(top, top / least, scaled_top / scaled_least)

    def _extremes(self, root: ndarray, l2: ndarray, rank: int) -> tuple[float, float]:
        root = root * math.sqrt(self.curvature)
        if l2.any() and len(l2) <= max(_SMALL, len(root)):  # small enough to take the ridge exactly
            root = np.vstack([root, np.diag(l2**0.5)])
            l2 = 0 * l2
        values = np.linalg.svd(root, compute_uv=False) ** 2
        return float(values[0] + l2.max()), float(values[rank - 1] + np.median(l2)) or 1e-300


@dataclass
class Run:
    """Where a run of gradient descent stands, which is enough to diagnose it and to resume it."""

    theta: ndarray  # in the basis of `shift` and `scale`
    shift: ndarray
    scale: ndarray
    rate: Any  # the one in use, which is None if the optimiser has its own
    learning_rate: float | None  # the user's
    optimizer: Any
    batch_size: int | None
    is_plain: bool  # whether the steps are full-batch ones at a plain rate
    is_quadratic: bool
    is_proximal: bool
    conditioning: Conditioning
    state: Any = None  # the optimiser's
    steps: int = 0  # those of the runs that it resumes included
    has_diverged: bool = False
    has_wrong_gradient: bool = False
    path: Params | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self.optimizer)
        except (pickle.PicklingError, AttributeError):  # a built optimiser is made of closures
            return self.__dict__ | {"optimizer": "lost"}
        return self.__dict__


def diagnose(history: ndarray, run: Run, has_converged: bool) -> Diagnosis:
    """Say how the run behind this history of costs has ended."""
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
        text += f", or {_SCALE}." if figures.is_unscaled else "."
        return Diagnosis.of("diverging", text, figures)
    return Diagnosis.of(*_unfinished(history, run, figures), figures)


def _unfinished(history: ndarray, run: Run, figures: Figures) -> tuple[str, str]:
    """Return the verdict on a run that has neither converged nor diverged, and the advice."""
    steps = len(history) - 1
    safe = f"{1 / figures.smoothness:.2e}"
    # The rate in units of 1/β. Plain steps are stable below 2.
    relative_rate = run.rate * figures.smoothness if run.optimizer is None else math.nan
    tail = history[[0, -1]] if run.batch_size else history[-max(steps // 5, 1) - 1 :]
    is_flat = steps > 0 and np.ptp(tail) <= 1e-7 * abs(tail[-1])

    if run.batch_size:
        had_time = steps >= 20 and not relative_rate * steps < 20 and not figures.is_unscaled
        if had_time and not _is_falling(history[steps // 2 : -1]):
            return "oscillating", (
                "The cost oscillates, and the minibatches' noise hides any further fall. Raise "
                "batch_size or, if the cost is near its minimum, lower the rate or decay it."
            )
    else:
        zigzags = relative_rate > 1.9 and run.is_quadratic and not figures.is_unscaled
        if zigzags or (steps and not is_flat and (np.diff(tail) > 0).mean() > 0.1):
            how = f"to {safe} say" if relative_rate > 1 else "or decay it"
            return "oscillating", f"The steps oscillate around the minimum. Lower the rate, {how}."
    if figures.is_unscaled:
        return "crawling", (
            "The cost is crawling, because the columns differ in scale or lie far from zero: "
            "a rate for the steepest direction hardly moves the flattest. Scaling brings the "
            f"condition number down to {figures.scaled_condition_number:.3g}, so {_SCALE}."
        )

    remedy = "Take more steps, with init=fit to resume"
    if relative_rate < 0.2:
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
