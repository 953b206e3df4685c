"""A chat, as every API runs it: from its body to an engine request, and from updates to the parts of an answer."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from nybble.app.api.protocol import ChatBody, check_schema_size
from nybble.app.chat.output_parser import OutputParser
from nybble.app.chat.parts import Expected, Part
from nybble.app.chat.reasoning import reasoning_budget
from nybble.app.chat.request import ChatRequest, guides_calls, render_request
from nybble.app.chat.structured_outputs import guided
from nybble.app.hosting.requests import EngineRequest, for_output_parser
from nybble.app.hosting.served import ServedModel
from nybble.engine.detokenizer import Detokenizer
from nybble.engine.outputs import Choice, Update
from nybble.errors import RequestError
from nybble.models.tokenization.tokenizer import Tokenizer

NO_CONTENT = "A user's message needs content."


class PreparedChat(NamedTuple):
    request: EngineRequest
    expected: Expected
    grammar_param: str  # the field to blame if the grammar does not compile
    tokenizer: Tokenizer


class ContentTokens:
    """Which of an answer's tokens are its content, and not reasoning, markup, a call or its end."""

    def __init__(self, tokenizer: Tokenizer, request: EngineRequest) -> None:
        self._stream = _detokenizer(tokenizer, request)
        self._special_tokens = tokenizer.special_tokens
        self._length = self._num_spans = 0
        self._undecided: deque[tuple[range, Choice]] = deque()

    def take(self, choices: Sequence[Choice], content_spans: Sequence[range]) -> list[Choice]:
        """Given the new tokens and all spans so far, the tokens that have now turned out to be content."""
        for choice in choices:
            self._stream.append(choice.token_id, False)
            start, self._length = self._length, self._length + len(self._stream.take())
            if self._length > start or choice.token_id not in self._special_tokens:
                # A token with no text of its own is a part of the next character.
                self._undecided.append((range(start, max(self._length, start + 1)), choice))
        content = []
        for span in content_spans[self._num_spans :]:
            while self._undecided and self._undecided[0][0].start < span.stop:
                place, choice = self._undecided.popleft()
                if place.stop > span.start:
                    content.append(choice)
        self._num_spans = len(content_spans)
        return content


class Answer:
    """One sequence of a chat, read into its parts."""

    def __init__(self, chat: PreparedChat) -> None:
        self._chat = chat
        self._parser = OutputParser(chat.expected)
        has_logprobs = chat.request.params.logprobs is not None
        self._tokens = ContentTokens(chat.tokenizer, chat.request) if has_logprobs else None
        self.content_choices: list[Choice] = []  # of the content that was read last, if it has logprobs
        self.num_reasoning_tokens = 0
        self.finish_reason: str | None = None

    @property
    def are_calls_whole(self) -> bool:
        return self._parser.parts.are_calls_whole

    def read(self, update: Update) -> list[Part]:
        parser, texts = self._parser, self._token_texts(update)
        parts: list[Part] = []
        for number, text in enumerate(texts, 1):
            was_reasoning = parser.parts.is_reasoning
            found = parser.feed(text, update.finish_reason if number == len(texts) else None)
            has_reasoning = parser.parts.is_reasoning or any(part.kind == "reasoning" for part in found)
            if update.choices and (was_reasoning or has_reasoning):
                self.num_reasoning_tokens += 1
            parts += found
        if self._tokens:
            self.content_choices = self._tokens.take(update.choices, parser.parts.content_spans)
        self.finish_reason = parser.finish_reason(update.finish_reason)
        return parts

    def _token_texts(self, update: Update) -> list[str]:
        """Its text token by token, if only some of them may be reasoning: a beam arrives as one update."""
        if len(update.choices) <= 1 or not self._chat.expected.reasoning:
            return [update.text]
        stream = _detokenizer(self._chat.tokenizer, self._chat.request)
        cuts = [0]
        for choice in update.choices[:-1]:
            stream.append(choice.token_id, False)
            cuts.append(cuts[-1] + len(stream.take()))
        return [update.text[start:end] for start, end in pairwise([*cuts, None])]


def prepare_chat(model: ServedModel, body: ChatBody) -> PreparedChat:
    settings = body.settings()
    param, structured = body.structured_output()
    chat_request, prompt, expected = render_chat(model, body)
    with renaming_params({"prompt": "messages"}):
        request = model.prepare(prompt, settings, body.cache_salt)
    if structured or expected.must_call:
        chat_request.refuse_if_begun(param or "tool_choice")
    if structured or guides_calls(chat_request, expected):
        check_schema_size([tool.parameters for tool in expected.tools.values()], "tools")
        expected, grammar = guided(expected, structured, model.control_tokens)
        request = replace(request, grammar=grammar)
    budget = body.max_reasoning_tokens()
    if budget is not None and budget < min(request.params.max_tokens or model.context, model.context - len(prompt)):
        request = replace(request, budget=reasoning_budget(budget, expected, model.tokenizer))
    request = for_output_parser(request, expected, model.markup_token_ids)
    return PreparedChat(request, expected, param if structured and not expected.must_call else "tools", model.tokenizer)


def render_chat(
    model: ServedModel, body: ChatBody, max_tokens: int | None = None
) -> tuple[ChatRequest, list[int], Expected]:
    if any(message.get("role") == "user" and message.get("content") is None for message in body.messages):
        raise RequestError(NO_CONTENT, "messages")  # or a misspelt key would get the answer to an empty question
    chat = ChatRequest(body.messages, body.template_options(), body.tools, body.tool_choice, body.parallel_tool_calls)
    encode = partial(model.encode, add_special_tokens=False, max_tokens=max_tokens)
    with renaming_params({"prompt": "messages"}):
        return chat, *render_request(model.tokenizer, model.chat_format, chat, encode, model.image_prompts)


def _detokenizer(tokenizer: Tokenizer, request: EngineRequest) -> Detokenizer:
    """It decodes as the engine's does, which tells where each token stands in the text."""
    decode = tokenizer.decoder(request.params.skip_special_tokens, request.shown_token_ids)
    return Detokenizer(decode, request.prompt, (), False, tokenizer.is_byte_level)


@contextmanager
def renaming_params(names: Mapping[str, str]) -> Iterator[None]:
    """An error names the field as the client knows it."""
    try:
        yield
    except RequestError as error:
        error.param = names.get(error.param or "", error.param)
        raise
