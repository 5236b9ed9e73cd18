"""JAX programs: `train`, `solve`, their derivatives, and gradient descent for `fit`."""
