"""The options of `GradientDescent`. Every fit imports this module, so it must not import JAX."""

from dataclasses import dataclass
from typing import Any

from jaxreg.errors import InputError, require_count, require_positive
from jaxreg.model.linear import Params


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


@dataclass(frozen=True)
class GradientDescent:
    """Fit by gradient steps, in place of the exact solver.

    learning_rate: α in the textbook step θ ← θ − α∇J. With neither this nor `optimizer`, the
        columns are centred and scaled inside the solver, and α is 1/β, where β is the cost's
        largest curvature.
    steps: take exactly this many. By default, run until converged or raise `ConvergenceError`.
    optimizer: an optax optimiser such as `optax.adam(0.1)`, or `optax.adam` itself together with
        `learning_rate`, which spares a compilation for each new rate.
    batch_size: rows in each minibatch, shuffled with seed 0. By default every step uses all rows.
    init: the `Params` to start from, zero by default. A `Fit` resumes its run, with its optimiser's
        state and, unless others are given, its rate, optimiser and batch size.
    keep_path: record the parameters at every step, as `fit.path`.
    """

    learning_rate: float | None = None
    steps: int | None = None
    optimizer: Any = None
    batch_size: int | None = None
    init: Any = None
    keep_path: bool = False

    def __post_init__(self) -> None:
        if self.init is not None and not isinstance(self.start, Params):
            raise InputError(f"init must be a Fit or Params(w, b), not {type(self.init).__name__}")
        if (earlier := self.resumes) is not None:
            self._inherit(earlier)
        rate, optimizer = self.learning_rate, self.optimizer
        if callable(rate):
            raise InputError(
                "for a schedule, give optimizer=optax.sgd(schedule) and no learning_rate"
            )
        if rate is not None:
            require_positive("learning_rate", rate)
        if self.steps is not None:
            require_count("steps", self.steps, least=0)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, least=1)
            if self.steps is None or self.is_automatic:
                raise InputError("batch_size needs steps, and a learning_rate or an optimizer")
        built = optimizer(rate) if rate and callable(optimizer) else optimizer
        needs_rate = callable(optimizer)
        if optimizer is not None and (not is_optimizer(built) or needs_rate != (rate is not None)):
            raise InputError(
                "give either optimizer=optax.adam(0.1), "
                "or optimizer=optax.adam with learning_rate=0.1"
            )
        if not isinstance(self.keep_path, bool):
            raise InputError(f"keep_path must be True or False, not {self.keep_path!r}")

    def _inherit(self, earlier: Any) -> None:
        """Take the settings that were not given from the run that is being resumed."""
        inherited = {"batch_size": self.batch_size or earlier.batch_size}
        if self.optimizer is None and (self.learning_rate is None or callable(earlier.optimizer)):
            if isinstance(earlier.optimizer, str):
                raise InputError("a fit's optimizer does not survive pickling, so give it again")
            rate = self.learning_rate or earlier.learning_rate
            inherited |= {"learning_rate": rate, "optimizer": earlier.optimizer}
        for name, value in inherited.items():
            object.__setattr__(self, name, value)

    @property
    def start(self) -> Params:
        return getattr(self.init, "params", self.init)

    @property
    def resumes(self) -> Any:
        """The run that produced `init`, if that is a `Fit` by gradient descent, or else None."""
        return getattr(self.init, "_run", None)

    @property
    def is_automatic(self) -> bool:
        """Whether the solver chooses the rate and scales the columns itself."""
        return self.learning_rate is None and self.optimizer is None
