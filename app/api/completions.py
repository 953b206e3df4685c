"""`/v1/completions` and `/v1/chat/completions`: replies that are a list of choices."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from nybble.app.api.chat import Answer, prepare_chat
from nybble.app.api.chat_utils import with_plain_messages
from nybble.app.api.errors import ApiError
from nybble.app.api.lazy_json import json_pieces, lazy_list
from nybble.app.api.logprobs import TokenDecoder, packed
from nybble.app.api.protocol import ChatBody, CompletionBody, GenerationBody, Json
from nybble.app.api.reply import Reply, compact, new_id
from nybble.app.chat.parts import Part
from nybble.app.hosting.requests import EngineRequest
from nybble.app.hosting.served import ServedModel
from nybble.engine.outputs import Choice, Update

MAX_TOKENS_AT_ONCE = 2048  # the choices of a larger reply are written one by one


@dataclass
class Unsent:
    """What one choice has gained since its last chunk."""

    parts: list[Part] = field(default_factory=list)
    tokens: list[Choice] = field(default_factory=list)  # of a chat, those of its content, if it has logprobs
    is_first: bool = True
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class ChoicesReply(Reply):
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, model: ServedModel, body: GenerationBody, requests: Sequence[EngineRequest], grammar_param: str
    ) -> None:
        super().__init__(model, requests, body.stream, grammar_param)
        self._options = body.stream_options
        self._shows_prompt_logprobs = body.prompt_logprobs is not None
        self.decoder = TokenDecoder(model)
        self.prompt_choices: dict[int, Sequence[Choice]] = {}
        self._unsent = defaultdict[int, Unsent](Unsent)

    def advance(self, request_index: int, update: Update) -> Iterator[Json]:
        if update.prompt_choices is not None:
            self.prompt_choices[request_index] = packed(update.prompt_choices)
        index = request_index * self.params.n + update.index
        unsent = self._unsent[index]
        parts, tokens, unsent.finish_reason = self.read(index, update)
        unsent.parts += parts
        unsent.tokens += tokens if self.is_streamed else packed(tokens)
        unsent.stop_reason = update.stop_reason
        if self.is_streamed:
            usage = {"usage": self.usage()} if self._options.continuous_usage_stats else {}
            yield self._object(self.CHUNK_OBJECT, [self._choice(index)]) | usage
            self._unsent[index] = Unsent(is_first=False)

    def written(self, events: Iterable[Json]) -> str:
        return "".join(f"data: {''.join(json_pieces(event, compact))}\n\n" for event in events)

    def closing(self, error: ApiError | None) -> str:
        events = []
        if error:
            events.append(error.for_openai())
        elif self._options.include_usage:
            events.append(self._object(self.CHUNK_OBJECT, []) | {"usage": self.usage()})
        return self.written(events) + "data: [DONE]\n\n"

    def whole(self) -> Json:
        num_tokens = self.num_generated + sum(map(len, self.prompt_choices.values())) * self.params.n
        at_once = 1 if num_tokens > MAX_TOKENS_AT_ONCE else len(self._unsent)
        choices = lazy_list(sorted(self._unsent), lambda indexes: [*map(self._choice, indexes)], at_once)
        return self._object(self.WHOLE_OBJECT, choices) | {"usage": self.usage()}

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_generated,
            "total_tokens": self.num_prompt_tokens + self.num_generated,
            "prompt_tokens_details": {"cached_tokens": self.num_cached},
        }

    def read(self, index: int, update: Update) -> tuple[list[Part], Sequence[Choice], str | None]:
        return [Part("content", update.text)], update.choices, update.finish_reason

    def content(self, index: int, unsent: Unsent) -> Json:
        raise NotImplementedError

    def _object(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model.name, "choices": choices}

    def _choice(self, index: int) -> Json:
        unsent = self._unsent[index]
        content = self.content(index, unsent)
        if unsent.is_first and self._shows_prompt_logprobs:
            content["prompt_logprobs"] = self.decoder.for_prompt(self.prompt_choices[index // self.params.n])
        if not self.model.has_tokenizer:  # there is no text, so this is the answer
            content["token_ids"] = [choice.token_id for choice in unsent.tokens]
        return {"index": index, **content, "finish_reason": unsent.finish_reason, "stop_reason": unsent.stop_reason}


class CompletionReply(ChoicesReply):
    BODY = CompletionBody
    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody) -> None:
        param, structured = body.structured_output()
        settings = body.settings() | {"structured_outputs": structured}
        settings = model.with_infill_stops(settings) if body.suffix else settings
        prompts = body.prompts()
        encoded = (prompt_tokens(model, body, prompt) for prompt in prompts)
        super().__init__(model, body, model.prepare_many(encoded, settings, body.cache_salt), param)
        self._echoes = [self._echo(prompt) for prompt in prompts] if body.echo else None
        self._offsets = Counter[int]()

    def content(self, index: int, unsent: Unsent) -> Json:
        request_index = index // self.params.n
        echo = self._echoes[request_index] if self._echoes and unsent.is_first else None
        text = (echo or "") + "".join([part.text for part in unsent.parts])
        if self.params.logprobs is None:
            return {"text": text, "logprobs": None}
        prompt = self.requests[request_index].prompt
        unscored = [] if echo is None else prompt[:1]
        choices = unsent.tokens if echo is None else [*self.prompt_choices[request_index], *unsent.tokens]
        if echo:  # the tokenizer may have put a BOS or a space before it, which the text does not have
            self._offsets[index] = len(echo) - self.decoder.num_characters(prompt)
        logprobs, self._offsets[index] = self.decoder.for_completion(unscored, choices, self._offsets[index])
        return {"text": text, "logprobs": logprobs}

    def _echo(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return self.model.tokenizer.decode(prompt, skip_special_tokens=False) if self.model.has_tokenizer else ""


class ChatReply(ChoicesReply):
    BODY = ChatBody
    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT, CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        chat = prepare_chat(model, with_plain_messages(model, body))
        super().__init__(model, body, [chat.request], chat.grammar_param)
        self._answers = [Answer(chat) for _ in range(self.params.n)]
        self._num_calls = Counter[int]()

    def usage(self) -> Json:
        num_reasoning = sum([answer.num_reasoning_tokens for answer in self._answers])
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": num_reasoning}}

    def read(self, index: int, update: Update) -> tuple[list[Part], Sequence[Choice], str | None]:
        answer = self._answers[index]
        return answer.read(update), answer.content_choices, answer.finish_reason

    def content(self, index: int, unsent: Unsent) -> Json:
        # The role goes with the first token. Sent earlier, it would be taken for the time to first token.
        message: Json = {"role": "assistant"} if unsent.is_first else {}
        message["content"] = "".join([text for kind, text in unsent.parts if kind == "content"])
        if reasoning := "".join([text for kind, text in unsent.parts if kind == "reasoning"]):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # clients read one or the other
        if calls := self._calls(index, unsent.parts):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        logprobs = None if self.params.logprobs is None else self.decoder.for_chat(unsent.tokens)
        return {"delta" if self.is_streamed else "message": message, "logprobs": logprobs}

    def _calls(self, index: int, parts: list[Part]) -> list[Json]:
        calls = defaultdict[int, Json](lambda: {"function": {"arguments": ""}})
        for kind, text in parts:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls[self._num_calls[index]] = {"id": new_id("call_"), "type": "function", "function": function}
                self._num_calls[index] += 1
            elif kind == "arguments":
                calls[self._num_calls[index] - 1]["function"]["arguments"] += text
        return [{"index": position, **call} if self.is_streamed else call for position, call in calls.items()]


def prompt_tokens(model: ServedModel, body: CompletionBody, prompt: str | list[int], max_tokens: int = 0) -> list[int]:
    if body.suffix:
        return model.encode_infill(prompt, body.suffix, body.add_special_tokens, max_tokens)
    if isinstance(prompt, str):
        return model.encode(prompt, body.add_special_tokens, max_tokens) if prompt else []
    return prompt
