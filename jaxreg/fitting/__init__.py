"""The everyday functions: they check their input, compute in float64 and return NumPy."""
