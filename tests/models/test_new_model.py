"""The files that docs/new-model.md shows make a working model."""

import re
import shutil
from pathlib import Path

from support.trees import PROJECT


def test_the_guides_model_is_one_folder(hosts, tmp_path):
    models = tmp_path / "path" / "trainshed_models"
    shutil.copytree(PROJECT / "entrypoints", models)
    (models / "mean").mkdir()
    guide = (PROJECT / "docs" / "new-model.md").read_text()
    for name, source in re.findall(r"`entrypoints/(mean/\S+)`.*?```python\n(.*?)```", guide, re.S):
        (models / name).write_text(source)
    numbers = tmp_path / "data" / "numbers.txt"
    numbers.parent.mkdir()
    trees = hosts.trees(2, {"unit": 10}, channels={"training": numbers.parent})

    numbers.write_text("10\n20\n\n60\n")
    assert hosts.run(*trees, PYTHONPATH=str(models.parent)) == [0, 0]
    assert trees[0].results == {"mean": 3, "step": 1, "world_size": 2}
    numbers.write_text("ten\n20\n")
    assert hosts.run(*trees, PYTHONPATH=str(models.parent)) == [255, 255]
    assert "numbers.txt, line 1: expected a number" in trees[0].headline


def test_the_model_of_the_first_releases_guide_runs_unchanged(hosts, tree, tmp_path):
    models = tmp_path / "path" / "trainshed_models"
    shutil.copytree(PROJECT / "entrypoints", models)
    shutil.copytree(Path(__file__).with_name("format_1") / "mean", models / "mean")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "numbers.txt").write_text("10\n50\n")
    tree.write({"unit": 10}, channels={"training": tmp_path / "data"})
    assert hosts.run(tree, PYTHONPATH=str(models.parent)) == [0]
    assert tree.results["mean"] == 3
