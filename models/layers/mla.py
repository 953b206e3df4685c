"""Multi-head latent attention (MLA; DeepSeek-V2, 2024), with only the latent and one rope key in the cache.

No head's keys or values are ever made. Its key matrix is absorbed into its query, which then scores the latents
themselves, and its value matrix is applied to their weighted sum.
"""

import math

from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch, LatentTransform
from nybble.models.config import ModelConfig
from nybble.models.layers.attention import PagedAttention
from nybble.models.layers.linear import Linear
from nybble.models.layers.norm import RMSNorm
from nybble.models.protocol import AttentionSpec

LATENT_EPS = 1e-6  # transformers does not give these two norms the config's


class HeadsLinear(Linear):
    """From the latent to each head's key and value. It only holds their weights: the keys', then the values'."""

    def __init__(self, num_heads: int, latent_dim: int, key_dim: int, value_dim: int) -> None:
        super().__init__(latent_dim, num_heads * (key_dim + value_dim))
        self.num_heads, self.key_dim, self.value_dim = num_heads, key_dim, value_dim
        self.output_width = num_heads * latent_dim
        # Of one head's matrices as they are applied, for which the keys' is transposed.
        self.head_shapes = {"keys": (latent_dim, key_dim), "values": (value_dim, latent_dim)}


class PagedLatentAttention(PagedAttention):
    takes_partials = prepares_input = False

    def __init__(self, config: ModelConfig, index: int) -> None:
        hf = config.hf
        spec = AttentionSpec(1, hf.qk_rope_head_dim, window=None, latent_dim=hf.kv_lora_rank)
        super().__init__(index, config.num_heads, spec, _softmax_scale(config), config.rope)
        self.is_interleaved, self.output_width = bool(hf.rope_interleave), config.num_heads * hf.v_head_dim

    def forward(  # type: ignore[override]
        self, queries: Tensor, kv: Tensor, norm: RMSNorm, heads: HeadsLinear, batch: Batch
    ) -> Tensor:
        (_, key_weights), (_, value_weights) = heads.weights
        queries = queries.unflatten(1, (heads.num_heads, -1))
        rope_queries = self.write_latents(queries, kv, norm, batch)
        backend, batch = self.backend, batch.of_group(self.cache_group)
        absorbed = backend.linear_heads(queries[..., : heads.key_dim], key_weights)
        latents = backend.latent_attention(absorbed, rope_queries, self.cache, batch, self.scale)
        return backend.linear_heads(latents, value_weights).view(len(kv), -1)

    def write_latents(self, queries: Tensor, kv: Tensor, norm: RMSNorm, batch: Batch) -> Tensor:
        """Returns the part of each head's query that rope has turned."""
        assert self.rope_table is not None
        transform = LatentTransform(self.rope_table, norm.weight, norm.eps, self.is_interleaved)
        return self.backend.latent_write(queries, kv, transform, self.cache, batch.of_group(self.cache_group))


class LatentAttention(nn.Module):
    """With a `q_lora_rank`, the queries pass through a latent too."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        hf, hidden_size, bias = config.hf, config.hidden_size, config.hf.attention_bias
        if not hf.v_head_dim or 2 * len(config.rope.frequencies) != hf.qk_rope_head_dim:
            raise CheckpointError(
                "MLA needs a v_head_dim, and a rope that turns all of qk_rope_head_dim: see partial_rotary_factor. "
                "Restore the config.json that came with the weights."
            )
        q_size = config.num_heads * (hf.qk_nope_head_dim + hf.qk_rope_head_dim)
        kv_size, self.q_rank = hf.kv_lora_rank + hf.qk_rope_head_dim, hf.q_lora_rank
        if self.q_rank:
            parts = [("q_a_proj", self.q_rank), ("kv_a_proj_with_mqa", kv_size)]
            self.fused_qkv_a_proj = Linear(hidden_size, parts, bias)
            self.q_a_layernorm = RMSNorm(self.q_rank, LATENT_EPS)
            self.q_b_proj = Linear(self.q_rank, q_size)
        else:  # not fused, since only one of them may have a bias
            self.q_proj = Linear(hidden_size, q_size)
            self.kv_a_proj_with_mqa = Linear(hidden_size, kv_size, bias)
        self.kv_a_layernorm = RMSNorm(hf.kv_lora_rank, LATENT_EPS)
        self.kv_b_proj = HeadsLinear(config.num_heads, hf.kv_lora_rank, hf.qk_nope_head_dim, hf.v_head_dim)
        self.attn = PagedLatentAttention(config, index)
        self.o_proj = Linear(config.num_heads * hf.v_head_dim, hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.o_proj(self.attn(*self._project(x), self.kv_a_layernorm, self.kv_b_proj, batch))

    def write(self, x: Tensor, batch: Batch) -> None:
        """Only fills the KV cache."""
        queries, kv = self._project(x)
        self.attn.write_latents(queries.unflatten(1, (self.kv_b_proj.num_heads, -1)), kv, self.kv_a_layernorm, batch)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.q_rank:
            return self.q_proj(x), self.kv_a_proj_with_mqa(x)
        latents = self.fused_qkv_a_proj(x)
        return self.q_b_proj(self.q_a_layernorm(latents[..., : self.q_rank])), latents[..., self.q_rank :]


def _softmax_scale(config: ModelConfig) -> float:
    """YaRN's `mscale_all_dim` also sharpens the part of the scores that rope does not turn."""
    hf, rope = config.hf, config.hf.rope_parameters
    scale = (hf.qk_nope_head_dim + hf.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return scale
    return scale * (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope.get("factor") or 1, 1))) ** 2
