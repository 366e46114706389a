"""Renders a conversation with the model's chat template, and finds the assistant's turns in it.

Few templates have generation marks, so a turn is what rendering it adds to its prompt.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from trainshed.contract.errors import JobError

from .formats import Chat, Message, shared_start

_TEMPLATES = Path(__file__).with_name("templates")
_PROBE = "probe0text"
_SYSTEM = {"role": "system", "content": _PROBE}
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _PROBE}
_NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THINK, _END_THINK = "<think>", "</think>"


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The start and end of each stretch that is learned."""


class TemplateError(Exception):
    """The template refuses a conversation, or fails on it."""


class Template:
    def __init__(self, tokenizer: Any, source: str | None, stop_tokens: Collection[str]) -> None:
        """`source` replaces the tokenizer's own template."""
        self._tokenizer = tokenizer
        own = source or tokenizer.chat_template
        self._named = dict(own) if isinstance(own, dict) else {"default": own}
        self.is_plain = not self._named.get("default")
        if self.is_plain:
            self._named["default"] = "{{- bos_token }}" * adds_bos(tokenizer) + _read("plain")
        self._source = self._named["default"]
        self._fixed_date = _read("fixed_date")
        self._ending = self._text_after_an_answer()
        marks = self._added_tokens_in(self._ending)
        self._appended = "" if marks else tokenizer.eos_token
        known = [mark for mark in marks if mark in stop_tokens]
        self.end_of_turn: str = (known or marks or [tokenizer.eos_token])[0]
        self._shows_system = self._shows_probe(self._source, [_SYSTEM, _QUESTION])
        self._source_for_tools = self._named.get("tool_use", self._source)
        self.tool_support = self._missing_tool_support()
        """What goes before the template, if it cannot show tools by itself."""
        self._source_for_tools = self.tool_support + self._source_for_tools

    def for_export(self, has_tools: bool) -> str | dict[str, str]:
        """The tuned model must be prompted as it was trained."""
        named = dict(self._named)
        if has_tools:
            named["tool_use" if "tool_use" in named else "default"] = self._source_for_tools
        return named if len(named) > 1 else named["default"]

    def mark(self, chat: Chat, answer: list[Message]) -> list[Marked]:
        """One text, or several if the template rewrites a turn once others follow it.

        Qwen3 drops earlier reasoning, for one. Each turn is then learned as it is generated.
        """
        messages = [*chat.prompt, *answer]
        if messages[0]["role"] == "system" and not self._shows_system:
            raise TemplateError("it takes no system message. Put that text in the user's")
        texts: list[Marked] = []
        # A greeting that opens a conversation answers nothing, so no model generates it.
        for number in range(max(1, len(chat.prompt)), len(messages)):
            if not is_learned(messages[number]):
                continue
            prompt = self._render_part(chat, messages[:number], add_generation_prompt=True)
            text = self._render_part(chat, messages[: number + 1])
            text = self._with_reasoning(messages[number], prompt, text) + self._appended
            spans = [(len(shared_start(prompt, text)), len(text))]
            if texts and text.startswith(texts[-1].text):
                spans = texts.pop().spans + spans
            texts.append(Marked(text, spans))
        return texts

    def _with_reasoning(self, message: Message, prompt: str, text: str) -> str:
        """DeepSeek-R1's template drops it even from the last turn, where it is to be learned."""
        before, is_inline, content = message["content"].rpartition(_END_THINK)
        apart = next((message[key] for key in _REASONING_KEYS if message.get(key)), "")
        reasoning = (before.replace(_THINK, "") if is_inline else str(apart)).strip()
        if reasoning in text or "tool_calls" in message:
            return text
        opening = "" if prompt.rstrip().endswith(_THINK) else f"{_THINK}\n"
        return f"{prompt}{opening}{reasoning}\n{_END_THINK}\n\n{content.strip()}{self._ending}"

    def _render_part(self, chat: Chat, messages: list[Message], **arguments: Any) -> str:
        source = self._source_for_tools if chat.has_tools else self._source
        arguments = {**chat.template_arguments, **arguments, "tools": chat.tools or None}
        return self._render(source, messages, **arguments)

    def _render(self, source: str, messages: list[Message], **arguments: Any) -> str:
        arguments |= {"chat_template": self._fixed_date + source, "tokenize": False}
        try:
            try:
                return str(self._tokenizer.apply_chat_template(messages, **arguments))
            except TypeError:  # DeepSeek's take a call's arguments only as a string.
                messages = list(map(_with_arguments_as_json, messages))
                return str(self._tokenizer.apply_chat_template(messages, **arguments))
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateError(str(error)) from None

    def _text_after_an_answer(self) -> str:
        try:
            text = self._render(self._source, [_QUESTION, _ANSWER])
            if _PROBE not in text:
                raise TemplateError("it leaves the answer out")
        except TemplateError as error:
            raise JobError(
                f"The chat template fails on a question and its answer: {error}.\n"
                "Give another as chat_template_path."
            ) from None
        return text.partition(_PROBE)[2]

    def _added_tokens_in(self, text: str) -> list[str]:
        tokens = sorted(self._tokenizer.get_added_vocab(), key=len, reverse=True)
        pattern = "|".join(re.escape(token) for token in tokens if token.strip())
        return re.findall(pattern, text) if pattern else []

    def _missing_tool_support(self) -> str:
        function = {"name": _PROBE, "description": "A test.", "parameters": _NO_PARAMETERS}
        tools = [{"type": "function", "function": function}]
        call = {"id": "a1b2c3d4e", "function": {"name": _PROBE, "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call | {"type": "function"}]}
        missing = ""
        if not self._shows_probe(self._source_for_tools, [_QUESTION], tools=tools):
            missing += _read("tool_list")
        if not self._shows_probe(self._source_for_tools, [_QUESTION, calling]):
            missing += _read("tool_calls")
        return missing

    def _shows_probe(self, source: str, messages: list[Message], **arguments: Any) -> bool:
        try:
            return _PROBE in self._render(source, messages, **arguments)
        except TemplateError:
            return False


def adds_bos(tokenizer: Any) -> bool:
    """Whether it puts one before a plain text."""
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


def is_learned(message: Message) -> bool:
    """In OpenAI's files, a weight of 0 marks a turn that is only context."""
    says_something = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def _with_arguments_as_json(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _read(name: str) -> str:
    return (_TEMPLATES / f"{name}.jinja").read_text("utf-8")
