"""The model and its arithmetic, as pure functions of arrays."""
