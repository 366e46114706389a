"""The fairseq job from start to end: flags, data, training, the model folder and BLEU."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import tasks, utils
from fairseq.data import data_utils
from fairseq.trainer import Trainer

from trainshed.checkpoints.recipes import (
    STARTING_WEIGHTS,
    TRAINING_DATA,
    VALIDATION_DATA,
    Recipe,
    digest,
    digest_of_files,
)
from trainshed.contract.errors import JobError

from ..shared.run import Run
from ..shared.torch_ranks import Ranks
from ..shared.training.checkpoints import Saves
from ..shared.training.loop import Loop
from . import data_bin
from .binarise import binarise, tokenizer_config
from .bleu import measure_bleu
from .corpus import CODES, MODEL_SEARCH, Corpus, dictionary_name, open_corpus
from .declaration import FairseqOptions
from .flags import Flags, fit_to_hardware, parse_flags, to_configuration
from .state import (
    StartingPoint,
    batch_size,
    find_starting_point,
    is_past_limit,
    require_same_vocabulary,
)
from .training import Training

_DATA = "data-bin"
_RESULTS = ("loss", "valid_loss", "valid_sentences", "bleu", "bleu_sentences")


def train_and_evaluate(run: Run) -> None:
    flags = parse_flags(run, run.scratch / _DATA)
    fit_to_hardware(run, flags)
    cfg = _configure(run, flags)

    corpus = open_corpus(run)
    folders = [corpus.folder]
    if "model" in run.channels:
        folders.insert(0, MODEL_SEARCH.open(run))
    start = find_starting_point(run, cfg.checkpoint, folders)
    data = run.once_per_host(_DATA, lambda into: _prepare(run, flags, corpus, folders, into))
    if start:
        require_same_vocabulary(start, corpus.languages, data)
    _describe_text(run, cfg, corpus, data)
    ranks = Ranks(run, not cfg.common.cpu, cfg.distributed_training.distributed_backend)
    sums = data_bin.checksums(run, data)
    ranks.require_same(sums, "data in channel 'training'")
    _note_inputs(run, cfg, corpus, sums, start)

    trainer = _build_trainer(run, cfg, corpus)
    saves = Saves(run, ranks, _recipe(run, cfg, flags, corpus, sums))
    training = Training(run, ranks, trainer, data, start)
    if not saves.resumed_from:
        training.begin()
    loop = Loop(run, ranks, training, saves)
    with contextlib.closing(loop.metrics):
        loop.train()
        training.load_best_weights()
        if corpus.scored:
            loop.metrics.log(loop.step, measure_bleu(run, ranks, trainer, corpus, data))
        best: dict[str, float] = {"best_step": loop.position.best_step}
        if loop.position.best_score is not None:
            best[f"best_valid_{cfg.checkpoint.best_checkpoint_metric}"] = loop.position.best_score
        loop.metrics.write_results(loop.step, _RESULTS, best)


def _configure(run: Run, flags: Flags) -> Any:
    flags.args.save_dir = str(run.scratch)  # Where fairseq drops a file when it crashes.
    cfg = to_configuration(run, flags)
    if cfg.common.tensorboard_logdir:
        run.tensorboard_folder = run.output_folder / cfg.common.tensorboard_logdir
    return cfg


def _prepare(run: Run, flags: Flags, corpus: Corpus, folders: list[Path], into: Path) -> None:
    if corpus.is_binary:
        data_bin.stage(run, corpus, folders, into)
    else:
        joined = run.options.read(FairseqOptions).joined_dictionary
        if joined is None:
            joined = getattr(flags.args, "share_all_embeddings", False)
        binarise(run, corpus, folders, joined, into)


def _describe_text(run: Run, cfg: Any, corpus: Corpus, data: Path) -> None:
    """The checkpoint carries this, so that from_pretrained translates plain text unaided."""
    cfg.task.source_lang, cfg.task.target_lang = corpus.languages
    if (data / CODES).exists():
        cfg.bpe = {"_name": "subword_nmt", "bpe_codes": CODES, "bpe_separator": "@@"}
    if cfg.bpe or not corpus.is_binary:
        cfg.tokenizer = tokenizer_config(run.options.read(FairseqOptions), *corpus.languages)


def _note_inputs(
    run: Run, cfg: Any, corpus: Corpus, sums: dict[str, str], start: StartingPoint | None
) -> None:
    def of_splits(splits: list[str]) -> str:
        """fairseq adds train1, train2 and so on to train."""
        pattern = re.compile(rf"({'|'.join(map(re.escape, splits))})\d*\..*")
        return digest(value for name, value in sums.items() if pattern.fullmatch(name))

    run.inputs[TRAINING_DATA] = of_splits([corpus.train])
    if not cfg.dataset.disable_validation:  # It chooses the best weights.
        run.inputs[VALIDATION_DATA] = of_splits(cfg.dataset.valid_subset.split(","))
    if run.is_main:
        run.inputs[STARTING_WEIGHTS] = digest_of_files([start.path] if start else [])


def _build_trainer(run: Run, cfg: Any, corpus: Corpus) -> Any:
    np.random.seed(cfg.common.seed)
    utils.set_torch_seed(cfg.common.seed)
    task = tasks.setup_task(cfg.task)
    try:
        model = task.build_model(cfg.model)
    except (AssertionError, ValueError) as error:
        raise JobError(f"Hyperparameter 'arch' and its options make no model: {error}") from None
    run.say(f"The model has {sum(weights.numel() for weights in model.parameters()):,} weights.")
    trainer = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    data_utils.raise_if_valid_subsets_unintentionally_ignored(cfg)
    valid = [] if cfg.dataset.disable_validation else cfg.dataset.valid_subset.split(",")
    scored = [corpus.scored] if corpus.scored else []
    for split in dict.fromkeys(valid + scored):
        task.load_dataset(split, combine=bool(cfg.dataset.combine_valid_subsets))
        _require_fitting_sentences(trainer, corpus, split)
    return trainer


def _require_fitting_sentences(trainer: Any, corpus: Corpus, split: str) -> None:
    """fairseq would only notice after an epoch or, for the test set, after all of them."""
    options, dataset = trainer.cfg.dataset, trainer.task.dataset(split)
    model_limits = trainer.get_model().max_positions()
    limits = utils.resolve_max_positions(trainer.task.max_positions(), model_limits)
    sides = zip(corpus.splits[split], (dataset.src_sizes, dataset.tgt_sizes), limits, strict=True)
    for path, sizes, limit in sides:
        longest = int(sizes[sizes <= limit].max(initial=0))
        remedy = f"max-tokens-valid is {options.max_tokens_valid}. Raise it"
        if sizes.max() > limit and not options.skip_invalid_size_inputs_valid_test:
            longest = int(sizes.max())
            remedy = f"the model takes {limit}. Set skip-invalid-size-inputs-valid-test"
        elif longest <= (options.max_tokens_valid or longest):
            continue
        number = int(np.argmax(sizes == longest)) + 1
        raise JobError(f"{path}: sentence {number} has {longest} tokens, but {remedy}.")


def _recipe(run: Run, cfg: Any, flags: Flags, corpus: Corpus, sums: dict[str, str]) -> Recipe:
    return Recipe(
        identity={
            "arch": flags.args.arch,
            "source-lang": corpus.source,
            "target-lang": corpus.target,
            **flags.architecture,
            **{name: sums[name][:16] for name in map(dictionary_name, corpus.languages)},
        },
        choices=flags.choices,
        examples_per_replica=batch_size(cfg) * cfg.optimization.update_freq[-1],
        replicas=run.world_size,
        is_past_limit=lambda checkpoint, _per_step: is_past_limit(cfg, checkpoint),
    )
