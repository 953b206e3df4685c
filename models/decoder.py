"""A stack of decoder layers between an embedding and a head. A family says what each layer is like."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble.kernels.backend import CACHE_CODE_LIMITS, Batch, CacheSpec, LayerCache
from nybble.models.config import ModelConfig
from nybble.models.layers import DecoderLayer, LayerSpec, RmsNorm
from nybble.models.loader import Loader

# E4M3 steps are 2 wide from here up: as much as a whole key varies from token to token.
LARGEST_KEY_BIAS_IN_8_BITS = 16.0


class Decoder:
    def __init__(self, loader: Loader, config: ModelConfig) -> None:
        self.loader, self.backend, self.config = loader, loader.backend, config
        self.embed_tokens, self.lm_head = loader.embedding_and_head("model.embed_tokens", "lm_head", config)
        self.layers = [
            DecoderLayer(loader, f"model.layers.{index}", config, self.layer_spec(index))
            for index in range(config.num_layers)
        ]
        self.norm = RmsNorm(loader, "model.norm", config)

    def layer_spec(self, index: int) -> LayerSpec:
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Tensor:
        """The last hidden state of each token."""
        x, residual = self.embed_tokens.rows(batch.token_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.norm(x, residual)[0]

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """In float32."""
        if out is None:
            out = hidden.new_empty(len(hidden), self.config.vocab_size, dtype=torch.float32)
        return self.lm_head(hidden, out)

    @property
    def window(self) -> int | None:
        """How far back any layer looks, if none looks back all the way."""
        windows = [layer.self_attn.spec.window or 0 for layer in self.layers]
        return max(windows) if all(windows) else None

    def cache_specs(self, dtype: str) -> list[CacheSpec]:
        """For each layer. One whose key bias would drown its keys in 8 bits gets 16."""
        return [
            CacheSpec(self.config.num_kv_heads, self.config.head_dim, "float16" if needs_16_bits else dtype)
            for needs_16_bits in (
                dtype in CACHE_CODE_LIMITS and layer.self_attn.largest_key_bias() > LARGEST_KEY_BIAS_IN_8_BITS
                for layer in self.layers
            )
        ]

    def attach(self, caches: Sequence[LayerCache], max_model_len: int) -> None:
        rope_table = self.config.rope.table(max_model_len).to(self.backend.device)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.self_attn.attach(cache, rope_table)
