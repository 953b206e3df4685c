"""`/api/embed`, and the older `/api/embeddings`."""

import time
from array import array

from pydantic import Field, PrivateAttr, StrictFloat

from nybble.app.api.lazy_json import lazy_list
from nybble.app.api.ollama.protocol import Options, duration_s
from nybble.app.api.pooling import VECTORS_AT_ONCE, PoolingBody, PoolingReply, counted
from nybble.app.api.protocol import Json, Many
from nybble.app.hosting.pooling import PoolingParams
from nybble.app.hosting.served import ServedModel


class OllamaPoolingBody(PoolingBody):
    options: Options = Options()
    keep_alive: StrictFloat | str | None = None
    _received_ns: int = PrivateAttr(default_factory=time.perf_counter_ns)

    @property
    def is_empty(self) -> bool:
        """Such a request only loads or unloads the model."""
        raise NotImplementedError

    def keep_alive_s(self) -> float | None:
        return None if self.keep_alive in (None, "") else duration_s(self.keep_alive)

    def params_for(self, model: ServedModel, **own: object) -> PoolingParams:
        """As in a chat, a client that chose a context which this one covers expects a cut to it."""
        chosen, may_cut = self.options.num_ctx or 0, self.truncate or "truncate" not in self.model_fields_set
        if may_cut and 0 < chosen <= model.context:
            own["truncate_prompt_tokens"] = chosen
        return self.params(dimensions=self.dimensions or None, **own)

    def elapsed_ns(self) -> int:
        return time.perf_counter_ns() - self._received_ns


class OllamaEmbedBody(OllamaPoolingBody):
    input: str | Many[str] = Field([])

    @property
    def is_empty(self) -> bool:
        self.refuse("prompt", advice="/api/embed takes input. A prompt goes to /api/embeddings.")
        return not self.input


class OllamaEmbeddingsBody(OllamaPoolingBody):
    prompt: str = ""

    @property
    def is_empty(self) -> bool:
        self.refuse("input", advice="/api/embeddings takes a prompt. An input goes to /api/embed.")
        return not self.prompt


class OllamaEmbedReply(PoolingReply):
    BODY, ID_PREFIX = OllamaEmbedBody, ""

    def __init__(self, model: ServedModel, body: OllamaEmbedBody) -> None:
        self._body, self._load_ns = body, body.elapsed_ns()
        texts = counted([body.input] if isinstance(body.input, str) else body.input, "input")
        params = body.params_for(model, normalize=body.normalize is not False)
        super().__init__(model, model.pooling.embedding_requests(texts, params))

    @staticmethod
    def empty(name: str, reason: str) -> Json:
        return {"model": name, "embeddings": []}

    def whole(self) -> Json:
        return {
            "model": self._body.model or self.model.name,
            "embeddings": lazy_list(self.outputs, lambda some: [*map(array.tolist, some)], VECTORS_AT_ONCE),
            "total_duration": self._body.elapsed_ns(),
            "load_duration": self._load_ns,
            "prompt_eval_count": self.num_prompt_tokens,
        }


class OllamaEmbeddingsReply(PoolingReply):
    """Ollama does not normalize these, so only a model whose own files ask for it does."""

    BODY, ID_PREFIX = OllamaEmbeddingsBody, ""

    def __init__(self, model: ServedModel, body: OllamaEmbeddingsBody) -> None:
        usual = model.pooling.config.normalize
        params = body.params_for(model, normalize=bool(usual if body.normalize is None else body.normalize))
        super().__init__(model, model.pooling.embedding_requests([body.prompt], params, param="prompt"))

    @staticmethod
    def empty(name: str, reason: str) -> Json:
        return {"embedding": []}

    def whole(self) -> Json:
        return {"embedding": self.outputs[0].tolist()}
