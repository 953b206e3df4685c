"""Embeddings in OpenAI's shape, reranking in Jina's and Cohere's, and vLLM's scores."""

import base64
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from pydantic import AliasChoices, Field, StrictBool, StrictInt, ValidationError, field_validator

from nybble.app.api.lazy_json import lazy_list
from nybble.app.api.protocol import OFF, Json, LenientModel, Many, RequestBody, unsupported
from nybble.app.api.reply import Reply
from nybble.app.hosting.pooling import DOCUMENT_PROMPTS, QUERY_PROMPTS, PoolingParams, TextInput
from nybble.app.hosting.requests import EngineRequest
from nybble.app.hosting.served import ServedModel
from nybble.engine.outputs import Update
from nybble.errors import RequestError

MAX_TEXTS = 8192  # in one request
VECTORS_AT_ONCE = 8  # written as JSON between two turns of the event loop
RESULTS_AT_ONCE = 256
# Cohere's, Voyage's and NVIDIA's kinds of text, and the names of a model's prompts for each.
INPUT_TYPES = {
    **dict.fromkeys(("query", "search_query"), QUERY_PROMPTS),
    **dict.fromkeys(("document", "search_document", "passage"), DOCUMENT_PROMPTS),
    **{name: (name, name.title()) for name in ("classification", "clustering")},
}
# To ignore one of these would give an answer that only looks right. Each has the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["messages", "chat_template", "chat_template_kwargs", "task", "late_chunking", "stream"], OFF),
    **dict.fromkeys(["max_chunks_per_doc", "max_tokens_per_query", "return_multivector"], OFF),
    **dict.fromkeys(["embed_dtype", "output_dtype", "embedding_type"], ("float", "float32")),
    "embedding_types": (["float"],),
    "endianness": ("native", "little"),
    "add_special_tokens": (True,),
    "rank_fields": ([], ["text"]),
    "embd_normalize": (2,),
}


class PoolingBody(RequestBody):
    truncate_prompt_tokens: StrictInt | None = None
    truncate: StrictBool | str = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    truncation_side: str = Field("right", validation_alias=AliasChoices("truncation_side", "truncation_direction"))
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))
    prompt_name: str | None = None
    instruction: str | None = None
    dimensions: StrictInt | None = Field(None, validation_alias=AliasChoices("dimensions", "output_dimension"))
    normalize: bool | None = Field(None, validation_alias=AliasChoices("normalize", "normalized"))
    max_tokens_per_doc: StrictInt = 0  # none, as in vLLM

    def params(self, **own: Any) -> PoolingParams:
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
                raise unsupported(name)
        asked = str(self.truncate).upper()  # Cohere names the end that goes
        if asked not in ("TRUE", "FALSE", "NONE", "START", "END"):
            raise RequestError("truncate must be true, false, NONE, START or END.", "truncate")
        max_tokens = self.truncate_prompt_tokens
        if max_tokens is None and asked not in ("FALSE", "NONE"):
            max_tokens = -1
        shared: Json = {
            "truncate_prompt_tokens": max_tokens,
            "truncation_side": "left" if asked == "START" else self.truncation_side.lower(),
            "use_activation": self.use_activation,
            "prompt_name": self.prompt_name,
            "instruction": self.instruction,
            "dimensions": self.dimensions,
            "normalize": self.normalize,
            "max_tokens_per_doc": self.max_tokens_per_doc or None,
        }
        return PoolingParams(**shared | own)


class EmbeddingBody(PoolingBody):
    input: str | Many[str] | Many[StrictInt] | Many[Many[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    input_type: str | None = None

    @field_validator("input", mode="wrap")
    @classmethod
    def _name_its_forms(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        """pydantic would complain of one form only."""
        try:
            return validate(given)
        except ValidationError:
            raise ValueError("it must be text, a list of token ids, or a list of either") from None

    def inputs(self) -> Sequence[TextInput]:
        given: Any = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        return counted([given] if is_one else given, "input")

    def prompt_names(self) -> Sequence[str]:
        if self.input_type is not None and self.input_type not in INPUT_TYPES:
            raise RequestError(f"input_type must be one of {', '.join(INPUT_TYPES)}.", "input_type")
        return INPUT_TYPES.get(self.input_type or "", ())


class Document(LenientModel, extra="ignore"):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Many[str | Document] = Field([])
    texts: Many[str] = Field([])  # Text Embeddings Inference's name for them, and its reply is a plain list
    top_n: StrictInt = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool | None = Field(None, validation_alias=AliasChoices("return_documents", "return_text"))
    raw_scores: bool = False


class ScoreBody(PoolingBody):
    text_1: str | Many[str] = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: str | Many[str] = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class PoolingReply(Reply):
    def __init__(self, model: ServedModel, requests: Sequence[EngineRequest]) -> None:
        super().__init__(model, requests, is_streamed=False, grammar_param="")
        self.outputs = [array("f")] * len(requests)

    def advance(self, request_index: int, update: Update) -> Iterable[Json]:
        assert update.pooled is not None
        self.outputs[request_index] = update.pooled
        return ()

    def listing(self, key: str, items: Any) -> Json:
        usage = {"prompt_tokens": self.num_prompt_tokens, "total_tokens": self.num_prompt_tokens}
        return {
            "id": self.id,
            "object": "list",
            "created": self.created,
            "model": self.model.name,
            key: items,
            "usage": usage,
        }


class EmbeddingReply(PoolingReply):
    BODY, ID_PREFIX = EmbeddingBody, "embd-"

    def __init__(self, model: ServedModel, body: EmbeddingBody) -> None:
        super().__init__(model, model.pooling.embedding_requests(body.inputs(), body.params(), body.prompt_names()))
        self._is_base64 = body.encoding_format == "base64"

    def whole(self) -> Json:
        return self.listing("data", lazy_list(range(len(self.outputs)), self._items, VECTORS_AT_ONCE))

    def _items(self, indices: Sequence[int]) -> list[Json]:
        return [{"object": "embedding", "index": index, "embedding": self._encoded(index)} for index in indices]

    def _encoded(self, index: int) -> str | list[float]:
        vector = self.outputs[index]
        return base64.b64encode(vector).decode() if self._is_base64 else vector.tolist()


class RerankReply(PoolingReply):
    BODY, ID_PREFIX = RerankBody, "rerank-"

    def __init__(self, model: ServedModel, body: RerankBody) -> None:
        if body.documents and body.texts:
            raise RequestError("Give documents or texts, not both.", "texts")
        self._body = body
        self._texts = body.texts or [item if isinstance(item, str) else item.text for item in body.documents]
        params = body.params(use_activation=False if body.raw_scores else body.use_activation)
        self._scoring = model.pooling.scoring([body.query], counted(self._texts, "documents"), params)
        super().__init__(model, self._scoring.requests)

    def whole(self) -> Any:
        body, scores = self._body, self._scoring.scores(self.outputs)
        ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])[: body.top_n or None]
        results = lazy_list(ranked, lambda some: [self._result(*pair) for pair in some], RESULTS_AT_ONCE)
        return results if body.texts else self.listing("results", results)

    def _result(self, index: int, score: float) -> Json:
        text, is_wanted = self._texts[index], self._body.return_documents
        if self._body.texts:
            return {"index": index, "score": score} | ({"text": text} if is_wanted else {})
        return {"index": index, "relevance_score": score} | ({} if is_wanted is False else {"document": {"text": text}})


class ScoreReply(PoolingReply):
    BODY, ID_PREFIX = ScoreBody, "score-"

    def __init__(self, model: ServedModel, body: ScoreBody) -> None:
        queries, documents = ([side] if isinstance(side, str) else side for side in (body.text_1, body.text_2))
        self._scoring = model.pooling.scoring(counted(queries, "text_1"), counted(documents, "text_2"), body.params())
        super().__init__(model, self._scoring.requests)

    def whole(self) -> Json:
        scores = enumerate(self._scoring.scores(self.outputs))
        return self.listing("data", [{"object": "score", "index": index, "score": score} for index, score in scores])


POOLING_REPLIES: dict[str, Any] = {
    "/v1/embeddings": EmbeddingReply,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"), RerankReply),
    **dict.fromkeys(("/v1/score", "/score"), ScoreReply),
}


def counted(texts: list[Any], param: str) -> list[Any]:
    if not 0 < len(texts) <= MAX_TEXTS:
        raise RequestError(f"{param} has {len(texts):,} texts. Give from 1 to {MAX_TEXTS:,} in one request.", param)
    return texts
