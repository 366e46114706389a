"""The checkpoint store, opened for a built-in model's run."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from trainshed.checkpoints.recipes import Recipe
from trainshed.checkpoints.store import Checkpoints

from ..agreement import Agreement
from ..run import Run


class Saves:
    def __init__(self, run: Run, ranks: Agreement, recipe: Recipe) -> None:
        """Chooses the checkpoint to resume. The recipe gains the model's name and its inputs."""
        whole = dataclasses.replace(
            recipe,
            identity={"model": run.model.name, **recipe.identity},
            choices={**run.inputs, **recipe.choices},
        )
        self.store = Checkpoints(run.checkpoint_folder, whole, run.on_mismatch, run.warn, ranks)
        self.copies = run.scratch / "fetched"
        resumed = self.store.resume()
        self.checkpoint = resumed.checkpoint if resumed else None
        self.resumed_from = resumed.folder if resumed else None
        self.files = list(resumed.checkpoint.files) if resumed else []
        self.changed = resumed.changed if resumed else frozenset()
        self.examples_per_step = resumed.examples_per_step if resumed else recipe.examples_per_step
        if self.examples_per_step != recipe.examples_per_step:
            run.say(
                f"The batch size stays the checkpoint's {self.examples_per_step} in all, though "
                f"this job's processes would make it {recipe.examples_per_step}."
            )

    def fetch(self, names: Iterable[str]) -> Path:
        """A folder with those files of the checkpoint, which lasts until the next call.

        All ranks call this together, each with the names that it will read.
        """
        assert self.checkpoint
        return self.checkpoint.fetch(names, self.copies)
