"""The `trainshed` command line: a file for each group of commands."""

from .commands import main as main
