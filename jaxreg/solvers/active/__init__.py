"""The active-set method: exact minima of a quadratic with an L1 term or w ≥ 0."""
