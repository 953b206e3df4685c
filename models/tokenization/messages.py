"""A message as clients send it, in the form that chat templates expect."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from nybble.errors import RequestError

Message = Mapping[str, Any]
# An image's place in a message: a word that no template changes, and that no client can know. It reaches no prompt.
MARK_PREFIX = f"Image{secrets.token_hex(12)}x"
IMAGE_MARK = re.compile(rf"{MARK_PREFIX}(\d+)x")


class JoinedText(str):
    """Content that came as a list of parts. Some templates join those in a way of their own."""

    parts: Sequence[str]

    @classmethod
    def of(cls, parts: Sequence[str]) -> "JoinedText":
        """A line break goes between texts, and not beside an image."""
        gaps = ["" if any(MARK_PREFIX in part for part in pair) else "\n" for pair in pairwise(parts)]
        text = cls("".join([gap + part for gap, part in zip(["", *gaps], parts, strict=False)]))
        text.parts = parts
        return text


class Thought(str):
    """A part of a system message that goes within the reasoning tags. Mistral's show a model how to reason so."""


def is_thinking(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def image_mark(index: int) -> str:
    return f"{MARK_PREFIX}{index}x"


def parts_with_images(content: str) -> list[dict[str, str]]:
    """As transformers' templates take them."""
    parts = []
    for text in content.parts if isinstance(content, JoinedText) else [content]:
        for index, piece in enumerate(IMAGE_MARK.split(text)):  # every second piece is a mark's number
            if piece:
                parts.append({"type": "image"} if index % 2 else {"type": "text", "text": piece})
    return parts


def normalize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if isinstance(messages, str | Mapping) or not messages:
        raise RequestError("messages must be a list with at least one message.", "messages")
    return [_normalize_message(message) for message in messages]


def _normalize_message(message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a role and its content.", "messages")
    normalized = {key: value for key, value in message.items() if value is not None}
    normalized["role"] = "system" if message["role"] == "developer" else message["role"]
    if isinstance(normalized.get("reasoning"), str):
        normalized.setdefault("reasoning_content", normalized["reasoning"])
    content = message.get("content")
    if message["role"] == "assistant" and isinstance(content, list) and any(map(is_thinking, content)):
        normalized.setdefault("reasoning_content", "\n".join(map(_thought_of, filter(is_thinking, content))))
        content = [part for part in content if not is_thinking(part)]
    normalized["content"] = _text_of(content, may_think=normalized["role"] == "system")
    if calls := normalized.pop("tool_calls", None):  # templates take even an empty list for a call
        if not isinstance(calls, list):
            raise RequestError("A message's tool_calls must be a list.", "messages")
        normalized["tool_calls"] = [*map(_normalize_call, calls)]
    return normalized


def _text_of(content: object, may_think: bool = False) -> str:
    """Of text, a list of text parts, or null."""
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise RequestError("A message's content must be text, or a list of text parts.", "messages")
    return JoinedText.of([_thought_of(part) if may_think and is_thinking(part) else _said(part) for part in content])


def _said(part: object) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise RequestError(f"This model takes only text, not a content part of type {kind!r}.", "messages")
    return str(text)


def _thought_of(part: Mapping[str, Any]) -> Thought:
    """Text in vLLM's form, and a list of text parts in that of Mistral's API."""
    if part.get("closed") is False or part.get("thinking") is None:
        raise RequestError("A thinking part must be closed, and have its text in `thinking`.", "messages")
    return Thought(_text_of(part["thinking"]))


def _normalize_call(call: object) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("Each tool call must have a function with a name.", "messages")
    named = {"name": function["name"], "arguments": _arguments(function.get("arguments"))}
    return {**{key: value for key, value in call.items() if value is not None}, "type": "function", "function": named}


def _arguments(given: object) -> Mapping[str, Any]:
    """As an object, or a template would quote them twice. A call that was cut short must not end the conversation."""
    if isinstance(given, str):
        try:
            given = json.loads(given, strict=False) if given.strip() else None
        except (ValueError, RecursionError):
            return {"unparsed_arguments": given}
    if given is None:
        return {}
    return given if isinstance(given, Mapping) else {"unparsed_arguments": given}
