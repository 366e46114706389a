"""Decides which phases run, and checks their data. This imports no framework."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainshed.contract.errors import JobError

from ..shared.run import Run
from .examples import Columns, Example
from .files import MISMATCHED, Files, fetch_files, find_files
from .held_out import HeldOut, choose
from .labels import Labels, labels_of
from .options import GlueOptions
from .tasks import TASKS

_PHASES = {"train": "do_train", "validation": "do_eval", "test": "do_predict"}


@dataclass
class Data:
    args: GlueOptions
    """With the phases settled."""
    files: Files
    """Of the splits that are used."""
    columns: Columns
    must_evaluate: bool
    """Whether the job has asked for evaluation, which is otherwise only the default."""
    held_out: HeldOut | None = None

    @property
    def lacks_validation(self) -> bool:
        """Whether evaluation is to take some of the training rows."""
        return bool(self.args.do_eval) and "validation" not in self.files

    def examples(self, split: str) -> Iterator[Example]:
        kind = split.removesuffix(MISMATCHED)
        examples = self.columns.read(self.files[split], with_labels=kind != "test")
        if (held_out := self.held_out) and kind != "test":
            examples = (each for each in examples if (each in held_out) == (kind == "validation"))
        limits = {
            "train": self.args.max_train_samples,
            "validation": self.args.max_eval_samples,
            "test": self.args.max_predict_samples,
        }
        return itertools.islice(examples, limits[kind])

    def labels(self) -> Labels | None:
        """Nothing, if only the model can say."""
        if self.args.task_name:
            return Labels(TASKS[self.args.task_name].labels, TASKS[self.args.task_name].labels)
        if "train" not in self.files:
            return None
        return labels_of(self.columns.read(self.files["train"], True), self.args.problem_type)

    def hold_out(self, run: Run, labels: Labels, has_seen_all: bool) -> None:
        """`has_seen_all` tells of a checkpoint that has already trained on every row."""
        args, percentage = self.args, self.args.validation_split_percentage
        if has_seen_all:
            obstacle = "the checkpoint has trained on all of them"
            advice = "or set trainshed_on_checkpoint_mismatch to start_over"
        else:
            seed = args.seed if args.data_seed is None else args.data_seed
            held_out = choose(
                self.columns.read(self.files["train"], True), labels, seed, percentage
            )
            if held_out.keys:
                self.held_out, self.files["validation"] = held_out, self.files["train"]
                run.say(
                    f"There is no validation data, so the rows of {len(held_out.keys):,} texts are "
                    f"held out of training to evaluate on, chosen with the seed {seed}. To train "
                    "on all rows, set validation_split_percentage to 0."
                )
                return
            obstacle, advice = "they are too few", "or raise validation_split_percentage"
        problem = f"There is no validation data, and no training rows can be held out: {obstacle}."
        if self.must_evaluate:
            raise JobError(f"{problem}\nAdd a channel named validation, {advice}.")
        run.warn(f"{problem} Nothing is evaluated.")
        # Checkpoints record this, so the next attempt holds nothing out either.
        self.args = replace(args, do_eval=False, validation_split_percentage=0)


def open_data(run: Run, args: GlueOptions) -> Data:
    files = find_files(run, args) or fetch_files(run, args)
    for split in ("validation", "test"):
        if split not in files and split + MISMATCHED in files:
            files[split] = files.pop(split + MISMATCHED)
    must_evaluate = bool(args.do_eval or _is_watched(args) or args.validation_split_percentage)
    wanted = _wanted_splits(args, files)
    percentage = args.validation_split_percentage
    if "validation" in files:
        run.say_not_needed(["validation-split-percentage"], "there is validation data")
        percentage = None
    elif "train" in wanted and "validation" not in wanted:
        percentage = 0
    args = replace(
        args,
        do_train="train" in wanted,
        do_eval="validation" in wanted,
        do_predict="test" in wanted,
        validation_split_percentage=percentage,
    )
    used = {split: own for split, own in files.items() if split.removesuffix(MISMATCHED) in wanted}
    used = dict(sorted(used.items(), key=lambda pair: pair[0] != "train"))
    data = Data(args, used, Columns(args), must_evaluate)
    for split, own in data.files.items():
        if next(data.examples(split), None) is None:
            raise JobError(f"{own[0]} has no rows.")
    if args.do_train and not args.do_eval:
        run.say("Nothing is evaluated, since do_eval is not on.")
    if not args.task_name:
        columns = " and ".join(repr(names[0]) for names in data.columns.texts or ())
        run.say(f"The text is in {columns}.")
    return data


def _is_watched(args: GlueOptions) -> bool:
    return args.eval_strategy != "no" or args.eval_on_start


def _wanted_splits(args: GlueOptions, files: Files) -> list[str]:
    """If no phase is on, each runs that has data and is not off."""
    asked = {"train": args.do_train, "validation": args.do_eval, "test": args.do_predict}
    if any(asked.values()):
        is_on = asked
    else:
        is_on = {split: flag is None and split in files for split, flag in asked.items()}
    available, percentage = set(files), args.validation_split_percentage
    if is_on["train"] and "train" in files and percentage != 0:
        available.add("validation")
    is_by_default = percentage or (not any(asked.values()) and "validation" in available)
    if is_on["train"] and (_is_watched(args) or (args.do_eval is None and is_by_default)):
        is_on["validation"] = True
    wanted = [split for split in is_on if is_on[split]]
    if not wanted:
        raise JobError("There is nothing to do: do_train, do_eval and do_predict are all off.")
    for split in wanted:
        if split not in available:
            raise JobError(
                f"{_PHASES[split]} needs {split} data, but there is only {', '.join(files)} data. "
                f"Add a channel named {split}, or a file such as {split}.tsv."
            )
    return wanted
