"""Which checkpoint in a channel, if any, a job starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainshed.contract.errors import JobError

from ..shared.channels import list_names, visible_entries
from ..shared.run import Run
from .corpus import dictionary_name, find_file, find_named
from .data_bin import clean_dictionary

_DEFAULT_RESTORE_FILE = "checkpoint_last.pt"
_USUAL_NAMES = ("checkpoint_best.pt", "model.pt", _DEFAULT_RESTORE_FILE)


@dataclass(frozen=True)
class StartingPoint:
    path: Path
    weights_only: bool


def find_starting_point(run: Run, options: Any, folders: list[Path]) -> StartingPoint | None:
    """`folders` are the model channel's, if there is one, and the training channel's."""
    named = {
        "finetune-from-model": options.finetune_from_model,
        "continue-once": options.continue_once,
        "restore-file": run.options.passed_on.get("restore-file"),
    }
    # Under its default name, fairseq takes a missing file to mean a fresh start.
    is_default = options.restore_file == _DEFAULT_RESTORE_FILE
    if is_default and not find_file(folders, _DEFAULT_RESTORE_FILE):
        del named["restore-file"]
    given = {option: text for option, text in named.items() if text}
    if len(given) > 1:
        raise JobError(f"Hyperparameters {' and '.join(map(repr, given))} exclude each other.")
    for option, text in given.items():
        path = find_named(option, text, [*folders, *run.channels.values()])
        return StartingPoint(path, weights_only=option == "finetune-from-model")
    if "model" not in run.channels:
        return None
    found = [file for file in visible_entries(folders[0]) if file.suffix == ".pt"]
    chosen = found[0] if len(found) == 1 else find_file(folders[:1], *_USUAL_NAMES)
    if chosen is None:
        raise JobError(
            f"Channel 'model' has several checkpoints: {list_names(found, folders[0])}. "
            "Name one with finetune-from-model."
        )
    return StartingPoint(chosen, weights_only=True)


def require_same_vocabulary(start: StartingPoint, languages: tuple[str, str], data: Path) -> None:
    """With another dictionary of the same size, the weights would load and mean nothing."""

    def tokens(path: Path) -> list[str]:
        return [line.split(" ")[0] for line in clean_dictionary(path).splitlines()]

    for name in map(dictionary_name, languages):
        theirs = find_file([start.path.parent], name)
        if theirs and tokens(theirs) != tokens(data / name):
            raise JobError(f"{theirs} differs from the {name} that the training data is made with.")
