"""A task and its replica as the loop sees them, with the schedule that Trainer would keep."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainshed.checkpoints.manifests import Checkpoint
from trainshed.checkpoints.recipes import VALIDATION_DATA, Recipe

from ..flops import flops_per_token_of_transformer
from ..training.checkpoints import Saves
from ..training.pacing import Due, Pace, Schedule
from ..training.position import Goal, Position
from ..training.trainable import Evaluation, Outcome, Trainable, Votes
from .optimizer import Optimizer, optimizer_class
from .order import Order, Piece
from .replica import Replica
from .state import State
from .task import Batch, Task

Batches = list[tuple[Piece, Batch]]

_JUDGES = (VALIDATION_DATA, "load-best-model-at-end", "metric-for-best-model", "greater-is-better")


@dataclass
class _Position(Position):
    loss_sum: float = 0.0


class Training(Trainable):
    position: _Position

    def __init__(self, task: Task, replica: Replica) -> None:
        self._task, self._replica = task, replica
        self._run, self._args = run, args = replica.run, replica.args
        if not args.load_best_model_at_end:  # Then evaluations only watch.
            run.inputs.pop(VALIDATION_DATA, None)
        self.saves = Saves(run, replica.ranks, self._recipe())
        self.order = Order(args, task.lengths, replica.count, self.saves.examples_per_step)
        self._optimizer = Optimizer(args, replica, self.order.last_step)
        self._state = State(replica, self._optimizer)
        self._flops_per_token = flops_per_token_of_transformer(replica.module)
        self._batches = self._load_batches()
        self.position = _Position()
        self.schedule = Schedule(
            last=self.order.last_step,
            log=self._interval(args.logging_strategy, args.logging_steps),
            evaluate=self._interval(args.eval_strategy, args.eval_steps or args.logging_steps),
            save=self._interval(args.save_strategy, args.save_steps),
            save_minutes=0 if args.save_strategy == "no" else args.checkpoint_minutes,
            evaluates_at_end=args.load_best_model_at_end,
            saves_at_end=args.save_strategy != "no",
        )
        if args.load_best_model_at_end:
            self.goal = Goal(
                greater_is_better=bool(args.greater_is_better),
                patience=args.early_stopping_patience or 0,
                threshold=args.early_stopping_threshold or 0,
                judged_by=_JUDGES,
            )

    def announce(self) -> None:
        self._run.say(
            f"Training on {len(self._task.lengths):,} examples, {self.order.examples_per_step} to "
            f"a step, up to step {self.order.last_step}."
        )

    def next_batches(self, step: int) -> Batches:
        return next(self._batches)

    def take_step(self, batches: Batches, step: int, votes: Votes) -> Outcome:
        own = self._replica.accumulate(self._task, batches, self._optimizer.loss_scale)
        norm = self._optimizer.update(step)
        names = sorted(own)
        losses = [float(own[name]) for name in names]
        with self._run.clock.spending("waiting"):
            stops, saves, *sums = self._replica.ranks.sum(*votes, *losses)
        values = dict(zip(names, sums, strict=True))
        self.position.loss_sum += values["loss"]
        examples = batches[0][0].step_examples
        tokens = int(self._task.lengths[examples].sum())
        return Outcome(
            values | {"grad_norm": norm},
            samples=len(examples),
            tokens=tokens,
            votes=Votes(stop=stops > 0, save=saves > 0),
            flops=self._flops_per_token * tokens / self._replica.count,
        )

    def due(self, step: int) -> Due:
        args, due = self._args, self.schedule.due(step)
        if step == 0:
            return due._replace(evaluate=args.eval_on_start)
        elapsed = step / self.order.steps_per_epoch if args.eval_strategy == "epoch" else step
        return due._replace(
            log=due.log or (step == 1 and args.logging_first_step),
            evaluate=due.evaluate and elapsed >= args.eval_delay,
        )

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        rate = self._optimizer.learning_rate(self.position.step)
        return means | {"learning_rate": rate, "epoch": self._epoch}

    def evaluate(self) -> Evaluation:
        scores = self._task.evaluate(self._replica)
        score = scores[self._args.metric_for_best_model] if self.goal else None
        return Evaluation({f"eval_{name}": value for name, value in scores.items()}, score)

    def keep_as_best(self) -> None:
        self._state.keep_as_best()

    def save(self, folder: Path) -> None:
        self.position.loss_scale = self._optimizer.loss_scale
        self._state.save(folder)

    def load(self, saves: Saves) -> None:
        if not self.goal:
            self.position.best_score, self.position.best_step = None, 0
        if self._optimizer.loss_scale != 1:
            self._optimizer.loss_scale = self.position.loss_scale
        self._state.load(saves, with_best=self.position.best_score is not None)

    def require_equal_weights(self) -> None:
        self._replica.require_equal_weights()

    def export(self, folder: Path) -> None:
        """The best weights stay loaded, for the final evaluation."""
        self._batches.close()
        if self.position.best_score is not None and self.position.best_step != self.position.step:
            self._run.say(f"The best model is that of step {self.position.best_step}.")
            self._state.return_to_best()
        self._task.export(self._replica, folder)

    def results(self, pace: Pace) -> dict[str, float]:
        """What Trainer's own `train` reports."""
        results = {
            "epoch": self._epoch,
            "train_loss": self.position.loss_sum / max(1, self.position.step),
            "train_runtime": round(pace.seconds, 3),
            "train_samples": len(self._task.lengths),
        }
        counts = {"samples": pace.samples, "steps": pace.steps}
        if "tokens_per_second" in self._run.model.metrics:
            counts["tokens"] = pace.tokens
        for name, count in counts.items():
            results[f"train_{name}_per_second"] = round(count / (pace.seconds or 1), 3)
        return results

    @property
    def _epoch(self) -> float:
        return self.position.step / self.order.steps_per_epoch

    def _interval(self, strategy: str, steps: float) -> int:
        if strategy == "steps":
            return int(steps) if steps >= 1 else math.ceil(steps * self.order.last_step)
        return self.order.steps_per_epoch if strategy == "epoch" else 0

    def _recipe(self) -> Recipe:
        args, replicas = self._args, self._replica.count
        names = self._run.model.result_options
        choices = {name: getattr(args, name.replace("-", "_")) for name in names}
        if not args.load_best_model_at_end:
            del choices["metric-for-best-model"], choices["greater-is-better"]

        def is_past_limit(checkpoint: Checkpoint, per_step: int) -> bool:
            return checkpoint.step > Order(args, self._task.lengths, replicas, per_step).last_step

        per_replica = args.per_device_train_batch_size * args.gradient_accumulation_steps
        identity = {**self._task.identity, "optimizer": optimizer_class(args).__name__}
        return Recipe(identity, choices, per_replica, replicas, is_past_limit)

    def _load_batches(self) -> Generator[Batches, None, None]:
        """From the step that the position has when the first is asked for."""
        loader = torch.utils.data.DataLoader(
            _Collator(self._task),
            sampler=self.order.steps(self.position.step, self._replica.index, self._task.weights),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._args.dataloader_num_workers,
        )
        if loader.num_workers and self._run.world_size > 1:
            # Python 3.11 deadlocks in a child that is forked while another thread is entering the
            # interpreter, as gloo's does just after a collective.
            time.sleep(0.1)
        yield from loader


class _Collator:
    """What a DataLoader takes for a data set: given a step's pieces, it makes their batches."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __getitem__(self, pieces: list[Piece]) -> Batches:
        return [(piece, self._task.collate(piece.examples, piece.step_seed)) for piece in pieces]


def _unchanged(batches: Any) -> Any:
    return batches
