"""Losses: the price of one prediction, and its derivative."""

from dataclasses import dataclass
from typing import Protocol

import jax
from jax import Array


class Loss(Protocol):
    """An elementwise loss. It is a pytree, so its numbers are traced."""

    def value(self, prediction: Array, y: Array) -> Array:
        """The loss of each prediction."""

    def derivative(self, prediction: Array, y: Array) -> Array:
        """∂value/∂prediction, written out."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Squared:
    """½(y − ŷ)²."""

    def value(self, prediction: Array, y: Array) -> Array:
        return 0.5 * (prediction - y) ** 2

    def derivative(self, prediction: Array, y: Array) -> Array:
        return prediction - y


SQUARED = Squared()
