"""Chooses the task for a transformers folder, and loads the predictor for it."""

import transformers

from ...contract.errors import JobError, suggest
from ..predictor import Predictor, Setup
from .answering import Answering
from .chat import Chat
from .generation import TextToText
from .loading import load_config
from .pipelines import PIPELINES, Pipeline

_BY_ARCHITECTURE = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "Model": "feature-extraction",
}
"""By the end of its name. The first that fits counts."""
_OTHER_NAMES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
_TEXT_TO_TEXT = ("text2text-generation", "summarization", "translation")


def load(setup: Setup) -> Predictor:
    task = stated_task(setup) or _task_of(load_config(setup))
    if task in PIPELINES:
        return Pipeline(setup, task)
    if task == "text-generation":
        return Chat(setup)
    if task == "question-answering":
        return Answering(setup)
    if task in _TEXT_TO_TEXT or task.startswith("translation_"):
        return TextToText(setup, task)
    known = [*PIPELINES, "text-generation", "question-answering", *_TEXT_TO_TEXT]
    raise JobError(
        f"HF_TASK is {task!r}, which needs a model_fn in code/inference.py.{suggest(task, known)} "
        f"These need none: {', '.join(known)}."
    )


def stated_task(setup: Setup) -> str:
    return _OTHER_NAMES.get(setup.settings.task, setup.settings.task)


def _task_of(config: "transformers.PretrainedConfig") -> str:
    architecture = (config.architectures or ["model with no architecture"])[0]
    for ending, task in _BY_ARCHITECTURE.items():
        if architecture.endswith(ending):
            is_decoder_only = task == "text2text-generation" and not config.is_encoder_decoder
            return "text-generation" if is_decoder_only else task
    raise JobError(f"It is not clear what a {architecture} is for. Set HF_TASK.")
