"""The processes that `train` starts, all that they start in turn, and their output."""
