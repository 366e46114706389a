"""The files of the repository that an installed trainshed needs too."""

from pathlib import Path

PACKAGE = Path(__file__).parents[2]
BUNDLED = PACKAGE / "bundled"
"""In a checkout it holds links to the top folder. A wheel has the files themselves."""
