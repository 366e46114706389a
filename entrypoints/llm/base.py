"""The model that training starts from: its tokenizer, its stop tokens and its weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from trainshed.contract.errors import JobError

from ..shared.hugging_face.hardware import Hardware
from ..shared.hugging_face.pretrained import Pretrained, loading
from ..shared.hugging_face.sources import find
from ..shared.run import Run
from ..shared.text import read_whole
from .adapter import is_quantised
from .encoding import Encoder
from .mappable import mappable_weights
from .options import LlmOptions

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class BaseModel(Pretrained):
    def __init__(self, run: Run, options: LlmOptions) -> None:
        super().__init__(run, options)
        self._options = options
        self._place = self.folder or self.tokenizer_folder
        self._require_usable()
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self.positions: int = positions or 2**31
        self._generation = self._read_generation_config()
        listed = self._generation.eos_token_id
        listed = [listed] if isinstance(listed, int) else listed or []
        self._own_stop_ids = list(dict.fromkeys([*listed, self.tokenizer.eos_token_id]))
        stop_tokens = self.tokenizer.convert_ids_to_tokens(self._own_stop_ids)
        self.encoder = Encoder(self.tokenizer, self._read_template(), stop_tokens)
        self._new_stop_ids: list[int] = []
        self._template: Any = self.tokenizer.chat_template

    def adopt_template(self, has_tools: bool) -> None:
        """For a job whose data has gone through the chat template."""
        template = self.encoder.template
        self._template = template.for_export(has_tools)
        end = self.tokenizer.convert_tokens_to_ids(template.end_of_turn)
        self._new_stop_ids = [end] * (end not in self._own_stop_ids)
        if template.is_plain:
            self._run.say("The model has no chat template, so it gets one of plain text.")
        if has_tools and template.tool_support:
            self._run.say("The chat template cannot show tools, so it is extended to.")

    @property
    def has_new_stop_token(self) -> bool:
        return bool(self._new_stop_ids)

    def stop_ids(self) -> list[int]:
        return self._new_stop_ids + self._own_stop_ids

    def load_model(self, hardware: Hardware) -> Any:
        """In the files' own type, so that the weights are mapped and not copied."""
        if self.folder is None:
            return self.load(transformers.AutoModelForCausalLM)
        torch.manual_seed(self._options.seed)  # So that every rank starts the same adapter.
        folder, how = self.folder, {"dtype": "auto"}
        if self._options.load_in_4bit:
            how = self._in_4_bits(hardware)
        elif self._options.fsdp and self._run.world_size > 1:
            with loading(folder, "model"):
                folder = mappable_weights(self._run, self.config, folder)
        with loading(self.folder, "model"):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=copy.deepcopy(self.config), output_loading_info=True, **how
            )
        if missing := sorted(report["missing_keys"]):
            raise JobError(
                f"{self.folder} lacks {len(missing)} of the weights of a {type(model).__name__}, "
                f"such as {missing[0]}."
            )
        for layer in filter(is_quantised, model.modules()):
            # On a CPU with bf16, the first evaluation would repack its weights for inference only.
            layer.support_avx512bf16_for_cpu = False
        if folder != self.folder:
            model._weight_conversions = None  # The export then undoes the usual ones.
        if model.config.get_text_config() is not model.config:  # Text reaches no other part.
            model.requires_grad_(False)
            for part in (model.get_decoder(), model.get_output_embeddings()):
                for parameter in part.parameters():
                    parameter.requires_grad_(parameter.is_floating_point())
        return model

    def save_all_but_weights(self, folder: Path) -> None:
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.chat_template = self._template
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.save_pretrained(folder)
        generation = copy.deepcopy(self._generation)
        generation.eos_token_id, generation.pad_token_id = self.stop_ids(), tokenizer.pad_token_id
        generation._from_model_config = False
        # save_pretrained refuses settings that published models have, and that load well.
        generation.to_json_file(folder / "generation_config.json")

    def _agree_on_padding(self) -> None:
        """Nothing is found by its padding here, and the padding token's embedding cannot learn."""

    def _require_usable(self) -> None:
        if self.folder is None and self._options.use_peft:
            raise JobError("An adapter needs a trained model, but the job has only config_name.")
        if self.config.is_encoder_decoder or (
            type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            or type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            kind = self.config.model_type
            raise JobError(f"{self._place} has a {kind} model, which is no causal language model.")
        if stored := getattr(self.config, "quantization_config", None):
            raise JobError(
                f"{self._place} has quantised weights ({stored.get('quant_method')}). Start from "
                "the original model. To save memory, set use_peft and load_in_4bit."
            )
        if not self.tokenizer.is_fast or self.tokenizer.eos_token is None:
            raise JobError(
                f"{self.tokenizer_folder}: the tokenizer needs a tokenizer.json and an eos_token."
            )

    def _read_generation_config(self) -> Any:
        if not self.folder or not (self.folder / "generation_config.json").exists():
            return transformers.GenerationConfig.from_model_config(self.config)
        with loading(self.folder, "generation configuration"):
            return transformers.GenerationConfig.from_pretrained(self.folder)

    def _read_template(self) -> str | None:
        if not self._options.chat_template_path:
            return None
        place = find(self._run, self._options, "chat_template_path")
        if place.is_file():
            return read_whole(place)
        with loading(place, "tokenizer"):
            return str(transformers.AutoTokenizer.from_pretrained(place).get_chat_template())

    def _in_4_bits(self, hardware: Hardware) -> dict[str, Any]:
        dtype = DTYPES[hardware.precision]
        quantisation = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=self._options.bnb_4bit_quant_type,
            bnb_4bit_use_double_quant=self._options.use_bnb_nested_quant,
            bnb_4bit_compute_dtype=dtype,
        )
        place = {"": hardware.device}
        return {"dtype": dtype, "quantization_config": quantisation, "device_map": place}
