"""A job file: its schema, how it is read and changed, and what it tells each host."""
