"""Writes a model's metrics to the log, metrics.jsonl, TensorBoard and results.json."""

import json
import math
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from trainshed.contract.errors import JobError

from .imports import importing_framework
from .metric_names import format_line
from .run import Run

HISTORY = "metrics.jsonl"


class Metrics:
    """Every rank may call these. Only rank 0 writes."""

    def __init__(self, run: Run, step: int, resumed_from: Path | None) -> None:
        self._run = run
        self._history = run.output_folder / HISTORY
        self._latest: dict[str, float] = {}
        self._row: dict[str, float] = {}
        self._row_offset = 0
        self._first_step = step
        self.format: Callable[[Mapping[str, float]], str] = format_line
        """Makes the log's text of a step's values."""
        self._start = time.monotonic()
        if not run.is_main:
            return
        (run.output_folder / "results.json").unlink(missing_ok=True)
        self._history.write_text("")
        if resumed_from:
            with (resumed_from / HISTORY).open() as earlier:
                for line in earlier:
                    self._write_row(json.loads(line))
        with importing_framework():  # Only rank 0 pays for it.
            from tensorboardX import SummaryWriter
        self._events = SummaryWriter(str(run.tensorboard_folder))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if not self._run.is_main:
            return
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        print(self.format({"step": step, **finite}), flush=True)
        self._write_row({"step": step, **finite})
        for name, value in finite.items():
            self._events.add_scalar(name, value, step)

    def progress(self, step: int, last_step: float) -> dict[str, float]:
        """Nothing, if the last step is not known."""
        if math.isinf(last_step) or step <= self._first_step:
            return {}
        pace = (time.monotonic() - self._start) / (step - self._first_step)
        return {
            "percent_done": round(100 * step / max(step, last_step), 1),
            "seconds_left": round(pace * max(0, last_step - step)),
        }

    def copy_history(self, checkpoint: Path) -> None:
        shutil.copyfile(self._history, checkpoint / HISTORY)

    def write_results(self, step: int, names: tuple[str, ...], more: Mapping[str, float]) -> None:
        """results.json gets the last logged value of each name, and `more`."""
        if self._run.is_main:
            results = {name: self._latest[name] for name in names if name in self._latest}
            results |= {**more, "step": step, "world_size": self._run.world_size}
            text = json.dumps(results, indent=2, allow_nan=False)
            (self._run.output_folder / "results.json").write_text(text + "\n")

    def close(self) -> None:
        if self._run.is_main:
            self._events.close()

    def _write_row(self, values: Mapping[str, float]) -> None:
        """One line a step: a second call for the same step extends its line."""
        self._latest.update(values)
        if values["step"] != self._row.get("step"):
            self._row, self._row_offset = {}, self._history.stat().st_size
        self._row.update(values)
        with self._history.open("r+b") as file:
            file.seek(self._row_offset)
            file.write(json.dumps(self._row).encode() + b"\n")
            file.truncate()


def require_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise diverged(f"The {name} is {value}", step)


def diverged(what: str, step: int) -> JobError:
    return JobError(
        f"{what} at step {step}: the loss is not finite.\n"
        "Training has diverged. Lower the learning rate, warm up for longer or clip the gradients."
    )
