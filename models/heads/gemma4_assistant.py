"""Gemma 4's assistant: a few narrow Gemma 4 layers that have no keys or values, and attend to the target's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch, LayerCache
from nybble.kernels.operands import LayerState
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.config import ModelConfig, read_config, text_settings
from nybble.models.families.gemma4 import Gemma4, Gemma4Layer
from nybble.models.heads.head import DraftHead, FusionLinear, HeadDecoder, misfit
from nybble.models.layers.attention import Attention, PagedAttention
from nybble.models.layers.decoder import CausalLM, rms_norm
from nybble.models.layers.elementwise import Add
from nybble.models.layers.linear import Linear, LMHead, Router
from nybble.models.layers.op import Op, parameter
from nybble.models.layers.residual import Residual

MODEL_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
IN_THE_TARGET = -1  # as a `kv_layer`


class QueryAttention(Attention):
    def __init__(self, config: ModelConfig, index: int) -> None:
        bias, window = config.hf.attention_bias, config.window_of(index)
        super().__init__(config, index, output_bias=bias, qk_norm=True, window=window, scale=1.0)
        self.attn.kv_layer, self.k_norm = IN_THE_TARGET, None
        self.qkv_proj = Linear(config.hidden_size, [("q_proj", self.q_size)], bias)


class ClusteredLogits(Op):
    """The vocabulary is in equal clusters, and only the tokens of those with the best centroids are scored."""

    def __init__(self, config: ModelConfig, num_clusters: int, top_k: int) -> None:
        super().__init__()
        self.num_clusters, self.top_k = num_clusters, top_k
        self.centroids = Router(config.hidden_size, num_clusters)
        self.token_ordering = parameter(config.vocab_size, convert=self._clusters, is_integer=True)

    def forward(self, x: Tensor, lm_head: Linear, out: Tensor) -> Tensor:
        token_ids = self.token_ordering[self.centroids(x).topk(self.top_k).indices].flatten(1)
        rows = self.backend.embed(token_ids.flatten().int(), lm_head.weight).unflatten(0, token_ids.shape)
        return out.fill_(-math.inf).scatter_(1, token_ids, torch.bmm(rows, x[:, :, None])[:, :, 0].float())

    def _clusters(self, token_ids: Tensor) -> Tensor:
        if token_ids.min() < 0 or token_ids.max() >= len(token_ids):
            raise CheckpointError("The draft head's token_ordering names tokens that it lacks. Download it again.")
        return token_ids.view(self.num_clusters, -1)


class Gemma4Assistant(DraftHead):
    kind = "Gemma 4's assistant"

    def __init__(self, config: ModelConfig, target: CausalLM, masked_embedding: nn.Module | None) -> None:
        size, target_size = config.hidden_size, target.config.hidden_size
        layers = [Gemma4Layer(config, index, QueryAttention(config, index)) for index in range(config.num_layers)]
        super().__init__(config, target, HeadDecoder(layers, rms_norm(config)), LMHead(size, config.vocab_size))
        self.scale_embedding = Add(target.model.embedding_scale)
        self.pre_projection = FusionLinear(2 * target_size, size)
        self.post_projection = FusionLinear(size, target_size)
        self.masked_embedding = masked_embedding

    def forward(self, embedded: Tensor, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x = Residual(self.pre_projection(torch.cat([self.scale_embedding(embedded), features], 1)))
        for layer in self.model.layers:
            x = layer(x, batch)
        hidden = self.model.norm(x)
        return hidden, self.post_projection(hidden)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        out = hidden.new_empty(len(hidden), self.config.vocab_size, dtype=torch.float32) if out is None else out
        return self.masked_embedding(hidden, self.lm_head, out) if self.masked_embedding else self.lm_head(hidden, out)

    def source_of(self, attn: PagedAttention) -> PagedAttention | None:
        """The target's last layer of the same kind, if its heads are alike."""
        alike = [other for other in self.target.find(PagedAttention) if other.spec == attn.spec]
        return alike[-1] if alike else None

    def attach(
        self,
        caches: Sequence[LayerCache],
        states: Sequence[LayerState],
        max_model_len: int,
        group_of: Callable[[int | None], int] = lambda window: 0,
    ) -> None:
        """After the target."""
        ropes = {self.config.rope, self.config.window_rope}
        tables = {rope: rope.table(max_model_len).to(self.backend.device) for rope in ropes}
        for attn in self.find(PagedAttention):
            source = self.source_of(attn)
            assert source and attn.rope
            attn.cache, attn.cache_group, attn.rope_table = source.cache, source.cache_group, tables[attn.rope]


def is_gemma4_assistant(stored: dict[str, Any]) -> bool:
    return str(stored.get("model_type")) in MODEL_TYPES


def open_gemma4_assistant(checkpoint: Checkpoint, target: CausalLM) -> Gemma4Assistant:
    stored, name = checkpoint.config, checkpoint.source.name
    config = read_config(MODEL_TYPES[stored["model_type"]], Gemma4.config_keys, text_settings(stored), name)
    if not isinstance(target, Gemma4):
        raise misfit(name, f"it needs a native Gemma 4, and this is {target.config.family} ({target.config.impl})")
    sizes = {"hidden_size": stored.get("backbone_hidden_size", 1536), "vocab_size": config.vocab_size}
    for key, size in sizes.items():
        if size != getattr(target.config, key):
            raise misfit(name, f"it needs a {key} of {size}, and the model's is {getattr(target.config, key)}")
    masked_embedding = None
    if stored.get("use_ordered_embeddings"):
        count, top_k = stored.get("num_centroids", 2048), stored.get("centroid_intermediate_top_k", 32)
        if not (type(count) is type(top_k) is int and 0 < top_k <= count) or config.vocab_size % count:
            raise CheckpointError(
                f"config.json of {name} has {top_k!r} of {count!r} centroids chosen, for {config.vocab_size} tokens. "
                "Restore the one that came with the weights."
            )
        masked_embedding = ClusteredLogits(config, count, top_k)
    head = Gemma4Assistant(config, target, masked_embedding)
    if not all(map(head.source_of, head.find(PagedAttention))):
        raise misfit(name, "its windows or its key and value heads are not the model's")
    store = checkpoint.store
    if any(tensor.startswith("lm_head.") for tensor in store.tensors):
        store.unclaimed.discard("model.embed_tokens.weight")
    else:
        vars(head.lm_head)["path"] = "model.embed_tokens"
    return head
