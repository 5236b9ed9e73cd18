"""Gradient descent for `fit`: the scan of `train`, in chunks, until it has converged."""
