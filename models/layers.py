"""The layers that the families share. They know neither how a weight is stored nor where a token is cached."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nybble.kernels.backend import Batch, Handoff, HeadTransform, LayerCache
from nybble.models.balancing import balance
from nybble.models.config import ModelConfig
from nybble.models.loader import Loader


@dataclass(frozen=True)
class LayerSpec:
    """How a family's layer differs from the plainest Llama layer."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False  # an RMS norm on each query and key head
    rope: bool = True
    window: int | None = None


class RmsNorm:
    def __init__(self, loader: Loader, name: str, config: ModelConfig) -> None:
        self.backend, self.gain, self.eps = loader.backend, loader.vector(name, config.hidden_size), config.norm_eps

    def __call__(self, x: Handoff, residual: Tensor | None, for_weight: Any = None) -> tuple[Handoff, Tensor]:
        """The norm of x + residual, and that sum."""
        return self.backend.add_norm(x, residual, self.gain.values, self.eps, for_weight)


class Attention:
    cache: LayerCache
    transform: HeadTransform

    def __init__(self, loader: Loader, name: str, config: ModelConfig, spec: LayerSpec) -> None:
        self.backend, self.config, self.spec, self.scale = loader.backend, config, spec, config.head_dim**-0.5
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = loader.fused(name, "qkv_proj", parts, config.hidden_size, spec.qkv_bias)
        self.o_proj = loader.linear(f"{name}.o_proj", config.hidden_size, queries, spec.output_bias)
        norms = ("q_norm", "k_norm") if spec.head_norm else ()
        self.head_gains = [loader.vector(f"{name}.{norm}", config.head_dim) for norm in norms]
        self._keys = slice(queries, queries + keys)

    def largest_key_bias(self) -> float:
        """As it reaches the cache."""
        if self.qkv_proj.bias is None or self.spec.head_norm:
            return 0.0
        return float(self.qkv_proj.bias.read()[self._keys].abs().max())

    def attach(self, cache: LayerCache, rope_table: Tensor) -> None:
        query_gain, key_gain = [gain.values for gain in self.head_gains] or (None, None)
        self.cache = cache
        self.transform = HeadTransform(
            rope_table if self.spec.rope else None, query_gain, key_gain, self.config.norm_eps
        )

    def __call__(self, x: Handoff, batch: Batch) -> Handoff:
        queries = self.backend.rope_write(self.qkv_proj.project(x), self.transform, self.cache, batch)
        x = self.backend.attention(queries, self.cache, batch, self.scale, self.spec.window, self.o_proj.whole)
        return self.o_proj.project(x)


class GatedMlp:
    def __init__(self, loader: Loader, name: str, config: ModelConfig, bias: bool) -> None:
        self.backend, parts = loader.backend, {"gate_proj": config.mlp_size, "up_proj": config.mlp_size}
        self.gate_up_proj = loader.fused(name, "gate_up_proj", parts, config.hidden_size, bias)
        self.down_proj = loader.linear(f"{name}.down_proj", config.hidden_size, config.mlp_size, bias)

    def __call__(self, x: Handoff) -> Handoff:
        return self.down_proj.project(self.backend.gated_silu(self.gate_up_proj.project(x), self.down_proj.whole))


class DecoderLayer:
    def __init__(self, loader: Loader, name: str, config: ModelConfig, spec: LayerSpec) -> None:
        self.input_layernorm = RmsNorm(loader, f"{name}.input_layernorm", config)
        self.self_attn = Attention(loader, f"{name}.self_attn", config, spec)
        self.post_attention_layernorm = RmsNorm(loader, f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMlp(loader, f"{name}.mlp", config, spec.mlp_bias)
        balance(self.self_attn.qkv_proj, self.input_layernorm.gain)
        balance(self.mlp.gate_up_proj, self.post_attention_layernorm.gain)
        balance(self.mlp.down_proj, self.mlp.gate_up_proj)

    def __call__(self, x: Handoff, residual: Tensor | None, batch: Batch) -> tuple[Handoff, Tensor]:
        x, residual = self.input_layernorm(x, residual, self.self_attn.qkv_proj.whole)
        x, residual = self.post_attention_layernorm(self.self_attn(x, batch), residual, self.mlp.gate_up_proj.whole)
        return self.mlp(x), residual
