"""The result files that transformers' example scripts write, and a model card."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import transformers

from ..metrics import HISTORY
from ..run import Run
from ..training.position import Position
from .options import Arguments


class Reports:
    """Only rank 0 writes: to the output folder, and to output_dir if the job has one."""

    def __init__(self, run: Run, args: Arguments) -> None:
        self._run, self._args = run, args
        self._all: dict[str, float] = {}
        if args.logging_dir:
            run.tensorboard_folder = run.output_folder / args.logging_dir

    def write(self, name: str, text: str) -> None:
        if not self._run.is_main:
            return
        (self._run.output_folder / name).write_text(text, "utf-8")
        folder = self._args.output_dir and self._run.output_folder / self._args.output_dir
        if folder and folder.resolve() != self._run.output_folder.resolve():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._run.output_folder / name, folder / name)

    def add_results(self, phase: str, values: Mapping[str, float]) -> None:
        self._all |= values
        for name, content in ((phase, values), ("all", self._all)):
            self.write(f"{name}_results.json", json.dumps(content, indent=4, sort_keys=True) + "\n")

    def write_state(self, position: Position, last_step: int) -> None:
        if not self._run.is_main:
            return
        lines = (self._run.output_folder / HISTORY).read_text().splitlines()
        state = transformers.TrainerState(
            epoch=self._all["epoch"],
            global_step=position.step,
            max_steps=last_step,
            best_metric=position.best_score,
            best_global_step=position.best_step or None,
            log_history=list(map(json.loads, lines)),
        )
        state.save_to_json(self._run.scratch / "trainer_state.json")
        self.write("trainer_state.json", (self._run.scratch / "trainer_state.json").read_text())

    def write_model_card(self, pipeline: str, subject: str, scores: Mapping[str, float]) -> None:
        if self._run.is_main and any(self._run.model_folder.iterdir()):
            rows = "".join(f"| {name} | {value:.4g} |\n" for name, value in scores.items())
            table = f"\n| Metric | Value |\n|---|---|\n{rows}" if rows else ""
            heading = f"---\nlibrary_name: transformers\npipeline_tag: {pipeline}\n---\n"
            card = f"{heading}\n{subject}\n{table}"
            Path(self._run.model_folder, "README.md").write_text(card, "utf-8")
