"""Arrays and files in; checked blocks of rows out."""
