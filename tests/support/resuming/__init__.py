"""Scripts that know nothing of auto_resume, and the job that tries their cases."""

import shutil
from pathlib import Path

HERE = Path(__file__).parent


def with_cases(trees, framework):
    for tree in trees:
        shutil.copytree(HERE, tree.code, dirs_exist_ok=True)
        tree.start_with(f"{framework}_cases.py", (HERE / f"{framework}_cases.py").read_text())
        tree.checkpoints.mkdir()
    return trees


def unchanged(cases):
    """What attempts.py finds if the stops made no difference."""
    names = (case.partition(":")[0] for case in cases.split())
    return {name: {"was_stopped": True, "repeated": 0, "differences": []} for name in names}
