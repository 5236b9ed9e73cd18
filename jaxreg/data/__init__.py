"""From the user's arrays, tables and streams to a checked dataset."""
