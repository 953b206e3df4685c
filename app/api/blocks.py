"""What Responses and Messages share: a chat under other names, whose answer is a row of blocks."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from pydantic import Field
from pydantic_core import from_json

from nybble.app.api.chat import Answer, prepare_chat, renaming_params
from nybble.app.api.chat_utils import Content, joined, question_start, read_content, with_images
from nybble.app.api.protocol import (
    ALIASES,
    MAX_TOOLS,
    UNSUPPORTED,
    ChatBody,
    GenerationBody,
    Json,
    Many,
    RequestBody,
    unsupported,
)
from nybble.app.api.reply import Reply, compact, new_id
from nybble.app.api.validation import validate
from nybble.app.hosting.served import ServedModel
from nybble.engine.outputs import Update

G = TypeVar("G", bound=GenerationBody)
# A chat's fields that either API lacks, and that clients send as extras. The chat refuses the unsupported ones.
PASSED_ON = {
    *(GenerationBody.model_fields.keys() - {"stream_options"}),
    *UNSUPPORTED,
    *ALIASES,
    *("cache_salt", "echo", "add_special_tokens"),
    *("chat_template_kwargs", "documents", "add_generation_prompt", "continue_final_message"),
    *("reasoning_effort", "reasoning", "thinking", "think", "enable_thinking", "thinking_token_budget"),
}
ONLY_IN_CHAT = "This route has no place for it. Use /v1/chat/completions."


class TranslatedBody(RequestBody):
    FIELD_NAMES: ClassVar[dict[str, str]]  # a chat's, and this API's for the same
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    tools: Many[Json] = Field([], max_length=MAX_TOOLS)
    metadata: Json = Field({})

    def chat_fields(self) -> Json:
        raise NotImplementedError

    def as_chat(self) -> ChatBody:
        return self.translated(ChatBody, self.chat_fields())

    def translated(self, kind: type[G], fields: Json) -> G:
        self.refuse("logprobs", "top_logprobs", advice=ONLY_IN_CHAT)
        extras = {key: value for key, value in (self.model_extra or {}).items() if key in PASSED_ON}
        own = {"temperature": self.temperature, "top_p": self.top_p} | fields
        body = validate(kind, extras | {key: value for key, value in own.items() if value is not None})
        if body.n not in (None, 1):
            raise unsupported("n", advice=ONLY_IN_CHAT)
        if body.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", advice=ONLY_IN_CHAT)
        return body


@dataclass
class ContentBlock:
    kind: str  # reasoning, content or call
    index: int
    key: str  # for its ids
    name: str = ""  # of the function
    text: str = ""


class BlocksReply(Reply):
    def __init__(self, model: ServedModel, body: TranslatedBody) -> None:
        with renaming_params(body.FIELD_NAMES):
            chat = prepare_chat(model, with_images(model, body.as_chat()))
        grammar_param = body.FIELD_NAMES.get(chat.grammar_param, chat.grammar_param)
        super().__init__(model, [chat.request], body.stream, grammar_param)
        self.answer = Answer(chat)
        self.blocks: list[ContentBlock] = []
        self.has_begun = False
        self.stop_reason: int | str | None = None

    def advance(self, request_index: int, update: Update) -> Iterator[Json]:
        if not self.has_begun:  # only now is it known what the prefix cache had
            yield from self.begin()
            self.has_begun = True
        self.stop_reason = update.stop_reason
        blocks = self.blocks
        for kind, text in self.answer.read(update):
            if kind != "arguments" and (kind == "call" or not blocks or blocks[-1].kind != kind):
                if blocks:
                    yield from self.close(blocks[-1], is_cut=False)
                blocks.append(ContentBlock(kind, len(blocks), new_id(""), text if kind == "call" else ""))
                yield from self.open(blocks[-1])
            if kind != "call":
                blocks[-1].text += text
                yield from self.extend(blocks[-1], text)
        if update.finish_reason:
            if not blocks:  # clients read the first block without looking
                blocks.append(ContentBlock("content", 0, new_id("")))
                yield from self.open(blocks[-1])
            yield from self.close(blocks[-1], self.answer.finish_reason == "length")

    def written(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {event['type']}\ndata: {compact(event)}\n\n" for event in events)

    def begin(self) -> Iterable[Json]:
        raise NotImplementedError

    def open(self, block: ContentBlock) -> Iterable[Json]:
        raise NotImplementedError

    def extend(self, block: ContentBlock, text: str) -> Iterable[Json]:
        raise NotImplementedError

    def close(self, block: ContentBlock, is_cut: bool) -> Iterable[Json]:
        raise NotImplementedError


def one_conversation(instructions: Content | None, messages: list[Json], param: str) -> list[Json]:
    """Most templates take one system message, at the start, and roles that alternate."""
    if instructions:
        messages = [{"role": "system", "content": instructions}, *messages]
    start = question_start([message["role"] for message in messages])
    turns: list[tuple[str, list[Json]]] = []
    for index, message in enumerate(messages):
        role = message["role"]
        last_role = turns[-1][0] if turns else None
        if role == "system" and last_role not in (None, "system"):
            role = "user"
        if role != last_role or role == "tool":
            turns.append((role, []))
        turns[-1][1].append(message | {"content": read_content(message.get("content"), param, index >= start)})
    return [_joined(role, pieces) for role, pieces in turns]


def _joined(role: str, pieces: list[Json]) -> Json:
    content, reasoning = (
        joined([piece[key] for piece in pieces if piece.get(key)], "\n\n") for key in ("content", "reasoning_content")
    )
    calls = [call for piece in pieces for call in piece.get("tool_calls", ())]
    optional = {"reasoning_content": reasoning, "tool_calls": calls, "tool_call_id": pieces[0].get("tool_call_id")}
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def result_message(call_id: object, content: Content) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def call_message(call_id: object, name: object, arguments: object) -> Json:
    return {"role": "assistant", "tool_calls": [{"id": call_id, "function": {"name": name, "arguments": arguments}}]}


def function_tool(name: object, tool: Json, parameters: object) -> Json:
    function = {"name": name, "description": tool.get("description"), "parameters": parameters}
    return {"type": "function", "function": function | {"strict": tool.get("strict") or None}}


def response_format(given: object) -> object:
    """Both APIs put the schema beside the type, where a chat nests it."""
    return {"type": given.get("type"), "json_schema": given} if isinstance(given, dict) else given


def whole_members(arguments: str) -> Json:
    """Of a call that was cut short, the members that are whole, as Anthropic's client makes of a stream."""
    with suppress(ValueError):
        members = from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False)
        if isinstance(members, dict):
            json.dumps(members, allow_nan=False)  # 1e999 is read as infinity
            return members
    return {"unparsed_arguments": arguments}
