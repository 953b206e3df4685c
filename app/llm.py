"""`nybble.LLM`: the engine in the caller's own process. It prepares requests and parses answers as the server does."""

import logging
import operator
import os
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property, lru_cache, partial
from numbers import Integral
from typing import Any

from torch import Tensor

from nybble.app.chat.chat_format import ChatFormat, detect_chat_format
from nybble.app.chat.image_parts import read_images, with_images_read
from nybble.app.chat.image_prompts import ImagePrompts
from nybble.app.chat.output_parser import OutputParser
from nybble.app.chat.parts import Expected
from nybble.app.chat.reasoning import reasoning_budget
from nybble.app.chat.request import ChatRequest, guides_calls, render_request
from nybble.app.chat.structured_outputs import guided
from nybble.app.chat.template_option import read_chat_template
from nybble.app.hosting.pooling import PoolingInputs, PoolingParams
from nybble.app.hosting.requests import EngineRequest, for_output_parser, prepare_requests, submit
from nybble.app.vllm_options.parsers import check_parsers
from nybble.app.vllm_options.translation import PARSERS, translate
from nybble.display import progress_bar
from nybble.engine.engine import Engine
from nybble.engine.grammar_trial import check_grammar
from nybble.engine.lora_request import LoRARequest
from nybble.engine.options import EngineOptions, from_keywords
from nybble.engine.outputs import (
    Collector,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from nybble.engine.pooling.engine import PoolingEngine, start_engine
from nybble.engine.sampling_params import SamplingParams
from nybble.engine.structured import PARAM
from nybble.errors import RequestError
from nybble.models.tokenization.messages import Message
from nybble.models.tokenization.tokenizer import NO_TOKENIZER, Tokenizer

log = logging.getLogger(__name__)

MAX_CACHED_TEMPLATES = 8
KEYWORDS = {*(option.name for option in fields(EngineOptions)), *PARSERS, "chat_template"}

# Text, token ids, or vLLM's form: {"prompt": …} or {"prompt_token_ids": …}, with an optional "cache_salt"
# and "multi_modal_data": {"image": one or a list}.
Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # for all prompts, or for each


class LLM:
    """A loaded model. `model` is a path or a name, as in docs/models.md; docs/options.md lists the keywords.

    Those of vLLM's `LLM` are taken as `nybble serve` takes its flags.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        translation = translate(options, KEYWORDS)
        options = translation.options
        parsers, template = [options.pop(name, None) for name in PARSERS], options.pop("chat_template", None)
        if translation.notes:
            log.info("%s", translation.describe())
        self._any_engine = start_engine(
            model, from_keywords(EngineOptions, options), read_chat_template(template and str(template))
        )
        self._lock, self._has_given_template = threading.Lock(), bool(template)
        self._image_prompts = ImagePrompts(self._any_engine.info, is_engine_here=True)
        if any(parsers) and self._engine.tokenizer and self._engine.tokenizer.has_chat_template:
            check_parsers(_with_template(self._engine.tokenizer, None, self._engine.info.end_token_ids)[1], *parsers)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Without `sampling_params`, the model's own defaults apply."""
        many = _list_prompts(prompts)
        settings = _list_params(sampling_params or self.get_default_sampling_params(), len(many))
        requests, texts = [], []
        for prompt, params in zip(many, settings, strict=True):
            if params.thinking_token_budget is not None:
                raise RequestError("thinking_token_budget needs a chat. Use LLM.chat.", "thinking_token_budget")
            text, token_ids, salt = self._read_prompt(prompt)
            [request] = prepare_requests(self._engine.info, [token_ids], params, _checked_salt(salt or cache_salt))
            if request.grammar is not None:
                check_grammar(request.grammar, PARAM)
            requests.append(request)
            texts.append(text)
        return self._run(_with_adapters(requests, lora_request), texts, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        documents: Sequence[Mapping[str, Any] | str] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequests = None,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them. Without `sampling_params`, an answer runs to its end."""
        is_many = isinstance(messages, Sequence) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if is_many else [messages]
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "documents": documents,
            **(chat_template_kwargs or {}),
        }
        self._any_engine.info.require_generation()
        given_tools: Any = options.pop("tools", None) or tools or ()
        given_template: Any = options.pop("chat_template", None) or chat_template
        tokenizer, chat_format = _with_template(self._tokenizer(), given_template, self._engine.info.end_token_ids)
        defaults = self._engine.info.sampling_params(max_tokens=None)
        settings = _list_params(sampling_params or defaults, len(conversations))
        requests, expectations = [], []
        for conversation, params in zip(conversations, settings, strict=True):
            read = with_images_read(conversation, self._image_prompts, self._engine.options)
            chat = ChatRequest(read, options, _described(given_tools), tool_choice, parallel_tool_calls)
            request, expected = self._chat_request(tokenizer, chat_format, chat, params, cache_salt)
            requests.append(request)
            expectations.append(expected)
        results = self._run(_with_adapters(requests, lora_request), [None] * len(requests), use_tqdm)
        markup_ids = chat_format.markup_token_ids(tokenizer.special_tokens)
        for result, expected, params in zip(results, expectations, settings, strict=True):
            for output in result.outputs:
                _read_parts(output, expected)
                if params.skip_special_tokens:  # the markup was kept only for the parser
                    for token_id in markup_ids.intersection(output.token_ids):
                        output.text = output.text.replace(tokenizer.special_tokens[token_id], "")
        return results

    def logits(self, prompt: Prompt, *, lora_request: LoRARequest | None = None) -> Tensor:
        """float32 [tokens, vocabulary] on the CPU, computed through the paged cache and the back end's kernels."""
        _, token_ids, salt = self._read_prompt(prompt)
        self._engine.info.check(token_ids, SamplingParams(max_tokens=0))
        cache_salt = _checked_salt(salt)
        [lora_request] = _list_adapters(lora_request, 1)
        with self._exclusively([lora_request]):
            return self._engine.logits(token_ids, cache_salt=cache_salt, lora_request=lora_request)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = False,
        **settings: Any,
    ) -> list[EmbeddingRequestOutput]:
        """One output for each text, in order. `settings` are fields of `PoolingParams`, such as `dimensions`."""
        inputs = [_split_prompt(prompt)[0] for prompt in _list_prompts(prompts)]
        requests = self._pooling.embedding_requests(inputs, _pooling_params(pooling_params, settings), param="prompts")
        return [
            EmbeddingRequestOutput(request.prompt, EmbeddingOutput(list(output)))
            for request, output in zip(requests, self._pool(requests, use_tqdm), strict=True)
        ]

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = False,
        **settings: Any,
    ) -> list[ScoringRequestOutput]:
        """One output for each document, in order. Give one query for all of them, or one for each."""
        params = _pooling_params(pooling_params, settings)
        scoring = self._pooling.scoring(_list_texts(queries), _list_texts(documents), params)
        scores = scoring.scores(self._pool(scoring.requests, use_tqdm))
        return [
            ScoringRequestOutput(token_ids, ScoringOutput(score))
            for token_ids, score in zip(scoring.prompts(), scores, strict=True)
        ]

    def stats(self) -> dict[str, Any]:
        return self._any_engine.stats()

    def get_default_sampling_params(self) -> SamplingParams:
        return self._engine.info.sampling_params()

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loaded it."""
        return self._tokenizer().inner

    @property
    def _engine(self) -> Engine:
        """Of a model that writes text."""
        self._any_engine.info.require_generation()
        assert isinstance(self._any_engine, Engine)
        return self._any_engine

    @cached_property
    def _pooling(self) -> PoolingInputs:
        return PoolingInputs(self._any_engine.info, self._any_engine.tokenizer, self._has_given_template)

    def _pool(self, requests: list[EngineRequest], use_tqdm: bool) -> list[Sequence[float]]:
        engine, outputs = self._any_engine, dict[int, Sequence[float]]()
        assert isinstance(engine, PoolingEngine)
        with self._exclusively(), progress_bar(len(requests), "text", disable=not use_tqdm) as progress:
            for index, request in enumerate(requests):
                assert request.pooling
                engine.add_request(index, request.prompt, request.pooling)
            while engine.has_work:
                for update in engine.step():
                    if update.error:
                        raise update.error
                    outputs[update.request_id] = update.pooled or ()
                    progress.update()
        return [outputs[index] for index in range(len(requests))]

    def _chat_request(
        self,
        tokenizer: Tokenizer,
        chat_format: ChatFormat,
        chat: ChatRequest,
        params: SamplingParams,
        cache_salt: str | None,
    ) -> tuple[EngineRequest, Expected]:
        encode = partial(tokenizer.encode, add_special_tokens=False, param="messages")
        prompt, expected = render_request(tokenizer, chat_format, chat, encode, self._image_prompts)
        self._engine.info.check(prompt, params)
        if expected.must_call:
            chat.refuse_if_begun("tool_choice")
        form, grammar, budget = params.structured_outputs, None, None
        if form or guides_calls(chat, expected):
            expected, grammar = guided(expected, form, self._engine.grammars.control_tokens)
            check_grammar(grammar, PARAM if form and not expected.must_call else "tools")
        if params.thinking_token_budget is not None:
            budget = reasoning_budget(params.thinking_token_budget, expected, tokenizer)
        request = EngineRequest(prompt, params, _checked_salt(cache_salt), grammar, budget=budget)
        return for_output_parser(request, expected, chat_format.markup_token_ids(tokenizer.special_tokens)), expected

    def _run(self, requests: list[EngineRequest], texts: list[str | None], use_tqdm: bool) -> list[RequestOutput]:
        """Whatever can be refused has been, before the first request is added."""
        engine = self._engine
        matchers = [
            None if request.grammar is None else engine.grammars.compile(request.grammar) for request in requests
        ]
        collectors = [
            Collector(text, list(request.prompt), request.params, self._token_text)
            for request, text in zip(requests, texts, strict=True)
        ]
        adapters = dict.fromkeys(request.lora_request for request in requests)
        with self._exclusively(adapters), progress_bar(len(requests), "prompt", disable=not use_tqdm) as progress:
            for index, request in enumerate(requests):
                submit(engine, index, request, matchers[index])
            while engine.has_work:
                for update in engine.step():
                    collectors[update.request_id].add(update)
                    progress.update(update.is_last)
        return [collector.result for collector in collectors]

    @contextmanager
    def _exclusively(self, lora_requests: Iterable[LoRARequest | None] = ()) -> Iterator[None]:
        with self._lock:
            # Read first, so that one which is refused costs the prefix cache nothing.
            _held = [self._engine.open_adapter(request) for request in lora_requests if request]
            try:
                yield
            except BaseException:  # Ctrl-C can land in the middle of a step, so no block can be trusted
                self._any_engine.clear()
                raise

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int], object]:
        """Its text if it has one, its tokens, and its cache salt."""
        given, extras = _split_prompt(prompt, "cache_salt", "multi_modal_data")
        text = given if isinstance(given, str) else None
        token_ids = (self._tokenizer().encode(given) if given else []) if isinstance(given, str) else given
        if "multi_modal_data" in extras:
            token_ids = self._with_images(text, token_ids, extras["multi_modal_data"])
        return text, token_ids, extras.get("cache_salt")

    def _with_images(self, text: str | None, token_ids: list[int], data: Any) -> list[int]:
        """As in vLLM, the prompt has the model's placeholder once for each image."""
        param, prompts = "multi_modal_data", self._image_prompts
        if not isinstance(data, Mapping | None) or set(data or ()) - {"image"}:
            raise RequestError('multi_modal_data must be {"image": an image, or a list of them}.', param)
        given = data["image"] if data else []
        listed = given if isinstance(given, list | tuple) else [given]
        if not listed:
            return token_ids
        images, encode = read_images(listed, prompts, self._engine.options, param), self._tokenizer().encode
        prompts.check(images, param)
        if text is None:
            return prompts.from_token_ids(token_ids, images, partial(encode, add_special_tokens=False), param)
        return prompts.from_text(text, images, encode, param)

    def _tokenizer(self) -> Tokenizer:
        if self._any_engine.tokenizer is None:
            raise RequestError(NO_TOKENIZER, "prompt")
        return self._any_engine.tokenizer

    def _token_text(self, token_id: int) -> str | None:
        tokenizer = self._engine.tokenizer
        return tokenizer.decoder(False, frozenset())((token_id,)) if tokenizer else None


def _list_prompts(prompts: Any) -> list[Any]:
    given = prompts.tolist() if isinstance(prompts, Tensor) else prompts
    if isinstance(given, str | bytes | bytearray | Mapping) or not isinstance(given, Iterable):
        return [given]
    many = list(given)
    return [many] if many and isinstance(many[0], Integral) else many


def _split_prompt(prompt: Prompt, *other_keys: str) -> tuple[str | list[int], Mapping[str, Any]]:
    """Its text or its tokens, and what it has under the other keys that it may have."""
    if isinstance(prompt, Mapping):
        forms = [prompt[key] for key in ("prompt", "prompt_token_ids") if key in prompt]
        if len(forms) != 1 or set(prompt) - {"prompt", "prompt_token_ids", *other_keys}:
            keys = ", ".join(["prompt or prompt_token_ids", *other_keys])
            raise RequestError(f"A prompt's keys are {keys}.", "prompt")
        return _split_prompt(forms[0])[0], prompt
    if isinstance(prompt, str):
        return prompt, {}
    if isinstance(prompt, bytes | bytearray):  # each would pass for a token id
        raise RequestError("A prompt cannot be bytes. Decode it to text.", "prompt")
    try:
        return [operator.index(token_id) for token_id in prompt], {}
    except TypeError:
        raise RequestError("A prompt must be text, or a list of whole token ids.", "prompt") from None


def _list_texts(prompts: Any) -> list[str]:
    texts = [_split_prompt(prompt)[0] for prompt in _list_prompts(prompts)]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("Queries and documents must be text, not token ids.", "documents")
    return list(map(str, texts))


def _pooling_params(given: PoolingParams | None, settings: dict[str, Any]) -> PoolingParams:
    if not isinstance(given, PoolingParams | None):
        raise RequestError("pooling_params must be one PoolingParams, for all the texts.", "pooling_params")
    return from_keywords(PoolingParams, (vars(given) if given else {}) | settings)


def _list_params(given: SamplingParams | Sequence[SamplingParams], count: int) -> list[SamplingParams]:
    """Copies, which are checked again: the caller may have set fields since, and may go on to change them."""
    settings = [given] * count if isinstance(given, SamplingParams) else list(given)
    if len(settings) != count or not all(isinstance(params, SamplingParams) for params in settings):
        raise RequestError(f"Give one SamplingParams, or one for each of the {count} prompts.")
    return [replace(params) for params in settings]


def _list_adapters(given: LoRARequests, count: int) -> list[LoRARequest | None]:
    chosen: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(chosen) != count or not all(isinstance(request, LoRARequest | None) for request in chosen):
        raise RequestError(f"Give one LoRARequest, or one or None for each of the {count} prompts.", "lora_request")
    return chosen


def _with_adapters(requests: list[EngineRequest], given: LoRARequests) -> list[EngineRequest]:
    pairs = zip(requests, _list_adapters(given, len(requests)), strict=True)
    return [replace(request, lora_request=adapter) if adapter else request for request, adapter in pairs]


def _checked_salt(cache_salt: object) -> str | None:
    if not isinstance(cache_salt, str | None):
        raise RequestError(f"cache_salt must be text, not {cache_salt!r}.", "cache_salt")
    return cache_salt


@lru_cache(MAX_CACHED_TEMPLATES)
def _with_template(own: Tokenizer, template: str | None, end_token_ids: frozenset[int]) -> tuple[Tokenizer, ChatFormat]:
    tokenizer = Tokenizer(own.inner, template) if template else own
    tokenizer.template_defaults, tokenizer.modelfile = own.template_defaults, own.modelfile
    tokenizer.require_chat_template()
    return tokenizer, detect_chat_format(tokenizer, end_token_ids)


def _described(tools: Sequence[Any]) -> list[Any]:
    """As in transformers, a tool may be a typed function with a docstring, or a schema with no wrapper."""
    from transformers.utils import get_json_schema

    if isinstance(tools, str | Mapping):
        raise RequestError("tools must be a list.", "tools")
    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    return [{"function": tool} if isinstance(tool, Mapping) and "name" in tool else tool for tool in schemas]


def _read_parts(output: CompletionOutput, expected: Expected) -> None:
    parser = OutputParser(expected)
    texts = {"content": "", "reasoning": ""}
    for kind, text in parser.feed(output.text, output.finish_reason):
        if kind == "call":
            function = {"name": text, "arguments": ""}
            output.tool_calls.append({"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function})
        elif kind == "arguments":
            function["arguments"] += text
        else:
            texts[kind] += text
    output.content = (texts["content"] or None) if output.tool_calls else texts["content"]
    output.reasoning = texts["reasoning"] or None
    output.finish_reason = parser.finish_reason(output.finish_reason)
