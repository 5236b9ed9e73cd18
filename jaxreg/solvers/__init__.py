"""The exact solvers, which run on the host and see only a design."""
