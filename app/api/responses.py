"""`/v1/responses`, without stored state."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

from pydantic import Field

from nybble.app.api.blocks import Block, BlocksReply, TranslatedBody, call_message, function_tool, one_conversation
from nybble.app.api.bodies import MOST_TOOLS, Json, Many
from nybble.app.api.chatting import NO_CONTENT
from nybble.app.api.errors import Refusal
from nybble.app.hosting.served import ServedModel
from nybble.errors import RequestError
from nybble.models.messages import text_of

# A custom tool takes free text. The model sees a function with one parameter.
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# The type of a block's part, which also names the events that carry it.
TEXTS = {"content": "output_text", "reasoning": "reasoning_text"}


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
    temperature: float | None = None
    top_p: float | None = None
    tools: Many[Json] = Field([], max_length=MOST_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field({})
    reasoning: Json = Field({})
    metadata: Json = Field({})

    @cached_property
    def functions(self) -> dict[str, Json]:
        """By the name that the model sees. Tools that OpenAI runs itself, such as web_search, are not offered."""
        found = []
        for tool in self.tools:
            if tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
                found += [each | {"namespace": tool.get("name")} for each in tool["tools"] if isinstance(each, dict)]
            elif tool.get("type") in ("function", "custom", None):
                found.append(tool)
        if not all(isinstance(each.get("name"), str) for each in found):
            raise RequestError("Each function in tools needs a name, beside its type.", "tools")
        return {_flat_name(each): each for each in found}

    def chat_fields(self) -> Json:
        self.refuse(
            "previous_response_id", "conversation", "prompt", advice=" It stores nothing: send all of the input."
        )
        self.refuse("background", "top_logprobs")
        items: list[Json] = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        turns = [message for message in map(_message, items) if message]
        form = self.text.get("format")
        return {
            "messages": one_conversation([*system, *turns]),
            "max_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": [
                function_tool(name, tool, FREE_TEXT if tool.get("type") == "custom" else tool.get("parameters"))
                for name, tool in self.functions.items()
            ],
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": form.get("type"), "json_schema": form} if isinstance(form, dict) else form,
            "reasoning_effort": self.reasoning.get("effort"),
        }


class ResponsesReply(BlocksReply):
    BODY, ID_PREFIX = ResponsesBody, "resp_"

    def __init__(self, model: ServedModel, body: ResponsesBody) -> None:
        super().__init__(model, body)
        self._body, self._output, self._numbers = body, list[Json](), count()

    def written(self, events: Iterable[Json]) -> str:
        return super().written(event | {"sequence_number": next(self._numbers)} for event in events)

    def begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind in TEXTS:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind in TEXTS:
            yield self._event(block, "content_part.added", part=_part(block))

    def extend(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind in TEXTS:
            yield self._event(block, f"{TEXTS[block.kind]}.delta", delta=text)
        elif not self._is_custom(block):
            yield self._event(block, "function_call_arguments.delta", delta=text)

    def close(self, block: Block, is_cut: bool) -> Iterator[Json]:
        self._output.append(item := self._item(block, "incomplete" if is_cut else "completed"))
        if block.kind in TEXTS:
            yield self._event(block, f"{TEXTS[block.kind]}.done", text=block.text)
            yield self._event(block, "content_part.done", part=_part(block))
        elif self._is_custom(block):
            yield self._event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._event(block, "custom_tool_call_input.done", input=item["input"])
        else:
            yield self._event(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def closing(self, refusal: Refusal | None) -> str:
        response = self.whole()
        if refusal:
            response |= {
                "status": "failed",
                "error": {"code": refusal.code or "server_error", "message": refusal.message},
            }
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
            return self._response("incomplete") | {
                "incomplete_details": {"reason": "max_output_tokens"},
                "usage": usage,
            }
        return self._response("completed") | {"usage": usage}

    def _response(self, status: str) -> Json:
        params, echoed = self.jobs[0].params, ResponsesBody.model_fields.keys() - {"input", "stream"}
        return {
            **self._body.model_dump(include=echoed),
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": status,
            "output": self._output[:],
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _item(self, block: Block, status: str) -> Json:
        head: Json = {"id": _item_id(block), "status": status}
        if block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return head | {"type": "message", "role": "assistant", "content": [_part(block)]}
        tool: Json = self._body.functions.get(block.name) or {"name": block.name}
        head["call_id"] = f"call_{block.key}"
        head |= {key: tool[key] for key in ("name", "namespace") if key in tool}
        if self._is_custom(block):
            return head | {"type": "custom_tool_call", "input": _free_text(block.text)}
        return head | {"type": "function_call", "arguments": block.text}

    def _event(self, block: Block, kind: str, **more: Any) -> Json:
        event = {"type": f"response.{kind}", "item_id": _item_id(block), "output_index": block.index, **more}
        return (
            event
            | ({"content_index": 0} if block.kind in TEXTS else {})
            | ({"logprobs": []} if "output_text" in kind else {})
        )

    def _is_custom(self, block: Block) -> bool:
        return self._body.functions.get(block.name, {}).get("type") == "custom"


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "content": "msg_", "call": "fc_"}[block.kind] + block.key


def _part(block: Block) -> Json:
    return {"type": TEXTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "content" else {})


def _free_text(arguments: str) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(text := json.loads(arguments, strict=False)["input"], str):
            return text
    return arguments


def _flat_name(tool: Json) -> Any:
    namespace = tool.get("namespace")
    return f"{str(namespace).removesuffix('__')}__{tool.get('name')}" if namespace else tool.get("name")


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if isinstance(choice.get("tools"), list):
        return {"allowed_tools": {"mode": choice.get("mode", "auto"), "tools": [*map(_tool_choice, choice["tools"])]}}
    return {"function": {"name": _flat_name(choice)}}


def _message(item: Json) -> Json | None:
    match kind := item.get("type") or "message":
        case "message" if item.get("role") == "user" and item.get("content") is None:
            raise RequestError(NO_CONTENT, "input")
        case "message" if item.get("role") in ("system", "developer", "user", "assistant"):
            return {
                "role": item["role"].replace("developer", "system"),
                "content": text_of(item.get("content"), "input"),
            }
        case "message":
            raise RequestError("A message's role must be system, developer, user or assistant.", "input")
        case "reasoning":
            text = text_of(item.get("content") or item.get("summary"), "input")
            return {"role": "assistant", "reasoning_content": text} if text else None
        case "function_call":
            return call_message(item.get("call_id"), _flat_name(item), item.get("arguments"))
        case "custom_tool_call":
            return call_message(item.get("call_id"), _flat_name(item), {"input": item.get("input")})
        case "function_call_output" | "custom_tool_call_output":
            return {
                "role": "tool",
                "tool_call_id": item.get("call_id"),
                "content": text_of(item.get("output"), "input"),
            }
        case "web_search_call":  # from another server's turn, and it holds no results
            return None
    raise RequestError(f"This server does not take input items of type {str(kind)[:200]!r}.", "input")
