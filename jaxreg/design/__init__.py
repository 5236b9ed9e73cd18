"""The design matrix as one linear operator, and the passes over it."""
