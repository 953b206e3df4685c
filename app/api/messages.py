"""`/v1/messages`, Anthropic's API."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from nybble.app.api.blocks import Block, BlocksReply, TranslatedBody, call_message, function_tool, one_conversation
from nybble.app.api.bodies import MOST_TOOLS, Json, Lenient, Many
from nybble.app.api.errors import Refusal
from nybble.app.hosting.served import ServedModel
from nybble.errors import RequestError
from nybble.models.messages import text_of

# Claude Code starts its system prompt with this, different in each request: no prefix would ever be cached.
BILLING_BLOCK = "x-anthropic-billing-header"
DELTAS = {"content": ("text", "text"), "reasoning": ("thinking", "thinking"), "call": ("input_json", "partial_json")}


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Json]


class ToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesBody(TranslatedBody):
    FIELD_NAMES: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config",
        "reasoning_effort": "output_config",
    }
    messages: Many[Turn] = Field(min_length=1)
    system: str | Many[Json] = ""
    max_tokens: int | None = None
    stop_sequences: Many[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: Many[Json] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Json = Field({})
    output_config: Json = Field({})
    output_format: Json | None = None

    @property
    def marks_cache(self) -> bool:
        contents = [self.system, self.tools, *(turn.content for turn in self.messages)]
        blocks = [self.model_extra or {}, *(each for some in contents if isinstance(some, list) for each in some)]
        return any(block.get("cache_control") for block in blocks)

    def chat_fields(self) -> Json:
        self.refuse("mcp_servers", "container")
        blocks = [each for each in _blocks(self.system) if not str(each.get("text")).startswith(BILLING_BLOCK)]
        system = [{"role": "system", "content": text}] if (text := text_of(blocks, "system")) else []
        turns = [_message(turn.role, block) for turn in self.messages for block in _blocks(turn.content)]
        messages, choice = one_conversation([*system, *turns]), self.tool_choice
        form, thinking = self.output_config.get("format") or self.output_format, self.thinking.get("type")
        thinks, options = thinking not in (None, "disabled"), (self.model_extra or {}).get("chat_template_kwargs", {})
        # Tools that Anthropic defines itself, such as web search, come with no schema and are not offered.
        tools = [each for each in self.tools if each.get("type") in ("custom", None)]
        return self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}) | {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"),
            "stop": self.stop_sequences,
            "tools": [function_tool(each.get("name"), each, each.get("input_schema")) for each in tools],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": {"type": form.get("type"), "json_schema": form} if isinstance(form, dict) else form,
            "reasoning_effort": "none" if thinking == "disabled" else self.output_config.get("effort"),
            "chat_template_kwargs": {"enable_thinking": True} | options
            if thinks and isinstance(options, dict)
            else None,
        }


class MessagesReply(BlocksReply):
    BODY, ID_PREFIX = MessagesBody, "msg_"

    def __init__(self, model: ServedModel, body: MessagesBody) -> None:
        super().__init__(model, body)
        self._marks_cache = body.marks_cache

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole() | {"stop_reason": None}}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def extend(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: text}}

    def close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self, refusal: Refusal | None) -> str:
        if refusal:
            return self.written([refusal.for_anthropic()])
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self.written([delta, {"type": "message_stop"}])

    def whole(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model.name}
        return {**head, "content": [*map(_content, self.blocks)], **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
        if self.answer.finish_reason == "stop" and isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        return {"stop_reason": reasons.get(self.answer.finish_reason or "", "end_turn"), "stop_sequence": None}

    def _usage(self) -> Json:
        """The three input counts add up to the prompt. A client that asks for no caching reads only the first."""
        num_cached = self.num_cached * self._marks_cache
        return {
            "input_tokens": self.num_prompt_tokens - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_generated,
        }


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content or ""}] if isinstance(content, str) or not content else content


def _message(role: str, block: Json) -> Json:
    match block.get("type"):
        case "tool_use":
            return call_message(block.get("id"), block.get("name"), block.get("input"))
        case "tool_result":
            text = "Error: " * (block.get("is_error") is True) + text_of(block.get("content"), "messages")
            return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
        case "thinking" | "redacted_thinking":
            if not isinstance(thought := block.get("thinking", ""), str):
                raise RequestError("A thinking block must hold text.", "messages")
            return {"role": role, "reasoning_content": thought or None}
    return {"role": role, "content": text_of([block], "messages")}


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": _input(block.text)}


def _input(arguments: str) -> Any:
    """Of a call that was cut short, the members that are whole, as Anthropic's client makes of a stream."""
    with suppress(ValueError):
        if isinstance(members := from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False), dict):
            return members
    return {"unparsed_arguments": arguments}
