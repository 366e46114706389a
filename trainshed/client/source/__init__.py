"""The files that a job takes from this machine: its code and its data."""
