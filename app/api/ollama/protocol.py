"""Request bodies in Ollama's shapes, and what they mean in a chat's or a completion's fields."""

import math
import re
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import count
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, StrictBool, StrictFloat, StrictInt, field_validator, model_validator

from nybble.app.api.blocks import PASSED_ON, TranslatedBody
from nybble.app.api.protocol import UNLIMITED, Json, LenientModel, Many, RequestBody
from nybble.app.chat.chat_format import EFFORTS
from nybble.engine.sampling_params import MAX_LOGPROBS
from nybble.errors import RequestError

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
NUMBER = r"\d+(?:\.\d*)?|\.\d+"
DURATION_PART = re.compile(f"({NUMBER})({'|'.join(UNIT_SECONDS)})")
DURATION = re.compile(f"([+-]?)(?:({NUMBER})|(?:{DURATION_PART.pattern})+)")
MAX_DURATION_LENGTH = 64
IMAGE_TAG = "[img]"


def duration_s(given: float | str) -> float:
    """Of seconds, or of a duration as Go writes it: "1h30m". A negative one never ends."""
    if isinstance(given, str) and len(given) <= MAX_DURATION_LENGTH and (match := DURATION.fullmatch(given.strip())):
        parts = [(match[2], "s")] if match[2] else DURATION_PART.findall(given)
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in parts)
        given = -seconds if match[1] == "-" else seconds
    if isinstance(given, str) or math.isnan(given):
        raise RequestError('keep_alive must be seconds, or a duration such as "10m" or "1h30m".', "keep_alive")
    return math.inf if given < 0 else given


def among_text(images: list[Any], content: str | list[Json]) -> str | list[Json]:
    """As in Ollama, each takes the place of the next [img], and the rest go before the text."""
    parts = [{"type": "image", "image": image} for image in images]
    if not parts or isinstance(content, list):
        return [*parts, *content] if isinstance(content, list) else content
    first, *others = content.split(IMAGE_TAG, len(parts))
    placed = [*parts[len(others) :], {"type": "text", "text": first}]
    for image, text in zip(parts, others, strict=False):
        placed += [image, {"type": "text", "text": text}]
    return [part for part in placed if part.get("text") != ""]


class Options(LenientModel):
    """Those under Ollama's own names. The others are a chat's fields, or only say how Ollama loads a model."""

    num_ctx: int | None = None
    num_predict: int | None = None
    top_k: int | None = None
    repeat_penalty: float | None = Field(default=None, ge=1e-3, le=1e3)

    def chat_fields(self) -> Json:
        is_unlimited = self.num_predict is not None and self.num_predict < 0
        own = {
            "max_tokens": UNLIMITED if is_unlimited else self.num_predict,
            "top_k": self.top_k and max(self.top_k, 0),
            "repetition_penalty": self.repeat_penalty,
        }
        extras = {key: value for key, value in (self.model_extra or {}).items() if key in PASSED_ON}
        return extras | {key: value for key, value in own.items() if value is not None}


class OllamaBody(TranslatedBody):
    """What /api/chat and /api/generate share."""

    FIELD_NAMES: ClassVar = {"response_format": "format"}
    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | Json = ""
    think: StrictBool | str | None = None
    keep_alive: StrictFloat | str | None = None
    system: str = ""
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    truncate: bool | None = None
    _received_ns: int = PrivateAttr(default_factory=time.perf_counter_ns)

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, body: Any) -> Any:
        """Open WebUI sends its limit beside the options."""
        if isinstance(body, dict) and "num_predict" in body and isinstance(options := body.get("options") or {}, dict):
            return body | {"options": {"num_predict": body["num_predict"]} | options}
        return body

    @property
    def received_ns(self) -> int:
        return self._received_ns

    @property
    def is_empty(self) -> bool:
        """Such a request only loads or unloads the model."""
        raise NotImplementedError

    def keep_alive_s(self) -> float | None:
        return None if self.keep_alive in (None, "") else duration_s(self.keep_alive)

    def may_truncate(self, context: int) -> bool:
        """Only a client that asks for it, or that chose a context which this one covers, expects to lose messages."""
        if self.truncate is None:
            return 0 < (self.options.num_ctx or 0) <= context
        return self.truncate

    def sampling_fields(self) -> Json:
        self.refuse("_debug_render_only", advice="Use /v1/chat/completions/render.")
        self.refuse("width", "height", "steps", advice="It generates no images.")
        fields = self.options.chat_fields()
        if self.format == "json":
            fields["response_format"] = {"type": "json_object"}
        elif self.format != "":
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": self.format}}
        return fields

    def fields_for(self, messages: list[Json]) -> Json:
        if self.think and self.think not in (True, *EFFORTS):
            raise RequestError(f"think must be true, false, or one of {', '.join(EFFORTS)}.", "think")
        fields = self.sampling_fields() | {"messages": messages, "think": self.think, "logprobs": self.logprobs}
        if self.logprobs:
            fields["top_logprobs"] = self.top_logprobs
        if self.think is False:  # some templates have no switch
            fields["thinking_token_budget"] = 0
        return fields


class OllamaMessage(LenientModel):
    role: str
    content: str | Many[Json] = ""
    thinking: str = ""
    images: Many[Any] = Field([])
    tool_calls: Many[Json] = Field([])
    tool_name: str | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @field_validator("role")
    @classmethod
    def _lower(cls, role: str) -> str:
        return role.lower()

    def for_chat(self) -> Json:
        content = among_text(self.images, self.content)
        optional = {
            "reasoning_content": self.thinking,
            "tool_calls": [dict(call) for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.tool_name or self.name,
        }
        return {"role": self.role, "content": content} | {key: value for key, value in optional.items() if value}


class OllamaChatBody(OllamaBody):
    messages: Many[OllamaMessage] = Field([])
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages and not (self.model_extra or {}).get("prompt")

    def chat_fields(self) -> Json:
        if not self.messages:
            self.refuse("prompt", advice="A chat takes messages. A prompt goes to /api/generate.")
        self.refuse("images", advice="In a chat, each message has its own images.")
        messages = _with_thoughts_joined(self.messages)
        if self.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        _match_results(messages)
        return self.fields_for(messages) | {
            "continue_final_message": messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    template: str = ""
    raw: bool = False
    context: Many[StrictInt] = Field([])
    images: Many[Any] = Field([])

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images or (self.model_extra or {}).get("messages"))

    def sampling_fields(self) -> Json:
        self.refuse("messages", advice="They go to /api/chat.")
        if self.tools:
            raise RequestError("tools need a chat. Use /api/chat.", "tools")
        if self.raw and (self.system or self.template or self.context):
            raise RequestError("A raw prompt is sent as it is. Leave out system, template and context.", "raw")
        return super().sampling_fields()


class OllamaModelBody(RequestBody):
    """Names a model to show, pull or delete."""

    name: str = ""  # what older clients send
    stream: bool = True
    verbose: bool = False

    def model_name(self) -> str:
        if not (name := self.model or self.name):
            raise RequestError("model is required.", "model")
        return name


def _with_thoughts_joined(given: Sequence[OllamaMessage]) -> list[Json]:
    """Continue sends reasoning as a message of its own, before the answer that it led to."""
    messages: list[Json] = []
    thought = None
    for message in given:
        if message.role == "thinking":
            thought = message.content
            continue
        is_its_answer = thought and isinstance(thought, str) and message.role == "assistant"
        messages.append(({"reasoning_content": thought} if is_its_answer else {}) | message.for_chat())
        thought = None
    if not messages:
        raise RequestError("The messages hold no content.", "messages")
    return messages


def _match_results(messages: list[Json]) -> None:
    """Gives each call an id, and each result the id and the name of its call: found by id, by name, or by order."""
    numbers = count()
    unanswered: dict[str, str] = {}  # each function's name, by its call's id
    waiting = defaultdict[str | None, deque[str]](deque)  # ids, by the function's name. None has them all
    for message in messages:
        if message["role"] == "assistant":
            unanswered.clear()
            waiting.clear()
        for call in message.get("tool_calls", ()):
            if not isinstance(call.get("id"), str) or not call["id"] or call["id"] in unanswered:
                call["id"] = f"call_{next(numbers)}"
            function = call.get("function")
            unanswered[call["id"]] = name = str(function.get("name") if isinstance(function, dict) else None)
            waiting[name].append(call["id"])
            waiting[None].append(call["id"])
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            for call_ids in (waiting[message.get("name")], waiting[None]):
                while call_ids and call_id not in unanswered:
                    call_id = call_ids.popleft()
            if call_id in unanswered:
                message |= {"tool_call_id": call_id, "name": unanswered.pop(call_id)}
