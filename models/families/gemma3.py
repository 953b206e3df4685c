"""Gemma 3: windows on most layers with a rope of their own, and a norm after each sublayer as well as before it."""

from typing import ClassVar

from torch import nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config, llama_like, two_ropes, windows
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, Decoder, rms_norm
from nybble.models.layers.linear import LMHead
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.norm import PostNorm
from nybble.models.layers.residual import Residual


class GemmaLayer(nn.Module):
    def __init__(self, config: ModelConfig, self_attn: Attention, mlp: GatedMlp, post_eps: float | None = None) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(config)
        self.self_attn = self_attn
        self.post_attention_layernorm = PostNorm(config.hidden_size, config.norm_offset, post_eps)
        self.pre_feedforward_layernorm = rms_norm(config)
        self.mlp = mlp
        self.post_feedforward_layernorm = PostNorm(config.hidden_size, config.norm_offset, post_eps)

    def forward(self, x: Residual, batch: Batch) -> Residual:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), batch))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def _gguf_config(metadata: Metadata) -> Config:
    """What files leave out or get wrong is known by the published sizes, as in llama.cpp and Ollama."""
    size = {26: "1B", 34: "4B", 48: "12B", 62: "27B"}.get(metadata.num_layers)
    metadata.assume({"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6})
    if size in ("4B", "12B", "27B"):
        metadata.assume({"rope.scaling.factor": 8.0})
    config = llama_like(metadata)
    scalar = config["hidden_size"] // config["num_attention_heads"] if size == "27B" else config["head_dim"]
    soft_cap = metadata.number("final_logit_softcapping", 0)
    if size == "1B" and "gemma3.rope.local.freq_base" in metadata.store.header.metadata:
        soft_cap = 0  # Ollama's first files have Gemma 2's
    return config | {
        **windows(metadata, 6),
        "rope_parameters": two_ropes(metadata, config["rope_parameters"]),
        "query_pre_attn_scalar": max(scalar, 1),
        "final_logit_softcapping": soft_cap or None,
    }


class Gemma3(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text",)
    config_keys = ConfigKeys(
        activation="hidden_activation", norm_offset=1.0, beside_vision={"final_logit_softcapping": None}
    )
    gguf = Architecture(("gemma3",), _gguf_config, GGUF_NAMES)

    def __init__(self, config: ModelConfig) -> None:
        if config.hf.use_bidirectional_attention in (True, "all"):
            raise CheckpointError(
                "This model has use_bidirectional_attention, so it makes embeddings and cannot write text. "
                "Use a causal one."
            )
        super().__init__(config)

    def make_layer(self, index: int) -> nn.Module:
        config, bias = self.config, self.config.hf.attention_bias
        window, scale = config.window_of(index), config.hf.query_pre_attn_scalar**-0.5
        attention = Attention(config, index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window, scale=scale)
        return GemmaLayer(config, attention, GatedMlp(config))

    def make_decoder(self) -> Decoder:
        return Decoder(self.config, self.make_layer, embedding_scale=self.config.hidden_size**0.5)

    def make_head(self) -> LMHead:
        return LMHead(self.config.hidden_size, self.config.vocab_size, self.config.hf.final_logit_softcapping)
