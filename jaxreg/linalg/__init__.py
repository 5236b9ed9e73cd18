"""Linear algebra that knows nothing of models: blocks, factors and extended precision."""
