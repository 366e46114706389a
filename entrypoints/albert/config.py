"""A model's shape, under the names that transformers' AlbertConfig has."""

import json
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from trainshed.contract.errors import JobError
from trainshed.contract.values import number, whole_number

from ..shared.text import read_json_object

PUBLISHED_VOCABULARY = 30_000
# The network here has only these, which all of ALBERT's second version shares.
_FIXED = {
    "model_type": "albert",
    "hidden_act": "gelu_new",
    "num_hidden_groups": 1,
    "inner_group_num": 1,
}


@dataclass(frozen=True)
class Config:
    embedding_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    vocab_size: int = PUBLISHED_VOCABULARY
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12

    def write(self, folder: Path) -> None:
        content = {"architectures": ["AlbertForPreTraining"], **_FIXED, **asdict(self)}
        content |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        (folder / "config.json").write_text(json.dumps(content, indent=2) + "\n")


SIZES = {
    "tiny": Config(64, 128, 512, 4, 2),
    "base": Config(128, 768, 3072, 12, 12),
    "large": Config(128, 1024, 4096, 16, 24),
}


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    content = read_json_object(path)
    problem = f"{path} is not the configuration of an ALBERT v2"
    for key, value in _FIXED.items():
        if content.get(key, value) != value:
            raise JobError(f"{problem}: its {key} is {content[key]!r}, and must be {value!r}.")
    values: dict[str, Any] = {}
    for field in fields(Config):
        given = content.get(field.name, None if field.default is MISSING else field.default)
        parse = whole_number(1) if field.type is int else number(0, exclusive=True)
        try:
            values[field.name] = parse(str(given))
        except ValueError as kind:
            raise JobError(f"{problem}: its {field.name} is {given!r}, not {kind}.") from None
    return Config(**values)
