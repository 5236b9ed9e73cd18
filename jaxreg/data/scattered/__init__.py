"""Rows that no one array holds: a stream, the shards of a JAX array, or Dask's partitions."""
