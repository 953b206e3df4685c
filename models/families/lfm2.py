"""LFM2 and LFM2.5: most layers have a short convolution in place of attention."""

from collections.abc import Callable
from typing import ClassVar

from torch import nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config, llama_like
from nybble.models.checkpoint.gguf.metadata import MAX_SMALL_SIZE, Metadata
from nybble.models.config import SIZES, ConfigKeys, ModelConfig
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, rms_norm
from nybble.models.layers.elementwise import SILU
from nybble.models.layers.linear import Linear
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.residual import Residual
from nybble.models.layers.short_conv import ShortConv


class FeedForward(GatedMlp):
    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__(config, size=size)
        self.gate_up_proj = Linear(config.hidden_size, [("w1", size), ("w3", size)])


class Lfm2Layer(nn.Module):
    def __init__(self, config: ModelConfig, self_attn: Attention | None, feed_forward: nn.Module) -> None:
        super().__init__()
        self.operator_norm = rms_norm(config)
        self.self_attn = self_attn
        self.conv = None if self_attn else ShortConv(config, config.hf.conv_L_cache, config.hf.conv_bias)
        self.ffn_norm = rms_norm(config)
        self.feed_forward = feed_forward

    @property
    def operator(self) -> Callable:
        return self.self_attn or self.get_submodule("conv")

    def forward(self, x: Residual, batch: Batch) -> Residual:
        x = x + self.operator(self.operator_norm(x), batch)
        return x + self.feed_forward(self.ffn_norm(x))


def kind_of_layer(config: ModelConfig, index: int, kinds: tuple[str, ...] = ("conv", "full_attention")) -> str:
    kind = config.hf.layer_types[index] if config.hf.layer_types else None
    if kind not in kinds:
        raise CheckpointError(
            f"layer_types in config.json has {kind!r} for layer {index}, and {config.family} models have only "
            f"{' and '.join(kinds)}. Restore the one that came with the weights."
        )
    return kind


GGUF_NAMES = {
    "model.norm": ("token_embd_norm", "output_norm"),
    "operator_norm": "attn_norm",
    **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.down_proj": "ffn_down",
}


def gguf_config(metadata: Metadata) -> Config:
    config = llama_like(metadata)
    kv_heads = metadata.sizes("attention.head_count_kv")
    return config | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": metadata.size("shortconv.l_cache", limit=MAX_SMALL_SIZE),
        "conv_bias": metadata.has_tensor("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


class Lfm2(CausalLM):
    model_types: ClassVar[tuple[str, ...]] = ("lfm2",)
    config_keys = ConfigKeys(
        sizes=tuple(key for key in SIZES if key != "intermediate_size"),  # the first ones call it block_ff_dim
        other_sizes=("intermediate_size", "block_ff_dim", "block_multiple_of", "conv_L_cache"),
        activation=SILU,
        norm_eps="norm_eps",
    )
    aliases: ClassVar = {
        "model.norm": ("embedding_norm",),
        "o_proj": ("out_proj",),
        "q_norm": ("q_layernorm",),
        "k_norm": ("k_layernorm",),
        "feed_forward.down_proj": ("w2",),
    }
    gguf = Architecture(("lfm2",), gguf_config, GGUF_NAMES)

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        attention = None if kind_of_layer(config, index) == "conv" else Attention(config, index, qk_norm=True)
        return Lfm2Layer(config, attention, self.make_feed_forward(index))

    def make_feed_forward(self, index: int) -> nn.Module:
        hf, size = self.config.hf, self.config.intermediate_size
        if hf.block_auto_adjust_ff_dim:
            size = int(hf.block_ffn_dim_multiplier * int(2 * size / 3))
            size = -(-size // hf.block_multiple_of) * hf.block_multiple_of
        return FeedForward(self.config, size)
