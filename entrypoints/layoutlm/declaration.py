"""The layoutlm model's declaration."""

import re
from collections.abc import Mapping
from pathlib import Path

from trainshed.dispatch.declaration import ChannelUse, Export, Model, options_of, result_options_of

from ..shared.exports import read_config, read_notes
from ..shared.hugging_face.arguments import check_arguments
from ..shared.hugging_face.options import MODEL_CHANNEL
from ..shared.metric_names import metric_regexes
from .options import TASKS, LayoutOptions

_LOSSES = ("loss", "mlm_loss", "tia_loss", "tim_loss")
_SCORES = (
    *("acc", "focus_acc", "focus_else_acc_minus_one", "f1", "precision", "recall"),
    *("n_examples", "n_focus_examples", "n_words"),
)


class _LayoutLM(Model):
    def recognises(self, given: Mapping[str, str]) -> bool:
        """`ner` is the default task, so its jobs may have only one of the telltale keys."""
        if "task-name" in given:
            return given["task-name"].strip().lower() in TASKS
        return not self.telltale_keys.isdisjoint(given)


def _is_export(folder: Path) -> bool:
    """One of version 0.1.0 has no notes. Its seq2seq model is served as any other."""
    classes = str(read_config(folder).get("architectures"))
    is_for_pages = re.search(
        r"LayoutLM(v\d)?For(TokenClassification|MaskedLM|Pretraining)", classes
    )
    return is_for_pages is not None or read_notes(folder).get("model") == "layoutlm"


MODEL = _LayoutLM(
    name="layoutlm",
    framework="torch",
    engine="torch",
    export=Export(_is_export, "torch"),
    telltale_keys=frozenset({"annotation-attr", "textract-prefix", "images-prefix"}),
    result_options=result_options_of(LayoutOptions),
    passes_on_options=True,
    check=check_arguments,
    channels=(
        ChannelUse("textract", "Amazon Textract's responses.", required=False),
        ChannelUse("train", "Ground Truth manifests, or seq2seq's pairs.", required=False),
        ChannelUse("validation", "The same, to evaluate on.", required=False),
        ChannelUse("images", "The pages' images, for a model that sees them.", required=False),
        MODEL_CHANNEL,
    ),
    options=options_of(LayoutOptions),
    metrics=metric_regexes(
        *_LOSSES,
        "learning_rate",
        "samples_per_second",
        *(f"eval_{name}" for name in (*_LOSSES, *_SCORES)),
    ),
)
