"""The layoutlm model's declaration."""

from collections.abc import Mapping

from trainshed.dispatch.declaration import ChannelUse, Model, options_of, result_options_of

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


MODEL = _LayoutLM(
    name="layoutlm",
    framework="torch",
    engine="torch",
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
