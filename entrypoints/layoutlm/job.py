"""The layoutlm job from start to end: its data on disk, its task, training and evaluation."""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from trainshed.contract.errors import JobError

from ..shared.hugging_face.arguments import require_metric
from ..shared.hugging_face.hardware import Hardware
from ..shared.hugging_face.phases import run_phases
from ..shared.hugging_face.pretrained import Pretrained
from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.rows import prepare_split
from ..shared.metric_names import PROGRESS_METRICS, format_line
from ..shared.run import Run
from ..shared.torch_ranks import Ranks
from . import normalising, pretraining, tagging
from .family import V3, Family
from .folders import Folder, open_channel
from .inputs import Documents, Texts, limits
from .options import LayoutOptions
from .pages import Pages
from .preprocessing import PageReader, read_in_order, write_pages
from .windows import GRID, Windows

_CARDS = {
    "ner": ("token-classification", "Tags the words of Amazon Textract's results."),
    "mlm": ("fill-mask", "Pretrained on Amazon Textract's results."),
    "seq2seq": ("text2text-generation", "Normalises texts."),
}

Prepare = Callable[[Callable[[str, Path], None]], dict[str, Path]]
"""Has each split written once on every host, and returns their folders."""


def format_log(values: Mapping[str, float]) -> str:
    """Our line, and then Trainer's, {'eval_acc': 0.9, ...}, which existing jobs' regexes look for.

    The data names the classes, so no metric definition could match their own scores in ours.
    """
    defined = {name: each for name, each in values.items() if not name.startswith("eval_f1_")}
    echoed = {n: round(each, 10) for n, each in values.items() if n not in PROGRESS_METRICS}
    return f"{format_line(defined)}\n{echoed}"


def train_and_evaluate(run: Run, args: LayoutOptions, inputs: Documents | Texts) -> None:
    hardware = Hardware(run, args)
    ranks = Ranks(run, hardware.has_gpu)
    pretrained = Pretrained(run, args)

    def prepare(write: Callable[[str, Path], None]) -> dict[str, Path]:
        return {
            split: prepare_split(run, ranks, split, functools.partial(write, split))
            for split in limits(args)
        }

    task = (
        _text_task(run, args, inputs, pretrained, prepare)
        if isinstance(inputs, Texts)
        else _page_task(run, args, inputs, pretrained, prepare)
    )
    replica = Replica(run, args, ranks, hardware, task.model)
    try:
        run_phases(task, replica, *_CARDS[args.task_name], format_log=format_log)
    finally:  # A stop leaves a model too.
        if args.model_dir and run.is_main:
            shutil.copytree(run.model_folder, args.model_dir, dirs_exist_ok=True)


def _page_task(
    run: Run, args: LayoutOptions, documents: Documents, pretrained: Pretrained, prepare: Prepare
) -> tagging.Tagging | pretraining.Pretraining:
    family = Family(run, args, pretrained)
    pretrained.notes = {
        "model": "layoutlm",
        "max_seq_length": family.longest,
        "sees_pages": family.sees_pages,
    }
    if documents.classes:
        names = tagging.name_classes(documents.classes, family.config)
        run.say(f"The labels are {', '.join(names[:40])}.")
        require_metric(args, tagging.score_names(names))
    else:
        require_metric(args, pretraining.score_names(args, family))
    images = (
        Folder("images", open_channel(run, "images"), args.images_prefix)
        if family.sees_pages
        else None
    )
    windows = Windows(family.tokenizer, family.longest, 0 if family.version == V3 else GRID)
    reader = PageReader(
        documents.responses, windows, args.num_labels - 1, images, family.image_side
    )

    def write(split: str, folder: Path) -> None:
        began = _cpu_seconds()
        sizes = (args.dataproc_num_workers or 0, args.dataproc_batch_size)
        with contextlib.closing(read_in_order(reader, documents.entries(split), *sizes)) as pages:
            counts = write_pages(pages, limits(args)[split], folder, run.say)
        if not counts["examples"]:
            raise JobError(f"All {counts['empty']:,} pages of the {split} data are empty.")
        run.say(
            f"The {split} data has {counts['examples']:,} examples, of {counts['words']:,} words "
            f"on {counts['pages']:,} pages; {counts['empty']:,} more pages are empty. "
            f"Reading took {_cpu_seconds() - began:.2f} s of CPU time."
        )

    splits = {
        split: Pages(folder, family, args.pad_to_multiple_of)
        for split, folder in prepare(write).items()
    }
    return (tagging.Tagging if documents.classes else pretraining.Pretraining)(args, family, splits)


def _text_task(
    run: Run, args: LayoutOptions, texts: Texts, pretrained: Pretrained, prepare: Prepare
) -> normalising.Normalising:
    if not pretrained.config.is_encoder_decoder:
        raise JobError(
            "The seq2seq task needs an encoder and a decoder, as T5 has, but this model's type is "
            f"{pretrained.config.model_type!r}."
        )
    require_metric(args, normalising.SCORE_NAMES)
    args = dataclasses.replace(args, max_seq_length=pretrained.longest_input(args.max_seq_length))
    pretrained.notes = {"model": "layoutlm", "max_seq_length": args.max_seq_length}

    def write(split: str, folder: Path) -> None:
        cut = normalising.write_pairs(texts.pairs(split), pretrained.tokenizer, args, folder)
        run.say(
            f"The {split} data has {len(normalising.PairTokens(folder).lengths):,} examples; "
            f"{cut:,} reach max_seq_length or max_target_length and may be cut."
        )

    splits = {split: normalising.PairTokens(folder) for split, folder in prepare(write).items()}
    return normalising.Normalising(args, pretrained, splits)


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
