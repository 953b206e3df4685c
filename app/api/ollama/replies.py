"""`/api/chat` and `/api/generate`: replies that are one JSON object, or a stream of them with one on each line."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from nybble.app.api.blocks import whole_members
from nybble.app.api.chat import Answer, PreparedChat
from nybble.app.api.errors import ApiError
from nybble.app.api.lazy_json import json_pieces
from nybble.app.api.logprobs import TokenDecoder, packed
from nybble.app.api.ollama.prompts import prepare_messages, prepare_prompt
from nybble.app.api.ollama.protocol import OllamaBody, OllamaChatBody, OllamaGenerateBody
from nybble.app.api.protocol import Json
from nybble.app.api.reply import Reply, compact, new_id
from nybble.app.chat.parts import Part
from nybble.app.hosting.served import ServedModel
from nybble.engine.outputs import Choice, Update

NDJSON = "application/x-ndjson"


def timestamp(moment: datetime | None = None) -> str:
    return (moment or datetime.now(UTC)).isoformat().replace("+00:00", "Z")


def json_lines(objects: Iterable[Json]) -> str:
    return "".join(f"{''.join(json_pieces(value, compact))}\n" for value in objects)


class OllamaReply(Reply):
    ID_PREFIX = ""
    MEDIA_TYPE = NDJSON

    def __init__(self, model: ServedModel, body: OllamaBody, chat: PreparedChat, loaded_ns: int) -> None:
        super().__init__(model, [chat.request], body.stream, chat.grammar_param)
        self._name = body.model or model.name
        self._answer = Answer(chat)
        self._parts: list[Part] = []  # and the choices: those that have not been sent
        self._choices: list[Choice] = []
        self._received_ns, self._loaded_ns = body.received_ns, loaded_ns
        self._first_token_ns = 0

    @classmethod
    def said(cls, content: str = "", thinking: str = "") -> Json:
        raise NotImplementedError

    @classmethod
    def line(cls, name: str, said: Json, done_reason: str | None = None) -> Json:
        ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
        return {"model": name, "created_at": timestamp(), **said, **ending}

    @classmethod
    def empty(cls, name: str, reason: str) -> Json:
        """For a request that only loads or unloads the model."""
        return cls.line(name, cls.said(), reason)

    def advance(self, request_index: int, update: Update) -> Iterator[Json]:
        self._first_token_ns = self._first_token_ns or time.perf_counter_ns()
        self._parts += self.read(update)
        if self.params.logprobs is not None:
            self._choices += packed(self.written_choices(update))
        if self.is_streamed and (self._parts or self._choices):
            yield self._take()

    def read(self, update: Update) -> list[Part]:
        return self._answer.read(update)

    def written_choices(self, update: Update) -> Sequence[Choice]:
        """Less the token that ended the answer."""
        has_ended = update.finish_reason == "stop" and not isinstance(update.stop_reason, str)
        end_token_ids = {*self.model.info.end_token_ids, update.stop_reason}
        if has_ended and update.choices and update.choices[-1].token_id in end_token_ids:
            return update.choices[:-1]
        return update.choices

    def written(self, events: Iterable[Json]) -> str:
        return json_lines(events)

    def heartbeat(self) -> str:
        return self.written([self.line(self._name, self.said())])

    def closing(self, error: ApiError | None) -> str:
        return self.written([error.for_ollama() if error else self.whole()])

    def whole(self) -> Json:
        """In a stream, only what is left: the last line."""
        end_ns = time.perf_counter_ns()
        return self._take("length" if self._answer.finish_reason == "length" else "stop") | {
            "total_duration": end_ns - self._received_ns,
            "load_duration": self._loaded_ns - self._received_ns,
            "prompt_eval_count": self.num_prompt_tokens,
            "prompt_eval_duration": self._first_token_ns - self._loaded_ns,
            "eval_count": self.num_generated,
            "eval_duration": end_ns - self._first_token_ns,
        }

    def _take(self, done_reason: str | None = None) -> Json:
        content = "".join([text for kind, text in self._parts if kind == "content"])
        thinking = "".join([text for kind, text in self._parts if kind == "reasoning"])
        line = self.line(self._name, self.said(content, thinking), done_reason)
        if self._choices:
            line["logprobs"] = TokenDecoder(self.model).for_chat(self._choices)["content"]
        self._parts, self._choices = [], []
        return line


class OllamaChatReply(OllamaReply):
    BODY = OllamaChatBody

    def __init__(self, model: ServedModel, body: OllamaChatBody) -> None:
        loaded_ns = time.perf_counter_ns()
        chat, self._num_dropped = prepare_messages(model, body)
        super().__init__(model, body, chat, loaded_ns)
        self._calls: list[tuple[str, list[str]]] = []  # each function's name, and the pieces of its arguments

    @classmethod
    def said(cls, content: str = "", thinking: str = "") -> Json:
        return {"message": {"role": "assistant", "content": content} | ({"thinking": thinking} if thinking else {})}

    def advance(self, request_index: int, update: Update) -> Iterator[Json]:
        yield from super().advance(request_index, update)
        if self.is_streamed and update.finish_reason and self._calls:
            yield self._with_calls(self._take())

    def read(self, update: Update) -> list[Part]:
        """Clients run any call that they get. So calls wait for the end, and become text if one is damaged."""
        parts = []
        for part in super().read(update):
            if part.kind == "call":
                self._calls.append((part.text, []))
            elif part.kind == "arguments":
                self._calls[-1][1].append(part.text)
            else:
                parts.append(part)
        if update.finish_reason and not self._answer.are_calls_whole:
            parts += [Part("content", f"\n{name}({''.join(pieces)}") for name, pieces in self._calls]
            self._calls = []
        return parts

    def whole(self) -> Json:
        dropped = {"num_dropped_messages": self._num_dropped} if self._num_dropped else {}
        return self._with_calls(super().whole()) | dropped

    def _with_calls(self, line: Json) -> Json:
        for index, (name, pieces) in enumerate(self._calls):
            function = {"index": index, "name": name, "arguments": whole_members("".join(pieces))}
            line["message"].setdefault("tool_calls", []).append({"id": new_id("call_"), "function": function})
        self._calls = []
        return line


class OllamaGenerateReply(OllamaReply):
    BODY = OllamaGenerateBody

    def __init__(self, model: ServedModel, body: OllamaGenerateBody) -> None:
        loaded_ns = time.perf_counter_ns()
        super().__init__(model, body, prepare_prompt(model, body), loaded_ns)
        self._is_raw = body.raw
        self._token_ids: list[int] = []
        self._text_length = 0
        self._stop_reason: int | str | None = None

    @classmethod
    def said(cls, content: str = "", thinking: str = "") -> Json:
        return {"response": content} | ({"thinking": thinking} if thinking else {})

    def read(self, update: Update) -> list[Part]:
        self._token_ids += [choice.token_id for choice in self.written_choices(update)]
        self._text_length += len(update.text)
        self._stop_reason = update.stop_reason
        return super().read(update)

    def whole(self) -> Json:
        return super().whole() | ({} if self._is_raw else {"context": self.requests[0].prompt + self._answer_tokens()})

    def _answer_tokens(self) -> list[int]:
        """Less those of a stop string, which the client never saw."""
        token_ids = self._token_ids
        if not isinstance(self._stop_reason, str):
            return token_ids

        def text_length(index: int) -> int:
            return len(self.model.tokenizer.decode_showing(self.requests[0].shown_token_ids, token_ids[: index + 1]))

        return token_ids[: bisect_right(range(len(token_ids)), self._text_length, key=text_length)]
