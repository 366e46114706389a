"""Recognises a row of data by its keys, and brings it into one form. This imports no framework."""

import ast
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainshed.contract.errors import JobError

from ..shared.tables import Row

Message = dict[str, Any]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("prompt", "instruction", "question", "input")
_ANSWER_KEYS = ("completion", "output", "response", "answer")
_CONTEXT_KEYS = ("input", "context")
KEYS = (*_CONVERSATION_KEYS, *_QUESTION_KEYS, *_ANSWER_KEYS, "chosen", "rejected", "text")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words}


@dataclass(frozen=True)
class Plain:
    """Text that goes through no chat template. For pretraining, the prompt is empty."""

    prompt: str
    answers: tuple[str, ...]
    """One, or the chosen and the rejected."""


@dataclass(frozen=True)
class Chat:
    """The assistant's turns in `answers` are learned, and none in `prompt`."""

    prompt: list[Message]
    answers: tuple[list[Message], ...]
    tools: list[Any] = field(default_factory=list)
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_tools(self) -> bool:
        messages = itertools.chain(self.prompt, *self.answers)
        return bool(self.tools) or any("tool_calls" in m or m["role"] == "tool" for m in messages)


Record = Plain | Chat


def recognise(row: Row, text_key: str | None = None) -> Record:
    """`text_key` names a column of plain text, whatever else the row has."""
    values = {key: value for key, value in row.values.items() if value is not None}
    try:
        # The tokenizer's own complaint about half a surrogate pair names no row.
        json.dumps(values, ensure_ascii=False, default=repr).encode()
        return _recognise(values, text_key)
    except UnicodeEncodeError:
        raise JobError(f"{row.place}: it has half of an escaped Unicode character.") from None
    except (ValueError, RecursionError) as error:
        raise JobError(f"{row.place}: {error}.") from None


def shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _recognise(values: dict[str, Any], text_key: str | None) -> Record:
    if text_key:
        return Plain("", (_text(values, text_key),))
    if "chosen" in values or "rejected" in values:
        return _preference(values)
    if key := _first_key(values, _CONVERSATION_KEYS):
        return _chat(values, [], _messages(values, key))
    question, answer = _first_key(values, _QUESTION_KEYS), _first_key(values, _ANSWER_KEYS)
    if question and answer:
        return _completion(values, question, answer)
    if "text" in values:
        return Plain("", (_text(values, "text"),))
    raise ValueError(
        f"it has values for {', '.join(list(values)[:12]) or 'no key'}. Expected messages, prompt "
        "and completion, instruction and output, question and answer, chosen and rejected, or "
        "text. For plain text under another key, set dataset_text_field"
    )


def _completion(values: dict[str, Any], question: str, answer: str) -> Record:
    if str(values.get("label")).lower() == "false":
        raise ValueError("its label marks the answer as a bad one. Leave such rows out")
    is_plain = not any(_has_messages(values, key) for key in (question, answer))
    if (question, answer) == ("prompt", "completion") and is_plain and not values.get("system"):
        return Plain(_text(values, question), (_text(values, answer),))
    return _chat(values, _question(values, question), _turns(values, answer, "assistant"))


def _preference(values: dict[str, Any]) -> Record:
    key = _first_key(values, (*_QUESTION_KEYS, *_CONVERSATION_KEYS))
    is_plain = not any(_has_messages(values, each) for each in ("prompt", "chosen", "rejected"))
    if key in (None, "prompt") and is_plain and not values.get("system"):
        texts = [_text(values, "chosen"), _text(values, "rejected")]
        if key:
            return Plain(_text(values, key), tuple(texts))
        shared = shared_start(*texts).removesuffix(" ")
        return Plain(shared, tuple(text.removeprefix(shared) for text in texts))
    chosen, rejected = (_turns(values, each, "assistant") for each in ("chosen", "rejected"))
    prompt: list[Message] = []
    # Some sets give the prompt, and repeat it at the start of both answers.
    if key and chosen[0]["role"] == "assistant":
        prompt = _question(values, key)
    while len(chosen) > 1 and len(rejected) > 1 and chosen[0] == rejected[0]:
        prompt.append(chosen.pop(0))
        rejected.pop(0)
    if not prompt:
        raise ValueError("it has no prompt, and chosen and rejected do not begin alike")
    return _chat(values, prompt, chosen, rejected)


def _question(values: dict[str, Any], key: str) -> list[Message]:
    """With Alpaca's input, and the earlier turns that LLaMA-Factory adds to that format."""
    if _has_messages(values, key):
        return _messages(values, key)
    keys = [key, *(other for other in _CONTEXT_KEYS if other != key and other in values)]
    text = "\n\n".join(filter(str.strip, (_text(values, each) for each in keys)))
    history = _structure(values.get("history") or [])
    if not isinstance(history, list) or not all(map(_is_pair_of_texts, history)):
        raise ValueError("history must be a list of pairs, each a question and its answer")
    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return [*messages, {"role": "user", "content": text}]


def _chat(values: dict[str, Any], prompt: list[Message], *answers: list[Message]) -> Chat:
    opening = prompt or answers[0]
    system = _content(values.get("system") or values.get("system_prompt"))
    if system.strip() and opening[0]["role"] != "system":
        opening.insert(0, {"role": "system", "content": system})
    tools = _without_nulls(_structure(values.get("tools") or values.get("functions") or []))
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("tools must be a list of JSON objects")
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]
    arguments = _without_nulls(_structure(values.get("chat_template_kwargs") or {}))
    if not isinstance(arguments, dict):
        raise ValueError("chat_template_kwargs must be a JSON object")
    return Chat(prompt, answers, tools, arguments)


def _turns(values: dict[str, Any], key: str, role: str) -> list[Message]:
    if _has_messages(values, key):
        return _messages(values, key)
    return [{"role": role, "content": _text(values, key)}]


def _has_messages(values: dict[str, Any], key: str) -> bool:
    """A text that happens to be JSON, as an answer may be, stays a text."""
    value = values.get(key)
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    parsed = _structure(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else None
    return isinstance(first, dict) and (
        {"role", "content"} <= {*first} or {"from", "value"} <= {*first}
    )


def _messages(values: dict[str, Any], key: str) -> list[Message]:
    given = _structure(values[key])
    given = [given] if isinstance(given, dict) else given
    if not isinstance(given, list) or not given:
        raise ValueError(f"{key} must be a list of messages, but is {str(given)[:40]!r}")
    messages = []
    for number, each in enumerate(given, 1):
        try:
            messages.append(_message(each))
        except ValueError as error:
            raise ValueError(f"message {number} of {key} {error}") from None
    return messages


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError(f"is not a JSON object, but {str(given)[:40]!r}")
    # Parquet gives every message the keys of all the others.
    message = {key: value for key, value in given.items() if value is not None}
    word = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if word not in _ROLE_OF:
        raise ValueError(f"has the role {word!r}. Expected system, user, assistant or tool")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if not calls and not {"content", "value"} & {*given}:
        raise ValueError("has no content")
    content = message.pop("content" if "content" in message else "value", None)
    if word == "function_call":
        calls, content = content, None
    if _ROLE_OF[word] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message |= {"role": _ROLE_OF[word], "content": _content(content)}
    if calls:
        calls = _structure(calls)
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _call(given: Any) -> dict[str, Any]:
    """As transformers' templates take it. OpenAI's files have the arguments as JSON in a string."""
    call = _without_nulls(given) if isinstance(given, dict) else {}
    function = call.get("function", call)
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError("has a tool call without a name")
    arguments = _structure(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise ValueError("has a tool call whose arguments are not a JSON object")
    named = {"id": call["id"]} if "id" in call else {}
    function = {"name": function["name"], "arguments": arguments}
    return named | {"type": "function", "function": function}


def _content(given: Any) -> str:
    if isinstance(given, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
            raise ValueError("has a part that is not text")
        return "".join(part["text"] for part in given)
    if isinstance(given, dict):
        raise ValueError("has a JSON object where text belongs")
    return "" if given is None else str(given)


def _text(values: dict[str, Any], key: str) -> str:
    if key not in values:
        raise ValueError(f"it has no {key}")
    if not isinstance(values[key], str | int | float):
        raise ValueError(f"{key} must be text, but is {str(values[key])[:40]!r}")
    return str(values[key])


def _structure(value: Any) -> Any:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_pair_of_texts(value: Any) -> bool:
    return isinstance(value, list) and [type(each) for each in value] == [str, str]


def _first_key(values: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in values), None)
