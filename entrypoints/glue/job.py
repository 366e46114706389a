"""The glue job from start to end: tokens, training, evaluation and predictions."""

import dataclasses
from pathlib import Path

import transformers

from ..shared.hugging_face.arguments import require_metric
from ..shared.hugging_face.hardware import Hardware
from ..shared.hugging_face.phases import run_phases
from ..shared.hugging_face.pretrained import Pretrained
from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.reports import Reports
from ..shared.hugging_face.rows import prepare_split
from ..shared.run import Run
from ..shared.shards import complete_channels
from ..shared.torch_ranks import Ranks
from .classification import Classification, metric_names
from .data import Data, open_data
from .files import MISMATCHED
from .labels import Labels, labels_of_model
from .options import GlueOptions
from .resuming import has_seen_all_rows, keep_classes, newest_manifest
from .tasks import MULTI_LABEL
from .tokens import Tokens, write_tokens


def train_and_evaluate(run: Run, args: GlueOptions, data: Data | None) -> None:
    """There is no `data` yet if a channel is sharded."""
    hardware = Hardware(run, args)
    ranks = Ranks(run, hardware.has_gpu)
    complete_channels(run, ranks)
    data = data or open_data(run, args)
    pretrained = Pretrained(run, data.args)
    replica_class = _replica_class(args, pretrained)
    earlier = newest_manifest(run, ranks) if data.args.do_train else None
    if earlier:
        keep_classes(data, earlier)
    labels = _label_the_model(run, data.args, data, pretrained)
    if data.lacks_validation:
        data.hold_out(run, labels, has_seen_all=bool(earlier and has_seen_all_rows(earlier)))
    names = metric_names(args, labels)
    require_metric(args, (*names, "combined_score") if args.task_name and len(names) > 1 else names)
    args = _fit_to_model(data.args, pretrained)
    splits = {
        split: _tokenise(run, ranks, args, data, split, labels, pretrained) for split in data.files
    }

    pretrained.notes = {
        "model": "glue",
        "max_seq_length": args.max_seq_length,
        "pad_to_max_length": args.pad_to_max_length,
        "text_columns": data.columns.texts,
    }
    model = pretrained.load(transformers.AutoModelForSequenceClassification)
    task = Classification(args, pretrained, model, labels, splits)
    replica = replica_class(run, args, ranks, hardware, model)

    def predict(reports: Reports) -> None:
        for split in (split for split in splits if split.startswith("test")):
            name = f"{args.task_name}{'-mm' * split.endswith(MISMATCHED)}"
            reports.write(f"predict_results_{name}.txt", task.predictions(replica, split))

    subject = f"{type(model).__name__}, fine-tuned on {args.task_name or 'custom data'}."
    run_phases(task, replica, "text-classification", subject, predict)


def _replica_class(args: GlueOptions, pretrained: Pretrained) -> type[Replica]:
    asked = args.mp_parameters
    if asked and asked.partitions > 1:
        from .pipeline import PipelineReplica
        from .stages import check_divisible

        check_divisible(pretrained.config, asked.partitions)
        return PipelineReplica
    return Replica


def _fit_to_model(args: GlueOptions, pretrained: Pretrained) -> GlueOptions:
    asked = args.mp_parameters
    # One stage takes its microbatches one after the other.
    parts = asked.microbatches if asked and asked.partitions == 1 else 1
    return dataclasses.replace(
        args,
        max_seq_length=pretrained.longest_input(args.max_seq_length),
        per_device_train_batch_size=args.per_device_train_batch_size // parts,
        gradient_accumulation_steps=args.gradient_accumulation_steps * parts,
    )


def _label_the_model(run: Run, args: GlueOptions, data: Data, pretrained: Pretrained) -> Labels:
    """A model that already has these classes keeps its own order of them."""
    config, labels = pretrained.config, data.labels()
    known = [config.id2label[number] for number in range(config.num_labels)]
    if labels is None:
        is_multiple = (args.problem_type or config.problem_type) == MULTI_LABEL
        examples = data.examples("validation") if "validation" in data.files else ()
        labels = labels_of_model(known, is_multiple, examples)
    elif sorted(name.lower() for name in known) == sorted(name.lower() for name in labels.names):
        spelled = {name.lower(): name for name in labels.names}
        labels = dataclasses.replace(labels, names=[spelled[name.lower()] for name in known])
    config.id2label = dict(enumerate(labels.names or ["score"]))
    config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type = labels.problem_type
    config.finetuning_task = args.task_name
    run.say(
        f"The labels are {', '.join(labels.names[:20])}."
        if labels.names
        else "This is a regression."
    )
    if labels.is_multiple:
        run.say("An example may have any number of them.")
    return labels


def _tokenise(
    run: Run,
    ranks: Ranks,
    args: GlueOptions,
    data: Data,
    split: str,
    labels: Labels,
    pretrained: Pretrained,
) -> Tokens:
    tokenizer, longest = pretrained.tokenizer, args.max_seq_length

    def write(folder: Path) -> None:
        write_tokens(data.examples(split), labels, tokenizer, longest, folder)
        undecided = sum(data.columns.undecided[file] for file in data.files[split])
        if undecided and not (data.held_out and split == "validation"):
            run.say(
                f"Left out of the {split} data for lack of an agreed label: {undecided:,} rows."
            )

    folder = prepare_split(run, ranks, split, write)
    tokens = Tokens(folder, labels, tokenizer, longest if args.pad_to_max_length else 0)
    run.say(
        f"The {split} data has {len(tokens.lengths):,} examples; "
        f"{tokens.cut:,} reach {longest} tokens and may be cut."
    )
    return tokens
