"""`GradientDescent`: what the user may choose about the steps."""

from dataclasses import dataclass
from typing import Any

from jaxreg.core.model import Params
from jaxreg.errors import InputError, require_count, require_positive
from jaxreg.solvers.training import is_optimizer


@dataclass(frozen=True)
class GradientDescent:
    """Fit by gradient steps, in place of the exact solver.

    learning_rate: α in the textbook step θ ← θ − α∇J. With neither this nor `optimizer`, the
        columns are centred and scaled inside the solver, and α is 1/β.
    steps: take exactly this many. By default, run until converged or raise `ConvergenceError`.
    optimizer: an optax optimiser such as `optax.adam(0.1)`, or `optax.adam` itself together with
        `learning_rate`, which spares a compilation for each new rate.
    batch_size: rows in each minibatch, shuffled with seed 0. By default every step uses all rows.
    init: the `Params` to start from, zero by default.
    """

    learning_rate: float | None = None
    steps: int | None = None
    optimizer: Any = None
    batch_size: int | None = None
    init: Params | None = None

    def __post_init__(self) -> None:
        rate, optimizer = self.learning_rate, self.optimizer
        if rate is not None:
            require_positive("learning_rate", rate)
        if self.steps is not None:
            require_count("steps", self.steps, least=0)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, least=1)
            if self.steps is None or self.is_automatic:
                raise InputError("batch_size needs steps, and a learning_rate or an optimizer")
        suits = callable(optimizer) if rate is not None else is_optimizer(optimizer)
        if optimizer is not None and not suits:
            raise InputError(
                "give either optimizer=optax.adam(0.1), "
                "or optimizer=optax.adam with learning_rate=0.1"
            )
        if self.init is not None and not isinstance(self.init, Params):
            raise InputError(f"init must be jaxreg.Params(w, b), not {type(self.init).__name__}")

    @property
    def is_automatic(self) -> bool:
        return self.learning_rate is None and self.optimizer is None
