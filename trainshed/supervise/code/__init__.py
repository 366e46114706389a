"""A script's code and files. Slow work runs in child processes, so that it can be stopped."""
