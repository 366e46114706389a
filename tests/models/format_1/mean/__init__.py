"""The mean of some numbers."""
