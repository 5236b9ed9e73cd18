"""Tables from files, as Polars frames. Nothing here imports JAX."""
