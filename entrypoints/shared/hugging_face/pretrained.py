"""Loads a configuration, a tokenizer and weights, and saves them as one ordinary model."""

import contextlib
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from trainshed.checkpoints.recipes import CONFIGURATION, STARTING_WEIGHTS, digest, digest_of_files
from trainshed.contract.errors import JobError

from ..exports import write_notes
from ..run import Run
from ..text import read_json_object
from .options import Arguments
from .replica import Replica
from .sources import find, find_weights

_OFFSET_POSITIONS = (
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "xmod"),
    *("data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"),
    "mpnet",
)
"""These number their positions from after the padding token's, which costs them two."""


class Pretrained:
    def __init__(self, run: Run, args: Arguments) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._run, self._args = run, args
        self.notes: dict[str, Any] = {}
        """What serving needs to know of how the inputs were prepared."""
        self.folder = find_weights(run, args)
        place = find(run, args, "config_name") if args.config_name else self.folder
        if args.config_name and place and place == self.folder and not _has_weights(place):
            self.folder = None  # The model's channel has only brought the configuration.
        with loading(place, "configuration"):
            self.config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        assert place
        if run.is_main and args.do_train:
            run.inputs[CONFIGURATION] = _digest_of_configuration(place)
            run.inputs[STARTING_WEIGHTS] = digest_of_files(_weight_files(self.folder))
        self.tokenizer_folder = (
            find(run, args, "tokenizer_name") if args.tokenizer_name else self.folder or place
        )
        assert self.tokenizer_folder
        if self.tokenizer_folder.is_file():
            self.tokenizer_folder = self.tokenizer_folder.parent
        with loading(self.tokenizer_folder, "tokenizer"):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.tokenizer_folder, trust_remote_code=False
            )
            # Without its files, transformers makes one that knows only the special tokens.
            if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
                raise ValueError("it has no vocabulary. Add its files, or set tokenizer_name")
        self._agree_on_padding()
        self._forget_truncation()
        vocabulary = self.config.get_text_config().vocab_size
        if len(self.tokenizer) > vocabulary:
            raise JobError(
                f"The tokenizer has {len(self.tokenizer)} tokens, but the model only "
                f"{vocabulary}. They do not belong together."
            )

    def longest_input(self, asked: int) -> int:
        """The tokenizer's model_max_length is no guide: it may be an earlier job's length."""
        positions = getattr(self.config, "max_position_embeddings", None) or 0
        if positions <= 0:  # Relative positions, as T5's and XLNet's, have no end.
            return asked
        most = positions - 2 * (self.config.model_type in _OFFSET_POSITIONS)
        self.tokenizer.model_max_length = most
        if asked > most:
            self._run.say(
                f"max_seq_length is lowered to {most}, which is all that the model takes."
            )
        return min(asked, most)

    def load(self, model_class: Any, **options: Any) -> Any:
        """New weights are the same on every rank. `options` are for `from_pretrained`."""
        torch.manual_seed(self._args.seed)
        with loading(self.folder or self._args.config_name, "model"):
            if self.folder is None:
                self._run.say("No weights are given, so training starts from scratch.")
                return getattr(model_class, "from_config", model_class)(self.config).float()
            model, report = model_class.from_pretrained(
                self.folder,
                config=self.config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
        resized = {entry[0] for entry in report["mismatched_keys"]}
        in_body = sorted(name for name in resized if name.startswith(model.base_model_prefix))
        if in_body and not self._args.ignore_mismatched_sizes:
            raise JobError(
                f"{self.folder}: {in_body[0]} has another shape than the configuration says."
            )
        fresh = sorted({*report["missing_keys"], *resized})
        if len(fresh) > 0.9 * len(model.state_dict()):
            raise JobError(f"{self.folder} has hardly any weights of a {type(model).__name__}.")
        if fresh:
            self._run.say(
                f"These start untrained: {', '.join(fresh[:12])}{', ...' * (len(fresh) > 12)}"
            )
        return model

    def save(self, model_class: Any, replica: Replica, folder: Path) -> None:
        """Every rank calls this, and rank 0 writes."""
        weights = replica.gather_weights()
        if not replica.run.is_main:
            return
        with torch.device("meta"):
            whole = model_class(copy.deepcopy(self.config))
        missing = whole.load_state_dict(weights, strict=False, assign=True).missing_keys
        # Only what is missing: ByT5's configuration ties its head, but its weights do not.
        whole.tie_weights(missing_keys=set(missing))
        whole.save_pretrained(folder)
        self._forget_truncation()
        self.tokenizer.save_pretrained(folder)
        if self.notes:
            write_notes(folder, self.notes)
        for file in folder.glob("*.safetensors"):
            file.chmod(0o644)

    def _agree_on_padding(self) -> None:
        tokenizer, kind = self.tokenizer, self.config.model_type
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise JobError(
                f"{self.tokenizer_folder}: the tokenizer has no pad_token, and no eos_token to pad "
                "with. Name one in its tokenizer_config.json."
            )
        # A decoder finds a text's last token by this id. An encoder may count positions from it.
        is_decoder = (
            kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            and kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        )
        if is_decoder or getattr(self.config, "pad_token_id", None) is None:
            self.config.pad_token_id = tokenizer.pad_token_id

    def _forget_truncation(self) -> None:
        """tokenizer.json keeps the last call's length, and whoever loads it would cut there."""
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            backend.no_truncation()
        self.tokenizer.init_kwargs.pop("max_length", None)


def _has_weights(folder: Path) -> bool:
    return any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())


def _weight_files(folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    return list(folder.glob("model*.safetensors")) or list(folder.glob("pytorch_model*.bin"))


def _digest_of_configuration(place: Path) -> str:
    """Of the file, since each version of transformers adds other defaults to it."""
    values = read_json_object(place / "config.json" if place.is_dir() else place)
    for name in ("transformers_version", "_name_or_path"):
        values.pop(name, None)
    return digest([json.dumps(values, sort_keys=True)])


@contextlib.contextmanager
def loading(place: object, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each file format has errors of its own.
        raise JobError(f"{place}: the {what} cannot be loaded: {str(error).strip()}") from None
