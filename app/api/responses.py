"""`/v1/responses`, OpenAI's Responses API, without stored state."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

from pydantic import Field

from nybble.app.api.blocks import (
    ONLY_IN_CHAT,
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
from nybble.app.api.chat import NO_CONTENT
from nybble.app.api.chat_utils import Content, as_json, content_text, read_content
from nybble.app.api.client_tools import OPENAI_TOOLS, TEXT, object_schema
from nybble.app.api.errors import ApiError
from nybble.app.api.protocol import MAX_TOOLS, Json, Many, unsupported
from nybble.app.hosting.served import ServedModel
from nybble.errors import RequestError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
FREE_TEXT = object_schema(["input"], input=TEXT)  # what the model sees of a custom tool
# The member of a call that holds its arguments, for tools that are not functions.
ARGUMENTS_KEYS = {"local_shell": "action", "shell": "action", "apply_patch": "operation", "tool_search": "arguments"}
OTHER_CALLS = ("computer_call", "clock_call", "video_metadata_call", "video_read_call")
# From a turn that OpenAI answered. Each holds both a call and, under these keys, its result.
HOSTED_CALLS = {
    "web_search_call": "results",
    "file_search_call": "results",
    "code_interpreter_call": "outputs",
    "mcp_call": "output",
}
BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "caller", "pending_safety_checks")
LOGPROBS = "message.output_text.logprobs"
NOT_ECHOED = {"input", "stream", "include", "prompt_cache_options"}
# The type of a block's part, which also names the events that carry it.
TEXTS = {"content": "output_text", "reasoning": "reasoning_text"}


def messages_of(item: Json) -> list[Json]:
    """A user's content stays in parts, since what becomes of its media depends on what follows."""
    kind = str(item.get("type") or ("item_reference" if item.keys() == {"id"} else "message"))
    call_id = item.get("call_id") or item.get("id")
    tool_type = kind.removesuffix("_output").removesuffix("_call")
    match kind:
        case "message":
            return [_message(item)]
        case "reasoning":
            text = content_text(item.get("content") or item.get("summary"), "input")
            return [{"role": "assistant", "reasoning_content": text}] if text else []
        case "function_call":
            return [call_message(call_id, flat_name(item), item.get("arguments"))]
        case "custom_tool_call":
            return [call_message(call_id, flat_name(item), {"input": item.get("input")})]
        case "function_call_output" | "custom_tool_call_output":
            return [result_message(call_id, read_content(item.get("output"), "input"))]
        case "tool_search_output":
            names = ", ".join(map(flat_name, functions_in(item.get("tools"))))
            return [result_message(call_id, f"These tools are available: {names or 'none'}.")]
        case "current_time_reminder":
            return [{"role": "system", "content": f"The time is {item.get('current_time')}."}]
        case "additional_tools" | "configuration_update":  # they change the request's fields
            return []
        case "image_generation_call":
            return (
                [{"role": "assistant", "content": [{"type": "image", "image": item.get("result")}]}]
                if item.get("result")
                else []
            )
    if kind in HOSTED_CALLS:
        result = item.get(HOSTED_CALLS[kind]) or item.get("error")
        call = call_message(call_id, tool_type, _members(item, HOSTED_CALLS[kind], "error"))
        return [call, result_message(call_id, as_json(result))] if result else []
    if tool_type in ARGUMENTS_KEYS and kind.endswith("_call"):
        return [call_message(call_id, tool_type, item.get(ARGUMENTS_KEYS[tool_type]))]
    if kind in OTHER_CALLS:
        return [call_message(call_id, tool_type, _members(item))]
    if kind.endswith("_call_output") and (tool_type in ARGUMENTS_KEYS or f"{tool_type}_call" in OTHER_CALLS):
        return [result_message(call_id, _output(item))]
    raise unsupported(f"input items of type {kind!r}", "input")


def offered_functions(tools: list[Json], items: list[Json]) -> dict[str, Json]:
    """By the name that the model sees, after every item that changes them."""
    offered = _by_name(tools)
    known = dict(offered)
    for item in items:
        match item:
            case {"type": "additional_tools" | "tool_search_output"}:
                added = _by_name(item.get("tools"))
            case {"type": "configuration_update", "tools": dict(change)}:
                if change.get("replace") is not None:
                    offered = {}
                for reference in _objects(change.get("remove") or []):
                    for name in _referred(reference, offered):
                        del offered[name]
                added = {}
                for entry in _objects(change.get("replace") or change.get("add") or []):
                    if "definition" in entry:
                        added |= _by_name([entry["definition"]])
                    else:
                        added |= _referred(entry.get("reference"), known)
            case _:
                continue
        offered |= added
        known |= added
        if len(known) > MAX_TOOLS:
            raise RequestError(f"A request may have up to {MAX_TOOLS} tools.", "input")
    return offered


def functions_in(tools: object) -> Iterator[Json]:
    """Each with a name, a description and parameters. It keeps its type, which says how its calls are sent back."""
    for tool in _objects(tools):
        kind = str(tool.get("type") or "function")
        if kind == "namespace":
            yield from _namespace(tool)
        elif kind in ("function", "custom"):
            if not isinstance(tool.get("name"), str):
                raise RequestError("Each function in tools needs a name, beside its type.", "tools")
            yield _custom(tool) if kind == "custom" else tool
        elif kind in OPENAI_TOOLS and _runs_in_client(tool):
            given = {key: tool[key] for key in ("description", "parameters") if tool.get(key)}
            yield {"type": kind, "name": kind, **OPENAI_TOOLS[kind]._asdict(), **given}
        # Codex offers web search in every request. A search for tools has nothing to find, since all are listed.
        elif not kind.startswith(("web_search", "tool_search")):
            raise unsupported(f"tools of type {kind!r}", "tools")


def flat_name(tool: Json) -> Any:
    namespace = tool.get("namespace")
    return f"{str(namespace).removesuffix('__')}__{tool.get('name')}" if namespace else tool.get("name")


def _objects(tools: object) -> list[Json]:
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RequestError("tools must be a list of objects.", "tools")
    return tools


def _by_name(tools: object) -> dict[str, Json]:
    return {flat_name(function): function for function in functions_in(tools)}


def _referred(reference: object, functions: dict[str, Json]) -> dict[str, Json]:
    match reference:
        case {"type": "namespace", "name": space}:
            return {name: function for name, function in functions.items() if function.get("namespace") == space}
        case dict():
            name = str(flat_name(reference) or reference.get("type"))
            return {name: functions[name]} if name in functions else {}
    raise RequestError("Each change to the tools needs a definition or a reference.", "input")


def _namespace(namespace: Json) -> Iterator[Json]:
    about = namespace.get("description")
    for function in functions_in(namespace.get("tools")):
        description = "\n\n".join(str(text) for text in (about, function.get("description")) if text)
        yield function | {"namespace": namespace.get("name"), "description": description or None}
        about = None  # once is enough


def _custom(tool: Json) -> Json:
    match tool.get("format"):
        case {"syntax": syntax, "definition": definition}:
            rule = f"The input must match this {syntax} grammar:\n{definition}"
            tool = tool | {"description": f"{tool.get('description') or ''}\n\n{rule}".lstrip()}
    return tool | {"parameters": FREE_TEXT}


def _runs_in_client(tool: Json) -> bool:
    match tool:
        case {"type": "tool_search"}:
            return tool.get("execution") == "client"
        case {"environment": {"type": place}}:
            return place == "local"
    return True


def _message(item: Json) -> Json:
    role, content = ROLES.get(str(item.get("role"))), item.get("content")
    if role is None:
        raise RequestError("A message's role must be system, developer, user or assistant.", "input")
    if role == "user" and content is None:
        raise RequestError(NO_CONTENT, "input")
    return {"role": role, "content": content}


def _members(item: Json, *others: str) -> Json:
    return {key: value for key, value in item.items() if key not in (*BOOKKEEPING, *others) and value is not None}


def _output(item: Json) -> Content:
    output = item.get("output")
    if item["type"] == "computer_call_output":
        return read_content([output], "input")
    if item["type"] == "video_read_call_output" and isinstance(output, dict):
        return content_text([{"type": "input_video"}], "input")
    text = "" if output is None else as_json(output)
    return f"Error: {text}" if item.get("status") == "failed" else text


class ResponsesBody(TranslatedBody):
    FIELD_NAMES: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text",
        "reasoning_effort": "reasoning",
    }
    input: str | Many[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field({})
    reasoning: Json = Field({})
    include: Many[str] = Field([])
    prompt_cache_options: Json = Field({})

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @cached_property
    def functions(self) -> dict[str, Json]:
        return offered_functions(self.tools, self.items)

    def updated(self, name: str) -> Json:
        """The field `text` or `reasoning`, after every item that changes it."""
        updates = [item.get(name) for item in self.items if item.get("type") == "configuration_update"]
        layers = [layer for layer in (getattr(self, name), *updates) if isinstance(layer, dict)]
        return {key: value for layer in layers for key, value in layer.items() if value is not None}

    def echo(self) -> Json:
        """The fields that the response repeats."""
        fields = {name: getattr(self, name) for name in ResponsesBody.model_fields if name not in NOT_ECHOED}
        for name, value in fields.items():
            try:
                json.dumps(value, allow_nan=False)
            except ValueError:
                raise RequestError(f"{name} holds NaN or an infinite number, which JSON lacks.", name) from None
        return fields

    def chat_fields(self) -> Json:
        advice = "It stores nothing: send all of the input."
        self.refuse("previous_response_id", "conversation", "prompt", advice=advice)
        self.refuse("background")
        text, reasoning = self.updated("text"), self.updated("reasoning")
        if LOGPROBS in self.include:
            raise unsupported(f"{LOGPROBS} in include", "include", ONLY_IN_CHAT)
        if self.prompt_cache_options.get("prewarm"):
            raise unsupported("prompt_cache_options.prewarm")
        if reasoning.get("mode", "standard") != "standard":
            raise unsupported("reasoning.mode")
        if text.get("verbosity", "medium") != "medium":
            raise unsupported("text.verbosity")
        turns = [message for item in self.items for message in messages_of(item)]
        return {
            "messages": one_conversation(self.instructions, turns, "input"),
            "max_tokens": self.max_output_tokens,
            "tools": [function_tool(name, tool, tool.get("parameters")) for name, tool in self.functions.items()],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": response_format(text.get("format")),
            "reasoning": reasoning,
        }


class ResponsesReply(BlocksReply):
    BODY = ResponsesBody
    ID_PREFIX = "resp_"

    def __init__(self, model: ServedModel, body: ResponsesBody) -> None:
        super().__init__(model, body)
        self._functions = body.functions
        self._echo = body.echo()
        self._output: list[Json] = []
        self._numbers = count()

    def written(self, events: Iterable[Json]) -> str:
        return super().written(event | {"sequence_number": next(self._numbers)} for event in events)

    def begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}

    def open(self, block: ContentBlock) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind in TEXTS:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind in TEXTS:
            yield self._event(block, "content_part.added", part=_part(block))

    def extend(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if block.kind in TEXTS:
            yield self._event(block, f"{TEXTS[block.kind]}.delta", delta=text)
        elif self._tool_type(block) == "function":
            yield self._event(block, "function_call_arguments.delta", delta=text)

    def close(self, block: ContentBlock, is_cut: bool) -> Iterator[Json]:
        item = self._item(block, "incomplete" if is_cut else "completed")
        self._output.append(item)
        if block.kind in TEXTS:
            yield self._event(block, f"{TEXTS[block.kind]}.done", text=block.text)
            yield self._event(block, "content_part.done", part=_part(block))
        elif item["type"] == "custom_tool_call":
            yield self._event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._event(block, "custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._event(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def closing(self, error: ApiError | None) -> str:
        response = self.whole()
        if error:
            response["status"] = "failed"
            response["error"] = {"code": error.code or "server_error", "message": error.message}
        last = {"type": f"response.{response['status']}", "response": response}
        return self.written([*(() if self.has_begun else self.begin()), last])

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.num_cached, "cache_write_tokens": 0},
            "output_tokens": self.num_generated,
            "output_tokens_details": {"reasoning_tokens": self.answer.num_reasoning_tokens},
            "total_tokens": self.num_prompt_tokens + self.num_generated,
        }
        if self.answer.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete") | {"incomplete_details": details, "usage": usage}
        return self._response("completed") | {"usage": usage}

    def _response(self, status: str) -> Json:
        return {
            **self._echo,
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": status,
            "output": self._output[:],
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _item(self, block: ContentBlock, status: str) -> Json:
        head: Json = {"id": _item_id(block), "status": status}
        if block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return head | {"type": "message", "role": "assistant", "content": [_part(block)]}
        tool: Json = self._functions.get(block.name) or {"name": block.name}
        head["call_id"] = f"call_{block.key}"
        kind = self._tool_type(block)
        if kind in OPENAI_TOOLS:
            return head | _client_call(kind, block.text)
        head |= {key: tool[key] for key in ("name", "namespace") if key in tool}
        if kind == "custom":
            return head | {"type": "custom_tool_call", "input": _free_text(block.text)}
        return head | {"type": "function_call", "arguments": block.text}

    def _event(self, block: ContentBlock, kind: str, **more: Any) -> Json:
        event = {"type": f"response.{kind}", "item_id": _item_id(block), "output_index": block.index, **more}
        if block.kind in TEXTS:
            event["content_index"] = 0
        if "output_text" in kind:
            event["logprobs"] = []
        return event

    def _tool_type(self, block: ContentBlock) -> str:
        return self._functions.get(block.name, {}).get("type") or "function"


def _item_id(block: ContentBlock) -> str:
    return {"reasoning": "rs_", "content": "msg_", "call": "fc_"}[block.kind] + block.key


def _part(block: ContentBlock) -> Json:
    return {"type": TEXTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "content" else {})


def _free_text(arguments: str) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(text := json.loads(arguments, strict=False)["input"], str):
            return text
    return arguments


def _client_call(kind: str, arguments: str) -> Json:
    members = whole_members(arguments)
    if kind == "local_shell":
        members = {"env": {}, **members, "type": "exec"}
    call = {"type": f"{kind}_call", ARGUMENTS_KEYS[kind]: members}
    return call | {"execution": "client"} if kind == "tool_search" else call


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if isinstance(choice.get("tools"), list):
        return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": [*map(_tool_choice, choice["tools"])]}}
    return {"function": {"name": flat_name(choice) or choice.get("type")}}
