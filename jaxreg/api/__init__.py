"""The everyday functions. They check their input, compute in float64 and return NumPy."""
