"""The training loop of every built-in model. It imports no framework."""
