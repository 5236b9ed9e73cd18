"""`solve`: minimisers as pure, differentiable JAX functions."""
