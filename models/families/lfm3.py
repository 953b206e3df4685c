"""LFM3: LFM2 with windows on some attention layers, a gate on each head, and a norm after each sublayer too."""

import json
import logging
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config, two_ropes, windows
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.config import ModelConfig
from nybble.models.families import lfm2
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.elementwise import SIGMOID, Activate
from nybble.models.layers.linear import Gate
from nybble.models.layers.norm import PostNorm
from nybble.models.layers.residual import Residual
from nybble.models.layers.rope import LAYER_KINDS

log = logging.getLogger(__name__)


class Lfm3Attention(Attention):
    def __init__(self, config: ModelConfig, index: int) -> None:
        bias, window = config.hf.attention_bias, config.window_of(index)
        super().__init__(config, index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)
        self.g_proj = Gate(config.hidden_size, config.num_heads) if config.hf.use_attention_gate else None
        self.output_gate = Activate(SIGMOID)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        heads = self.attend(self.qkv_proj(x), batch)
        if self.g_proj:
            heads = self.output_gate(self.g_proj(x).view(-1, 1), heads.view(-1, self.head_dim)).view(heads.shape)
        return self.o_proj(heads)


class SandwichLayer(lfm2.Lfm2Layer):
    def __init__(self, config: ModelConfig, self_attn: Attention | None, feed_forward: nn.Module) -> None:
        super().__init__(config, self_attn, feed_forward)
        self.post_operator_norm = PostNorm(config.hidden_size)
        self.post_ffn_norm = PostNorm(config.hidden_size)

    def forward(self, x: Residual, batch: Batch) -> Residual:
        x = x + self.post_operator_norm(self.operator(self.operator_norm(x), batch))
        return x + self.post_ffn_norm(self.feed_forward(self.ffn_norm(x)))


def _respell(settings: dict[str, Any]) -> dict[str, Any]:
    ropes = settings.get("rope_scaling") or settings.get("rope_parameters")
    if not ropes:
        return settings
    if not ropes.keys() & set(LAYER_KINDS):
        raise CheckpointError(
            f"config.json has one rope for all layers, and LFM3 needs one for each of {' and '.join(LAYER_KINDS)}, "
            "under those keys of rope_parameters."
        )
    respelled = {kind: _respell_rope(settings, kind, ropes[kind]) for kind in LAYER_KINDS if ropes.get(kind)}
    return settings | {"rope_scaling": None, "rope_parameters": ropes | respelled}


def _respell_rope(settings: dict[str, Any], kind: str, rope: dict[str, Any]) -> dict[str, Any]:
    """The published checkpoints have code of their own, which they were trained with.

    There a partial_rotary_factor sets the lowest frequencies to zero, which transformers calls `proportional`.
    """
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    share = rope.get("partial_rotary_factor", settings.get("partial_rotary_factor"))
    if share in (None, 1) or scaling == "proportional":
        return rope
    if scaling not in ("default", "linear") or (scaling == "default" and rope.get("factor") not in (None, 1)):
        raise CheckpointError(
            f"config.json scales the partial rope of LFM3's {kind} layers with the rope_type {scaling!r}. "
            "nybble can scale it only as linear."
        )
    if scaling == "default" and not settings.get("auto_map"):
        override = json.dumps({"rope_parameters": {kind: {"rope_type": "proportional"}}})
        raise CheckpointError(
            f"config.json has a partial_rotary_factor in the default rope of {kind}. The published LFM3 models apply "
            "it and transformers ignores it, and no auto_map says whose code these weights were trained with. If they "
            f"come from a published model, give --hf-overrides '{override}'. If not, set that factor to 1."
        )
    log.info("As in the published LFM3's own code, partial_rotary_factor applies, which transformers' class ignores.")
    return rope | {"rope_type": "proportional"}


GGUF_NAMES = lfm2.GGUF_NAMES | {
    "model.norm": "output_norm",
    "self_attn.g_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
}


def _gguf_config(metadata: Metadata) -> Config:
    config, windowed = lfm2.gguf_config(metadata), windows(metadata, 1)
    kinds = zip(config["layer_types"], windowed["layer_types"], strict=True)
    return config | {
        "layer_types": ["conv" if kind == "conv" else attention for kind, attention in kinds],
        "sliding_window": windowed["sliding_window"],
        "rope_parameters": two_ropes(metadata, config["rope_parameters"]),
        "use_sandwich_norm": metadata.has_tensor("post_attention_norm.weight"),
        "use_attention_gate": metadata.has_tensor("attn_gate.weight"),
    }


class Lfm3(CausalLM):
    model_types = ("lfm3",)
    config_keys = replace(lfm2.Lfm2.config_keys, respell=_respell)
    aliases: ClassVar = {
        "model.norm": ("embedding_norm",),
        "g_proj": ("gate_proj", "g_proj"),
        "feed_forward.down_proj": ("w2",),
    }
    gguf = Architecture(("lfm3",), _gguf_config, GGUF_NAMES)

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        kind = lfm2.kind_of_layer(config, index, ("conv", "full_attention", "sliding_attention"))
        attention = None if kind == "conv" else Lfm3Attention(config, index)
        layer = SandwichLayer if config.hf.use_sandwich_norm else lfm2.Lfm2Layer
        return layer(config, attention, lfm2.FeedForward(config, config.intermediate_size))
