"""Muse Glimmer: Gemma's four norms a layer, gated attention, and rope only on the layers that have a window."""

from functools import partial

import torch
from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture, interleaved_rope
from nybble.models.checkpoint.gguf.config import Config, llama_like, windows
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.checkpoint.views import FLOATS
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.families import gemma3
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, Decoder, MakeLayer
from nybble.models.layers.elementwise import SIGMOID, Activate
from nybble.models.layers.linear import Linear, LMHead
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.norm import RMSNorm

GGUF_NAMES = gemma3.GGUF_NAMES | {"self_attn.gate_proj": "attn_gate"}
QK_NORM_WEIGHTS = "gguf_has_qk_norm_weights"  # the converter makes them up, to hold qk_scale_factor


class MuseAttention(Attention):
    def __init__(self, config: ModelConfig, index: int) -> None:
        hf, bias = config.hf, config.hf.attention_bias
        super().__init__(
            config,
            index,
            qkv_bias=bias,
            output_bias=bias,
            rope=bool(hf.layer_rope_theta[index]),  # transformers reads no base from it
            window=config.window_of(index),
            scale=hf.qk_scale_factor * config.head_dim**-0.5,
        )
        head_norm = partial(RMSNorm, self.head_dim, config.norm_eps, affine=getattr(hf, QK_NORM_WEIGHTS, False))
        self.q_norm, self.k_norm = head_norm(), head_norm()
        # The gate never has a bias, so it joins the other projections only if they have none.
        self.gate_proj = Linear(config.hidden_size, self.q_size) if bias else None
        if not bias:
            self.qkv_proj = Linear(config.hidden_size, [("gate_proj", self.q_size), *self.qkv_proj.parts])
        self.output_gate = Activate(SIGMOID)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x)
        if self.gate_proj:
            gates = self.gate_proj(x)
        else:
            gates, qkv = qkv[..., : self.q_size], qkv[..., self.q_size :]
        return self.o_proj(self.output_gate(gates, self.attend(qkv, batch)))


class MuseDecoder(Decoder):
    def __init__(self, config: ModelConfig, make_layer: MakeLayer) -> None:
        super().__init__(config, make_layer, logit_scale=config.hf.output_multiplier)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)  # only the layers' norms are stored less one
        self.embed_norm = RMSNorm(config.hidden_size, config.norm_eps, affine=False)

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        return super().forward(self.embed_norm(embedded), batch)


def _gguf_config(metadata: Metadata) -> Config:
    config = llama_like(metadata) | windows(metadata, 4)
    rope = config["rope_parameters"]
    base = rope["rope_theta"] = metadata.number("rope.freq_base_swa", rope["rope_theta"])
    return config | {
        "layer_rope_theta": [base if kind == "sliding_attention" else 0 for kind in config["layer_types"]],
        "qk_scale_factor": 1.0,
        QK_NORM_WEIGHTS: True,
        "post_norm_eps": 1e-8,  # no file states it
        "output_multiplier": metadata.number("logit_scale"),
        "final_logit_softcapping": float(metadata.number("final_logit_softcapping", 0)),
    }


def _as_original(config: Config, store: GgufStore) -> Config:
    def weights(index: int, part: str) -> Tensor:
        return store.claim(f"blk.{index}.attn_{part}_norm.weight", FLOATS).read().float()

    scales = torch.cat([weights(index, "q") * weights(index, "k") for index in range(config["num_hidden_layers"])])
    if len(scales.unique()) > 1:
        raise CheckpointError(f"{store.name} has weights in its norms of queries and keys, which Muse Glimmer lacks.")
    return {key: value for key, value in config.items() if key != QK_NORM_WEIGHTS} | {
        "qk_scale_factor": float(scales[0])
    }


class MuseGlimmer(CausalLM):
    model_types = ("muse_glimmer_text",)
    config_keys = ConfigKeys(activation="hidden_activation", norm_offset=1.0)
    gguf = Architecture(("muse-glimmer",), _gguf_config, GGUF_NAMES, interleaved_rope, _as_original)

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        return gemma3.GemmaLayer(config, MuseAttention(config, index), GatedMlp(config), config.hf.post_norm_eps)

    def make_decoder(self) -> Decoder:
        return MuseDecoder(self.config, self.make_layer)

    def make_head(self) -> LMHead:
        return LMHead(self.config.hidden_size, self.config.vocab_size, self.config.hf.final_logit_softcapping)
