"""What Responses and Messages share: a chat under other names, whose answer is a row of blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from nybble.app.api.bodies import UNSUPPORTED, Body, ChatBody, Json, Named
from nybble.app.api.chatting import prepare_chat
from nybble.app.api.parsing import validate
from nybble.app.api.reply import Answer, Reply, compact, new_id
from nybble.app.hosting.served import ServedModel
from nybble.engine.outputs import Update
from nybble.errors import RequestError

# A chat's fields that either API lacks, and that clients send as extras. The chat refuses the unsupported ones.
PASSED_ON = {*Body.model_fields, *UNSUPPORTED, "chat_template_kwargs", "reasoning_effort"}
PASSED_ON -= {"n", "stream_options", "prompt_logprobs"}
ONLY_IN_CHAT = " This route has no place for it. Use /v1/chat/completions."


class TranslatedBody(Named):
    FIELD_NAMES: ClassVar[dict[str, str]]  # a chat's, and this API's for the same
    stream: bool = False

    def chat_fields(self) -> Json:
        raise NotImplementedError

    def as_chat(self) -> ChatBody:
        self.refuse(
            "logprobs", "prompt_logprobs", *["n"] * ((self.model_extra or {}).get("n") != 1), advice=ONLY_IN_CHAT
        )
        extras = {key: value for key, value in (self.model_extra or {}).items() if key in PASSED_ON}
        own = {key: value for key, value in self.chat_fields().items() if value is not None}
        return validate(ChatBody, extras | own)


@dataclass
class Block:
    kind: str  # reasoning, content or call
    index: int
    key: str  # for its ids
    name: str = ""  # of the function
    text: str = ""


class BlocksReply(Reply):
    def __init__(self, model: ServedModel, body: TranslatedBody) -> None:
        try:
            chat = prepare_chat(model, body.as_chat())
        except RequestError as error:
            error.param = body.FIELD_NAMES.get(error.param or "", error.param)
            raise
        super().__init__(model, [chat.job], body.stream, body.FIELD_NAMES.get(chat.grammar_param, chat.grammar_param))
        self.answer, self.blocks, self.has_begun = Answer(chat.expected), list[Block](), False
        self.stop_reason: int | str | None = None

    def advance(self, job: int, update: Update) -> Iterator[Json]:
        if not self.has_begun:  # only now is it known what the prefix cache had
            yield from self.begin()
        self.has_begun, self.stop_reason, blocks = True, update.stop_reason, self.blocks
        for kind, text in self.answer.read(update):
            if kind != "arguments" and (kind == "call" or not blocks or blocks[-1].kind != kind):
                yield from self.close(blocks[-1], False) if blocks else ()
                blocks.append(Block(kind, len(blocks), new_id(""), text if kind == "call" else ""))
                yield from self.open(blocks[-1])
            if kind != "call":
                blocks[-1].text += text
                yield from self.extend(blocks[-1], text)
        if update.finish_reason:
            if not blocks:  # clients read the first block without looking
                blocks.append(Block("content", 0, new_id("")))
                yield from self.open(blocks[-1])
            yield from self.close(blocks[-1], update.finish_reason == "length")

    def written(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {event['type']}\ndata: {compact(event)}\n\n" for event in events)

    def begin(self) -> Iterable[Json]:
        raise NotImplementedError

    def open(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def extend(self, block: Block, text: str) -> Iterable[Json]:
        raise NotImplementedError

    def close(self, block: Block, is_cut: bool) -> Iterable[Json]:
        raise NotImplementedError


def one_conversation(messages: Iterable[Json]) -> list[Json]:
    """Most templates take one system message, at the start, and roles that alternate."""
    joined: list[Json] = []
    for message in messages:
        last = joined[-1] if joined else {}
        if message["role"] == "system" and last.get("role") not in (None, "system"):
            message = message | {"role": "user"}
        if message["role"] != last.get("role") or message["role"] == "tool":
            joined.append(message)
            continue
        for key in ("content", "reasoning_content"):
            if text := "\n\n".join(filter(None, [last.get(key), message.get(key)])):
                last[key] = text
        last.setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
    return joined


def call_message(call_id: object, name: object, arguments: object) -> Json:
    return {"role": "assistant", "tool_calls": [{"id": call_id, "function": {"name": name, "arguments": arguments}}]}


def function_tool(name: object, tool: Json, parameters: object) -> Json:
    function = {"name": name, "description": tool.get("description"), "parameters": parameters}
    return {"type": "function", "function": function | {"strict": tool.get("strict") or None}}
