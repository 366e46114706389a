"""A language model: it continues Hugging Face's `inputs`, and answers OpenAI's `messages`."""

import copy
import functools
import inspect
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import transformers
from jinja2 import TemplateError

from ..messages import Refusal
from ..predictor import (
    FLAG,
    WHOLE,
    Kinds,
    Parameters,
    Query,
    Setup,
    check_parameters,
    shown,
    text_of,
    within,
)
from .generation import PARAMETERS, Completion, Generator, Prompt, plain_answer, plain_events

_LEAD_TOKENS = 8
_SHARED = ("temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop")
_LIMITS = ("max_completion_tokens", "max_tokens")
_ONLY_VALUES = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "tool_choice": "auto",
}
"""Clients send these unasked. Any other value would have to change the answer."""
_FIELDS: Kinds = {
    "messages": (list,),
    "tools": (list,),
    "chat_template_kwargs": (dict,),
    "stream": FLAG,
    "stream_options": (dict,),
    **dict.fromkeys(_LIMITS, WHOLE),
    **{name: PARAMETERS[name] for name in _SHARED},
}
_NOT_FOR_TEMPLATES = {
    *inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters
} - {"tools", "documents"}
"""These would go to transformers itself, and one of them replaces the template."""
_LABELS = ("model", "user", "metadata", "store", "id")


class Conversation(NamedTuple):
    messages: list[Any]
    request: dict[str, Any]


@dataclass
class ChatPrompt(Prompt):
    request: dict[str, Any] | None = None


class Chat(Generator):
    wraps_one = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, transformers.AutoModelForCausalLM)
        self.parameters = {**PARAMETERS, "return_full_text": FLAG}

    def query(self, document: Any) -> Query:
        if not isinstance(document, dict) or "messages" not in document:
            return super().query(document)
        for name, only in _ONLY_VALUES.items():
            if document.get(name) not in (None, only):
                raise Refusal(f"{name!r} is not supported, other than as {only!r}.")
        ignored = (*_ONLY_VALUES, *_LABELS)
        check_parameters({key: document[key] for key in document if key not in ignored}, _FIELDS)
        parameters = {name: document[name] for name in _SHARED if name in document}
        limits = [within(document, name, 1, 2**31, None) for name in _LIMITS]
        parameters["max_new_tokens"] = next(filter(None, limits), self.longest)
        conversation = Conversation(document["messages"], document)
        return Query([conversation], parameters, is_streamed=bool(document.get("stream")))

    def prepare(self, record: Any, parameters: Parameters) -> ChatPrompt:
        if isinstance(record, Conversation):
            text = self._render(record)
            ids = self.tokenizer(text, add_special_tokens=False).input_ids
            prompt = ChatPrompt(ids, 0, request=record.request)
        else:
            text = text_of(record)
            ids = self.tokenizer(text).input_ids
            prompt = ChatPrompt(ids, 0, text, ids[-_LEAD_TOKENS:])
        if not 0 < len(ids) < self.longest:
            raise Refusal(
                f"The prompt has {len(ids)} tokens, but the model takes 1 to {self.longest - 1}."
            )
        prompt.most_new = min(self.new_tokens(parameters, len(ids)), self.longest - len(ids))
        return prompt

    def predict(self, batch: list[Any], parameters: Parameters) -> list[Any]:
        answers: list[Any] = []
        for prompt, completion in zip(batch, self.complete(batch, parameters), strict=True):
            if prompt.request is None:
                start = prompt.text if parameters.get("return_full_text", True) else ""
                answers.append([plain_answer("generated_text", start, completion)])
                continue
            message = {"role": "assistant", "content": completion.text}
            choice = {"index": 0, "message": message, "finish_reason": _reason(completion)}
            heading = _heading(prompt.request, "chat.completion")
            answers.append(heading | {"choices": [choice], "usage": _usage(prompt, completion)})
        return answers

    def stream(self, prepared: Any, parameters: Parameters) -> Iterator[Any]:
        pieces = self.pieces(prepared, parameters)
        if prepared.request is None:
            yield from plain_events(pieces)
            return
        heading, role = _heading(prepared.request, "chat.completion.chunk"), {"role": "assistant"}
        for piece in pieces:
            delta, role = role | {"content": piece.text}, {}
            choice = {"index": 0, "delta": delta, "finish_reason": _reason(piece)}
            yield heading | {"choices": [choice]}
        if (prepared.request.get("stream_options") or {}).get("include_usage"):
            yield heading | {"choices": [], "usage": _usage(prepared, piece)}
        yield "[DONE]"

    def for_handler(self) -> Any:
        return transformers.pipeline(
            "text-generation", model=self.model, tokenizer=self.tokenizer, device=self.model.device
        )

    def _render(self, conversation: Conversation) -> str:
        if not self.tokenizer.chat_template:
            raise Refusal('This model has no chat template. Send {"inputs": "..."}.')
        if not conversation.messages:
            raise Refusal("'messages' is empty.")
        messages = [_message(each, n) for n, each in enumerate(conversation.messages, 1)]
        arguments = {
            **(conversation.request.get("chat_template_kwargs") or {}),
            "tools": conversation.request.get("tools") or None,
        }
        if taken := arguments.keys() & _NOT_FOR_TEMPLATES:
            raise Refusal(f"'chat_template_kwargs' may not have {min(taken)!r}.")
        render = functools.partial(
            self.tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False
        )
        try:
            try:
                return text_of(render(list(map(_with_parsed_calls, messages)), **arguments))
            except TypeError:  # A few templates take a call's arguments only as JSON in a string.
                return text_of(render(messages, **arguments))
        except (TemplateError, TypeError, ValueError) as error:
            raise Refusal(f"The model's chat template refuses these messages: {error}") from None


def _message(given: Any, number: int) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise Refusal(f"Message {number}: expected a role and content, but got {shown(given)}.")
    content = given.get("content", "" if given.get("tool_calls") else None)
    if isinstance(content, list):
        parts: list[Any] = [
            part.get("text") if isinstance(part, dict) else None for part in content
        ]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else content
    if not isinstance(content, str) and not (content is None and given.get("tool_calls")):
        raise Refusal(f"Message {number}: expected text as its content, but got {shown(content)}.")
    role = "system" if given["role"] == "developer" else given["role"]
    filled = {key: value for key, value in given.items() if value is not None}
    return filled | {"role": role, "content": content or ""}


def _with_parsed_calls(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send a call's arguments as JSON in a string, and templates want objects."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return message


def _heading(request: dict[str, Any], kind: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": request.get("model") or "model",
    }


def _reason(completion: Completion) -> str | None:
    return "length" if completion.reason == "time" else completion.reason


def _usage(prompt: Prompt, completion: Completion) -> dict[str, int]:
    return {
        "prompt_tokens": len(prompt.ids),
        "completion_tokens": completion.tokens,
        "total_tokens": len(prompt.ids) + completion.tokens,
    }
