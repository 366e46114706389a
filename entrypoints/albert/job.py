"""The albert job from start to end: tokenizer, examples, network and training."""

import dataclasses
import os
from pathlib import Path

import tensorflow as tf

from trainshed.checkpoints.recipes import TRAINING_DATA, Recipe, digest
from trainshed.contract.errors import JobError

from ..shared.horovod.ranks import Ranks
from ..shared.run import Run
from ..shared.shards import complete_channels
from ..shared.training.checkpoints import Saves
from .config import PUBLISHED_VOCABULARY, SIZES, Config, read_config
from .corpus import Corpus, Examples, Part
from .declaration import AlbertOptions
from .network import Albert
from .places import Files, find_files, find_start
from .pretraining import OPTIMIZERS, Pretraining
from .record_examples import RecordExamples, write_index
from .starting_point import published_folder, starting_weights
from .text_examples import TextExamples, write_passages
from .vocabulary import DIGEST_KEY, VERSION_KEY, Vocabulary, find_inherited, open_vocabulary

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 10_000


def pretrain(run: Run, files: Files) -> None:
    options = run.options.read(AlbertOptions)
    ranks = Ranks(run, options.precision)
    tf.config.run_functions_eagerly(options.eager)
    files = _complete(run, ranks, files)
    published = published_folder(run)
    start = find_start(run) if run.is_main else None
    inherited = ranks.from_main(find_inherited(run, start))
    vocabulary = open_vocabulary(run, files, published, inherited)
    config = _configure(run, published, vocabulary)
    corpus = _open_corpus(run, ranks, files, vocabulary, config)
    pieces = vocabulary.digest if vocabulary and files.is_text else None
    ranks.require_same(pieces, "word pieces")

    network = Albert(config, starting_weights(run, config, published, start), ranks.dtype)
    recipe = Recipe(
        identity={
            **dataclasses.asdict(config),
            DIGEST_KEY: pieces,
            VERSION_KEY: inherited.version,
            "optimizer": OPTIMIZERS[options.optimizer].__name__,
        },
        choices={name: run.options.own[name] for name in run.model.result_options},
        examples_per_replica=options.batch_size * options.gradient_accumulation_steps,
        replicas=run.world_size,
        is_past_limit=lambda checkpoint, _per_step: checkpoint.step > options.total_steps,
    )
    saves = Saves(run, ranks, recipe)
    Pretraining(run, ranks, saves, network, corpus, vocabulary).run_to_end()


def _complete(run: Run, ranks: Ranks, files: Files) -> Files:
    """Shards of records stay where they are, if every host has some and they need no more."""
    if not run.sharded_channels:
        return files
    has_records = bool(files.train) and not files.is_text
    if not all(ranks.gather(has_records)):
        complete_channels(run, ranks)
        return find_files(run, run.channels["training"])
    for model in ranks.gather(files.tokenizer and files.tokenizer.read_bytes()):
        if model:
            path = run.scratch / f"rank-{run.rank}.model"
            path.write_bytes(model)
            return dataclasses.replace(files, tokenizer=path)
    return files


def _configure(run: Run, published: Path | None, vocabulary: Vocabulary | None) -> Config:
    options = run.options.read(AlbertOptions)
    size = len(vocabulary.pieces) if vocabulary else options.vocab_size or PUBLISHED_VOCABULARY
    named = SIZES[options.model_size]
    config = dataclasses.replace(named, vocab_size=size)
    if published:
        config = read_config(published)
        if "model-size" in run.options.spelling and config.hidden_size != named.hidden_size:
            raise JobError(f"model_size is {options.model_size}, but {published} has another size.")
        if options.max_seq_length > config.max_position_embeddings:
            raise JobError(f"max_seq_length is more than the positions that {published} has.")
    if options.vocab_size not in (None, config.vocab_size):
        run.say(f"The vocabulary has {config.vocab_size} pieces, whatever vocab_size says.")
    return config


def _open_corpus(
    run: Run, ranks: Ranks, files: Files, vocabulary: Vocabulary | None, config: Config
) -> Corpus:
    options = run.options.read(AlbertOptions)
    length, predictions = options.max_seq_length, options.max_predictions_per_seq

    def open_examples(split: str, paths: list[Path]) -> Examples:
        if not files.is_text:
            folder = run.once_per_host(split, lambda into: write_index(paths, into))
            return RecordExamples(folder, config.vocab_size, length, predictions)
        assert vocabulary
        folder = run.once_per_host(
            split, lambda into: write_passages(paths, vocabulary, length, into, run.say)
        )
        return TextExamples(folder, vocabulary, length, predictions)

    examples = open_examples("train", files.train)
    is_counted = run.local_rank == 0 if run.sharded_channels else run.is_main
    fingerprints = ranks.gather(examples.fingerprint() if is_counted else 0)
    run.inputs[TRAINING_DATA] = digest([sum(fingerprints)])
    train = held_out = Part(examples, range(len(examples)))
    if files.validation:
        others = open_examples("validation", files.validation)
        held_out = Part(others, range(len(others)))
        if not len(others):
            raise JobError(f"{files.validation[0]} has no examples.")
    if not any(ranks.gather(bool(files.validation))):
        count = min(_MOST_HELD_OUT, int(_HELD_OUT_SHARE * len(examples)))
        cut = len(examples) - max(1, count)
        train, held_out = Part(examples, range(cut)), Part(examples, range(cut, len(examples)))
        run.say("There are no validation files, so the last examples are held out.")
    elif not files.validation:
        held_out = Part(examples, range(0))
    if not train.indices:
        raise JobError(f"{files.train[0]} has too few examples to train on.")
    run.say(
        f"{len(train.indices):,} examples are trained on, and {len(held_out.indices):,} held out."
    )
    readers = (run.local_rank, int(os.environ["LOCAL_WORLD_SIZE"]))
    if not run.sharded_channels:
        readers = (run.rank, run.world_size)
        ranks.require_same((train.indices, held_out.indices), "data")
    return Corpus(train, held_out, *readers, options.batch_size, options.seed)
