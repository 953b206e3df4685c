"""`/v1/messages`, Anthropic's API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

from pydantic import Field

from nybble.app.api.blocks import (
    BlocksReply,
    ContentBlock,
    TranslatedBody,
    call_message,
    function_tool,
    one_conversation,
    response_format,
    result_message,
    whole_members,
)
from nybble.app.api.chat_utils import as_json, content_text, joined, read_content
from nybble.app.api.client_tools import ANTHROPIC_TOOLS
from nybble.app.api.errors import ApiError
from nybble.app.api.protocol import Json, LenientModel, Many, unsupported
from nybble.app.hosting.served import ServedModel
from nybble.errors import RequestError

# What Anthropic's own tools found, in a turn that it answered.
HOSTED_RESULTS = (
    "web_search_tool_result",
    "web_fetch_tool_result",
    "advisor_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
)
TOOL_CHANGES = ("tool_addition", "tool_removal")
RECORDS = ("fallback", "mcp_tool_listing")  # of how an earlier turn was served
# Claude Code starts its system prompt with this, different in each request: no prefix would ever be cached.
BILLING_BLOCK = "x-anthropic-billing-header"
DELTAS = {"content": ("text", "text"), "reasoning": ("thinking", "thinking"), "call": ("input_json", "partial_json")}


class AnthropicMessage(LenientModel):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Json] | None = None
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Json = Field({})

    @property
    def blocks(self) -> list[Json]:
        if self.content is None and self.role != "system":
            raise RequestError("A message needs content.", "messages")
        return [] if self.content is None else blocks_of(self.content)


def blocks_of(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content or ""}] if isinstance(content, str) or not content else content


def messages_of(turns: Sequence[AnthropicMessage]) -> list[Json]:
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages: list[Json] = []
    for index, turn in enumerate(turns):
        if turn.clear_at == "next_user_message" and index < last_user:
            continue
        for block in turn.blocks:
            if block.get("type") == "compaction":
                if block.get("content"):  # a summary, which stands for all that came before
                    messages = [{"role": "user", "content": block["content"]}]
            elif block.get("type") not in (*TOOL_CHANGES, *RECORDS):
                messages.append(_message(turn.role, block))
    return messages


def offered_functions(tools: list[Json], turns: Sequence[AnthropicMessage]) -> list[Json]:
    """After every block that changes them."""
    added: dict[str, Json] = {}
    removed: set[str] = set()
    for change in _tool_changes(block for turn in turns for block in turn.blocks):
        match change:
            case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                added[str(tool.get("name"))] = tool
                removed.discard(str(tool.get("name")))
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                removed.discard(name)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                removed.add(name)
            case _:
                raise unsupported("a tool_addition or tool_removal of anything but a client's tool", "messages")
    current = [*(tool for tool in tools if str(tool.get("name")) not in added), *added.values()]
    # Claude Code offers web search. A search for tools has nothing to find, since all are listed.
    kept = [tool for tool in current if not str(tool.get("type")).startswith(("web_search", "tool_search"))]
    return [_function(tool) for tool in kept if str(tool.get("name")) not in removed]


def _tool_changes(blocks: Iterable[Json]) -> Iterator[object]:
    for block in blocks:
        if block.get("type") in TOOL_CHANGES:
            yield block
        elif isinstance(block.get("tool_changes"), list):
            yield from block["tool_changes"]


def _function(tool: Json) -> Json:
    kind = str(tool.get("type") or "custom")
    if kind == "custom":
        description, parameters = tool.get("description"), tool.get("input_schema")
    elif known := ANTHROPIC_TOOLS.get(kind.rpartition("_")[0]):
        description, parameters = known
    else:
        raise unsupported(f"tools of type {kind!r}", "tools")
    if examples := tool.get("input_examples"):
        description = f"{description or ''}\n\nExamples of its input: {as_json(examples)}".lstrip()
    return function_tool(tool.get("name"), tool | {"description": description}, parameters)


def _message(role: str, block: Json) -> Json:
    match kind := block.get("type"):
        case "tool_use" | "server_tool_use" | "mcp_tool_use":
            return call_message(block.get("id"), block.get("name"), block.get("input"))
        case "tool_result" | "mcp_tool_result":
            result = read_content(block.get("content"), "messages")
            has_failed = block.get("is_error") is True or block.get("status") == "failed"
            return result_message(block.get("tool_use_id"), joined(["Error:", result], " ") if has_failed else result)
        case "thinking" | "redacted_thinking":
            if not isinstance(thought := block.get("thinking", ""), str):
                raise RequestError("A thinking block must hold text.", "messages")
            return {"role": role, "reasoning_content": thought or None}
    if kind in HOSTED_RESULTS:
        return result_message(block.get("tool_use_id"), as_json(_legible(block.get("content"))))
    return {"role": role, "content": [block]}


def _legible(result: object) -> object:
    """Less what only Anthropic can decrypt."""
    if isinstance(result, list):
        return [*map(_legible, result)]
    if not isinstance(result, dict):
        return result
    if result.get("type") == "document":
        return content_text([result], "messages")
    return {key: _legible(value) for key, value in result.items() if not key.startswith("encrypted_")}


class ToolChoice(LenientModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesBody(TranslatedBody):
    FIELD_NAMES: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config",
        "reasoning_effort": "output_config",
        "user": "metadata",
    }
    messages: Many[AnthropicMessage] = Field(min_length=1)
    system: str | Many[Json] = ""
    max_tokens: int | None = None
    stop_sequences: Many[str] | None = None
    top_k: int | None = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: Json = Field({})
    output_config: Json = Field({})
    output_format: Json | None = None

    @property
    def marks_cache(self) -> bool:
        contents = [self.system, self.tools, *(turn.content for turn in self.messages)]
        blocks = [self.model_extra or {}, *(block for some in contents if isinstance(some, list) for block in some)]
        return any(block.get("cache_control") for block in blocks)

    def chat_fields(self) -> Json:
        self.refuse("mcp_servers", "container", "compaction")
        self.refuse("thread", advice="It stores nothing: send all of the messages.")
        if self.output_config.get("task_budget"):
            raise unsupported("output_config.task_budget")
        blocks = [block for block in blocks_of(self.system) if not str(block.get("text")).startswith(BILLING_BLOCK)]
        messages = one_conversation(read_content(blocks, "system"), messages_of(self.messages), "messages")
        if not messages:
            raise RequestError("The messages hold no content.", "messages")
        efforts = [turn.output_config.get("effort") for turn in reversed(self.messages)]
        efforts.append(self.output_config.get("effort"))
        tool_choices = {"any": "required", "tool": {"function": {"name": self.tool_choice.name}}}
        return {
            "max_tokens": self.max_tokens,
            "top_k": self.top_k,
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"),
            "stop": self.stop_sequences,
            "tools": offered_functions(self.tools, self.messages),
            "user": self.metadata.get("user_id"),
            "tool_choice": tool_choices.get(self.tool_choice.type, self.tool_choice.type),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": response_format(self.output_config.get("format") or self.output_format),
            "reasoning_effort": next(filter(None, efforts), None),
            "thinking": self.thinking,
        }


class MessagesReply(BlocksReply):
    BODY = MessagesBody
    ID_PREFIX = "msg_"

    def __init__(self, model: ServedModel, body: MessagesBody) -> None:
        super().__init__(model, body)
        self._marks_cache = body.marks_cache

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole() | {"stop_reason": None}}

    def open(self, block: ContentBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def extend(self, block: ContentBlock, text: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: text}}

    def close(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self, error: ApiError | None) -> str:
        if error:
            return self.written([error.for_anthropic()])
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
        num_cached = self.num_cached if self._marks_cache else 0
        return {
            "input_tokens": self.num_prompt_tokens - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_generated,
        }


def _content(block: ContentBlock) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": whole_members(block.text)}
