"""Grouped-query attention over the paged KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nybble.kernels.backend import Batch, HeadTransform, LayerCache
from nybble.models.config import ModelConfig, heads_of
from nybble.models.layers.linear import Linear
from nybble.models.layers.norm import RMSNorm
from nybble.models.layers.op import Op, parameter
from nybble.models.layers.rope import Rope
from nybble.models.protocol import AttentionSpec


class QueryScaling(NamedTuple):
    """Llama 4's attention temperature: a query is multiplied by 1 + beta * ln(1 + position // length)."""

    beta: float
    length: int

    def table(self, rope: Rope, max_model_len: int) -> Tensor:
        """For each row of the rope's table."""
        positions = torch.cat([torch.arange(rope.switch(max_model_len) or 0), torch.arange(max_model_len)])
        return 1 + self.beta * (positions // self.length).float().log1p()


class PagedAttention(Op):
    """Norms and rotates each head, writes the keys and values to the cache, and attends."""

    prepares_input = True
    # Set by `CausalLM.attach`.
    cache: LayerCache
    cache_group: int
    rope_table: Tensor | None
    query_scales: Tensor | None = None

    def __init__(self, index: int, num_heads: int, spec: AttentionSpec, scale: float, rope: Rope | None) -> None:
        super().__init__()
        self.index, self.spec, self.scale, self.rope = index, spec, scale, rope
        self.output_width = num_heads * spec.head_dim
        self.kv_layer = index  # an earlier layer's, if it reads those keys and values and is given only queries
        self.query_scaling: QueryScaling | None = None

    def forward(self, qkv: Tensor, norms: list[RMSNorm | None], sinks: Tensor | None, batch: Batch) -> Tensor:
        queries, batch = self.write(qkv, norms, batch), batch.of_group(self.cache_group)
        return self.backend.attention(queries, self.cache, batch, self.scale, self.spec.window, self.next_weight, sinks)

    def write(self, qkv: Tensor, norms: list[RMSNorm | None], batch: Batch) -> Tensor:
        """Returns the queries. `norms` are those of the queries, keys and values."""
        query_norm, key_norm, value_norm = (norm.weight if norm else None for norm in norms)
        eps = next((norm.eps for norm in norms if norm), 0.0)
        only_queries = self.kv_layer != self.index
        transform = HeadTransform(
            self.rope_table, query_norm, key_norm, eps, value_norm, only_queries, self.query_scales
        )
        return self.backend.rope_write(qkv, transform, self.cache, batch.of_group(self.cache_group))


class Attention(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        index: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        rope: bool = True,
        window: int | None = None,
        scale: float | None = None,
        sinks: bool = False,
        query_scaling: QueryScaling | None = None,
    ) -> None:
        """`qk_norm` is an RMSNorm on each query and key head. `scale` multiplies the scores, in place of 1/√d."""
        super().__init__()
        num_kv_heads, self.head_dim = heads_of(config.hf, index)
        self.q_size, self.kv_size = config.num_heads * self.head_dim, num_kv_heads * self.head_dim
        parts = [("q_proj", self.q_size), ("k_proj", self.kv_size), ("v_proj", self.kv_size)]
        self.qkv_proj = Linear(config.hidden_size, parts, qkv_bias)
        self.o_proj = Linear(self.q_size, config.hidden_size, output_bias)
        self.q_norm = RMSNorm(self.head_dim, config.norm_eps, config.norm_offset) if qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.norm_eps, config.norm_offset) if qk_norm else None
        self.v_norm: RMSNorm | None = None
        self.sinks = parameter(config.num_heads) if sinks else None
        own_rope = config.window_rope if window else config.rope
        spec = AttentionSpec(num_kv_heads, self.head_dim, window)
        self.attn = PagedAttention(
            index, config.num_heads, spec, scale or self.head_dim**-0.5, own_rope if rope else None
        )
        self.attn.query_scaling = query_scaling

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.o_proj(self.attend(self.qkv_proj(x), batch))

    def write(self, x: Tensor, batch: Batch) -> None:
        """Only fills the KV cache. What a layer projects beside the queries, keys and values comes before them."""
        projected = self.qkv_proj(x)
        start = self.qkv_proj.out_features - self.q_size - 2 * self.kv_size
        self.attn.write(projected[..., start:], self._head_norms, batch)

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        return self.attn(qkv, self._head_norms, self.sinks, batch)

    @property
    def _head_norms(self) -> list[RMSNorm | None]:
        # The kernels take both norms or neither, though a layer may have no keys of its own.
        return [self.q_norm, self.k_norm or self.q_norm, self.v_norm]
