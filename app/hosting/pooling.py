"""From texts and pairs to a pooling engine's requests, and from its outputs to scores, for `LLM` and the server."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, groupby
from typing import NamedTuple

import numpy

from nybble.app.hosting.requests import EngineRequest
from nybble.engine.limits import EngineInfo
from nybble.engine.pooling.params import PoolingSettings
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import RequestError
from nybble.models.cancellation import check_cancelled
from nybble.models.tokenization.pairs import CHARACTERS_PER_TOKEN, PAIR_ROLES, Cut, PairEncoder
from nybble.models.tokenization.tokenizer import NO_TOKENIZER, Tokenizer

NOT_SAMPLED = SamplingParams(max_tokens=0)
# The names that a model's files may give its prompt for each kind of text.
QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")
QWEN3_START = "<|im_start|>system"
QWEN3_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN3_TEMPLATE = (
    QWEN3_START + "\nJudge whether the Document meets the requirements based on the Query and the Instruct provided. "
    # An added token that a template spells counts as a control token, which these two must not.
    """Note that the answer can only be {{ '"YES" or "NO"' | lower }}.<|im_end|>\n<|im_start|>user\n<Instruct>: """
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}"
    "{% else %}Given a web search query, retrieve relevant passages that answer the query{% endif %}{{ '\\n' }}"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
NO_SCORE_TEMPLATE = (
    "This reranker has no template that shows the messages whose roles are query and document. "
    "Start it with one, as --chat-template."
)
NO_EMBEDDINGS = (
    "This model writes text, and makes no embeddings or scores. Name an embedding model or a reranker, such as "
    "sentence-transformers/all-MiniLM-L6-v2. To pool this one's hidden states, load it with --convert embed."
)
OTHER_TOKENS = (
    " If these ids are another tokenizer's, send text: "
    "give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False."
)

TextInput = str | list[int]


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """Settings of `LLM.embed` and `LLM.score`. What is left out is as the model's files say."""

    dimensions: int | None = None  # keeps an embedding's first values, before it is normalized
    normalize: bool | None = None
    use_activation: bool | None = None  # of a score. For an embedding it means `normalize`, as in vLLM
    prompt_name: str | None = None  # one of the model's prompts, to put before each text
    instruction: str | None = None  # a prompt of your own
    truncate_prompt_tokens: int | None = None  # cuts a text to this many tokens, or with -1 to the model's limit
    truncation_side: str = "right"
    max_tokens_per_doc: int | None = None  # cuts each document first

    def __post_init__(self) -> None:
        for name in ("dimensions", "truncate_prompt_tokens", "max_tokens_per_doc"):
            value = getattr(self, name)
            is_whole_limit = name == "truncate_prompt_tokens" and value == -1
            if value is not None and not is_whole_limit and (type(value) is not int or value < 1):
                raise RequestError(f"{name} must be a whole number above 0, not {value!r}.", name)
        for name, kind in {"normalize": bool, "use_activation": bool, "prompt_name": str, "instruction": str}.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise RequestError(f"{name} must be a {kind.__name__}, not {value!r:.80}.", name)
        if self.truncation_side not in ("left", "right"):
            raise RequestError("truncation_side must be left or right.", "truncation_side")
        if self.prompt_name is not None and self.instruction is not None:
            raise RequestError("Give prompt_name or instruction, not both.", "prompt_name")


class Scoring(NamedTuple):
    requests: list[EngineRequest]
    compared: list[tuple[int, int]] | None  # for an embedding model: each pair's two requests

    def scores(self, outputs: Sequence[Sequence[float]]) -> list[float]:
        if self.compared is None:
            return [output[0] for output in outputs]
        return [float(numpy.dot(outputs[query], outputs[document])) for query, document in self.compared]

    def prompts(self) -> list[list[int]]:
        """The tokens of each pair."""
        prompts = [request.prompt for request in self.requests]
        return (
            prompts if self.compared is None else [prompts[first] + prompts[second] for first, second in self.compared]
        )


class PoolingInputs:
    """Its methods raise RequestError for whatever the engine could not run."""

    def __init__(
        self, info: EngineInfo, tokenizer: Tokenizer | None, has_given_template: bool, max_tokens: float = math.inf
    ) -> None:
        """`has_given_template`: the tokenizer's chat template is --chat-template. `max_tokens` is for one call."""
        if info.pooling is None:
            raise RequestError(NO_EMBEDDINGS, "model", "unsupported_model")
        self.config, self._output_size, self._limits = info.pooling.config, info.pooling.output_size, info.limits
        self._tokenizer, self._has_given_template, self._max_tokens = tokenizer, has_given_template, max_tokens

    def embedding_requests(
        self, inputs: Sequence[TextInput], params: PoolingParams, prompt_names: Sequence[str] = (), param: str = "input"
    ) -> list[EngineRequest]:
        """`prompt_names` are for the kind of text: the first that the model has is taken. Token ids get no prompt."""
        config = self.config
        if config.task != "embed":
            raise RequestError(
                "This model is a reranker: it scores pairs of texts (/v1/rerank, LLM.score), and makes no embeddings. "
                "Name an embedding model.",
                "model",
                "unsupported_model",
            )
        if (params.dimensions or 0) > self._output_size:
            raise RequestError(
                f"dimensions is {params.dimensions}, and this model has {self._output_size}.", "dimensions"
            )
        has_own_prompt = params.prompt_name is not None or params.instruction
        if has_own_prompt and not all(isinstance(item, str) for item in inputs):
            raise RequestError("Token ids get no prompt. Send text, or leave prompt_name and instruction out.", param)
        choices = params.normalize, params.use_activation, config.normalize, True
        normalize = next(choice for choice in choices if choice is not None)
        settings = PoolingSettings(normalize, params.dimensions or config.dimensions)
        prompt, cut = self._prompt(params, prompt_names), self._cut(params)
        requests, num_tokens = list[EngineRequest](), 0
        for token_ids, first_pooled in self._encode_inputs(inputs, prompt, cut, param):
            num_tokens += len(token_ids)
            self._check(token_ids, num_tokens, f"{param}[{len(requests)}]", param)
            own = settings._replace(first_pooled=min(first_pooled, len(token_ids) - 1))
            requests.append(EngineRequest(token_ids, NOT_SAMPLED, pooling=own))
        return requests

    def scoring(self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams) -> Scoring:
        """One query for all the documents, or one for each. An embedding model gives their cosine similarity."""
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                "Give at least one document, and one query for all of them or one for each.", "documents"
            )
        if self.config.task == "embed":
            return self._by_similarity(queries, documents, params)
        if params.dimensions is not None or params.normalize is not None:
            raise RequestError(
                "dimensions and normalize are for embeddings, and this model is a reranker. Leave them out. "
                "use_activation=false gives a score before its activation.",
                "normalize" if params.dimensions is None else "dimensions",
            )
        requests, num_tokens = list[EngineRequest](), 0
        for token_ids, second_start in self._encode_pairs(queries, documents, params):
            num_tokens += len(token_ids)
            self._check(token_ids, num_tokens, f"documents[{len(requests)}] with its query", "documents")
            settings = PoolingSettings(use_activation=params.use_activation is not False, second_start=second_start)
            requests.append(EngineRequest(token_ids, NOT_SAMPLED, pooling=settings))
        return Scoring(requests, None)

    def _by_similarity(self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams) -> Scoring:
        of_queries = replace(params, normalize=params.normalize is not False)
        of_documents = replace(of_queries, prompt_name=None, instruction=None)
        if params.max_tokens_per_doc:
            max_tokens = self._cut(params).max_tokens
            of_queries = replace(of_queries, truncate_prompt_tokens=max_tokens, max_tokens_per_doc=None)
        requests = self.embedding_requests(queries, of_queries, QUERY_PROMPTS, "query")
        requests += self.embedding_requests(documents, of_documents, DOCUMENT_PROMPTS, "documents")
        return Scoring(requests, [(index % len(queries), len(queries) + index) for index in range(len(documents))])

    def _encode_inputs(
        self, inputs: Sequence[TextInput], prompt: str, cut: Cut, param: str
    ) -> Iterator[tuple[list[int], int]]:
        """The tokens of each, and the first of them that is pooled."""
        for is_text, run in groupby(inputs, lambda item: isinstance(item, str)):
            if not is_text:
                yield from ((self._given_ids(item, cut, param), 0) for item in run if not isinstance(item, str))
            elif self.config.uses_template:
                yield from ((self._encoder.templated(prompt, [str(text)], cut), 0) for text in run)
            else:
                first_pooled = self._encoder.count_prompt(prompt) if prompt and not self.config.include_prompt else 0
                encoded = self._encoder.singles(prompt, [*map(str, run)], cut)
                yield from ((token_ids, first_pooled) for token_ids in encoded)

    def _encode_pairs(
        self, queries: Sequence[str], documents: Sequence[str], params: PoolingParams
    ) -> Iterator[tuple[list[int], int | None]]:
        prompt, cut = self._prompt(params, ()), self._cut(params)
        # Clients of vLLM write Qwen3-Reranker's prompt round the query and the document themselves.
        are_written_out = [self.config.is_qwen3_reranker and query.startswith(QWEN3_START) for query in queries]
        if any(are_written_out):
            if not all(are_written_out) or params.instruction or params.prompt_name:
                raise RequestError(
                    f"A query starts with {QWEN3_START}, so it holds the model's prompt. Then every query must, and "
                    "there can be no instruction or prompt_name.",
                    "query",
                )
            # The score is read at the end of this, so no cut may take it.
            ending = QWEN3_END if all(document.endswith(QWEN3_END) for document in documents) else ""
            return self._encoder.pairs("", queries, [text.removesuffix(ending) for text in documents], cut, ending)
        if not self._encoder.has_template:
            return self._encoder.pairs(prompt, queries, documents, cut)
        return ((self._encoder.templated(prompt, pair, cut), None) for pair in zip(cycle(queries), documents))

    @cached_property
    def _encoder(self) -> PairEncoder:
        config, tokenizer = self.config, self._tokenizer
        if tokenizer is None:
            raise RequestError(NO_TOKENIZER, "input")

        def encoder_with(template: Tokenizer | None) -> PairEncoder:
            return PairEncoder(tokenizer.inner, config.lowercases, template, config.template_options)

        own = encoder_with(tokenizer)
        if config.task == "embed":
            return own if config.uses_template else encoder_with(None)
        # A chat model's template may be left in a reranker's files, and may even show any role.
        names_roles = all(re.search(f"[\"']{role}[\"']", tokenizer.chat_template_text) for role in PAIR_ROLES)
        if (names_roles or config.uses_template or self._has_given_template) and own.shows_pairs():
            return own
        if self._has_given_template or (config.label_tokens and not config.is_qwen3_reranker):
            raise RequestError(NO_SCORE_TEMPLATE, "model")
        return encoder_with(Tokenizer(tokenizer.inner, QWEN3_TEMPLATE) if config.is_qwen3_reranker else None)

    def _prompt(self, params: PoolingParams, names: Sequence[str]) -> str:
        prompts = self.config.prompts
        if params.instruction is not None:
            # It is tokenized with each text, and white space may have no tokens to count.
            if len(params.instruction) > (limit := CHARACTERS_PER_TOKEN * self._limits.max_model_len):
                raise RequestError(f"instruction may have up to {limit:,} characters. Shorten it.", "instruction")
            return params.instruction
        if params.prompt_name is None:
            return next(filter(None, map(prompts.get, names)), "") if names else self.config.default_prompt
        if params.prompt_name not in prompts:
            known = f"It has {', '.join(prompts)}" if prompts else "Its files have none: write it before the text"
            raise RequestError(f"This model has no prompt {params.prompt_name[:80]!r}. {known}.", "prompt_name")
        return prompts[params.prompt_name]

    def _cut(self, params: PoolingParams) -> Cut:
        limit, asked = self._limits.max_model_len, params.truncate_prompt_tokens
        if (asked or 0) > limit:
            raise RequestError(
                f"truncate_prompt_tokens is {asked}, and this model takes up to {limit} tokens. Give -1 for that.",
                "truncate_prompt_tokens",
            )
        max_tokens = limit if asked in (None, -1) else asked
        may_cut = asked is not None or params.max_tokens_per_doc is not None
        return Cut(max_tokens or limit, may_cut, params.truncation_side == "left", params.max_tokens_per_doc)

    def _given_ids(self, token_ids: list[int], cut: Cut, param: str) -> list[int]:
        try:
            self._limits.check_token_ids(param, token_ids)
        except RequestError as error:
            raise RequestError(f"{error}{OTHER_TOKENS}", param) from None
        return cut.kept_of_document(token_ids, cut.max_tokens) if cut.is_allowed else token_ids

    def _check(self, token_ids: list[int], num_tokens_so_far: int, name: str, param: str) -> None:
        check_cancelled()
        limit = self._limits.max_model_len
        if not token_ids:
            raise RequestError(f"{name} has no tokens. Give some text.", param)
        if len(token_ids) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, and {name} has more. Split it, or ask for a "
                "cut: truncate_prompt_tokens=-1, or over HTTP truncate=true.",
                param,
                "context_length_exceeded",
            )
        if num_tokens_so_far > self._max_tokens:
            raise RequestError(f"The request has more than {self._max_tokens:,} tokens in all. Split it.", param)
        self._limits.check_token_ids(param, token_ids)
