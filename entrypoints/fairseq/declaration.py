"""The fairseq model's declaration."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainshed.contract.values import boolean, duration, one_of, whole_number
from trainshed.dispatch.declaration import ChannelUse, Export, Model, option, options_of

from ..shared.metric_names import metric_regexes
from .flag_checks import check_flags

BEST = "checkpoint_best.pt"


def _language(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text.strip()):
        raise ValueError("a language as the file names spell it, such as de")
    return text.strip()


@dataclass(frozen=True)
class FairseqOptions:
    """The model's own. All other hyperparameters are fairseq's flags."""

    source_lang: str | None = option(
        _language, None, "Needed for text. A data-bin's names give it."
    )
    target_lang: str | None = option(
        _language, None, "Needed for text. A data-bin's names give it."
    )
    tokenizer: str = option(
        one_of("moses", "space"), "moses", "`space` leaves text as it is, going in and coming out."
    )
    moses_no_dash_splits: bool = option(boolean, False, "Keep hyphenated words whole.")
    moses_no_escape: bool = option(boolean, False, "Do not escape quotes and brackets.")
    bpe_operations: int = option(
        whole_number(0, 1_000_000),
        10_000,
        "BPE merges to learn from the text of both languages. 0 keeps whole words.",
    )
    bpe_codes: str | None = option(str, None, "A file of subword-nmt merges to use, in a channel.")
    joined_dictionary: bool | None = option(
        boolean,
        None,
        "One dictionary for both languages. On by itself with `share-all-embeddings`.",
    )
    checkpoint_minutes: float = option(
        duration, 30, "The longest time between checkpoints. 0 leaves only fairseq's own schedule."
    )
    distributed_world_size: int | None = option(
        whole_number(1), None, "Processes on all hosts together. By default, one for each GPU."
    )


def _is_export(folder: Path) -> bool:
    return (folder / BEST).is_file() and any(folder.glob("dict.*.txt"))


MODEL = Model(
    name="fairseq",
    framework="torch",
    engine="torch",
    export=Export(_is_export, "torch"),
    telltale_keys=frozenset({"arch"}),
    passes_on_options=True,
    world_size_option="distributed-world-size",
    check=check_flags,
    channels=(
        ChannelUse(
            "training",
            "A fairseq data-bin, or parallel text such as train.de, train.en, valid.de, valid.en.",
        ),
        ChannelUse(
            "model",
            "A checkpoint to start from, with its dictionaries and bpecodes.",
            required=False,
        ),
    ),
    options=options_of(FairseqOptions),
    metrics=metric_regexes(
        *("loss", "lr", "tokens_per_second", "valid_loss", "bleu", "nll_loss", "gnorm"),
        *("valid_nll_loss", "valid_ppl", "valid_bleu", "valid_accuracy"),
    ),
)
