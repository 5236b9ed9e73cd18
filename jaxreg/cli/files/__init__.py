"""Reading CSV and Parquet files as Polars frames. Nothing here imports JAX.

`table` finds the files and yields their rows in chunks; `delimited` and `header` parse the text
files among them. `columns` converts a chunk's columns to numbers, dates or labels, using the
parsers in `cells`. `training_table` chooses the columns and the rows that a fit uses.
"""
