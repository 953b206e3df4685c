"""Granite: Llama with constant multipliers on the embedding, the attention scores, each sublayer and the logits."""

from torch import nn

from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture, interleaved_rope
from nybble.models.checkpoint.gguf.config import Config, llama_like
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.config import ModelConfig
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import CausalLM, Decoder, DecoderLayer
from nybble.models.layers.elementwise import Add
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.residual import Residual


class GraniteLayer(DecoderLayer):
    def __init__(self, config: ModelConfig, self_attn: Attention, mlp: GatedMlp) -> None:
        super().__init__(config, self_attn, mlp)
        self.scale_attention = Add(config.hf.residual_multiplier)
        self.scale_mlp = Add(config.hf.residual_multiplier)

    def forward(self, x: Residual, batch: Batch) -> Residual:
        x = x + self.scale_attention(self.self_attn(self.input_layernorm(x), batch))
        return x + self.scale_mlp(self.mlp(self.post_attention_layernorm(x)))


def _gguf_config(metadata: Metadata) -> Config:
    if not metadata.flag("rope.scaling.finetuned", True):
        raise metadata.unsupported("rope.scaling.finetuned", "is false, which in Granite means no rope")
    config = llama_like(metadata)
    return config | {
        "embedding_multiplier": metadata.number("embedding_scale", 1.0),
        "attention_multiplier": metadata.number("attention.scale", config["head_dim"] ** -0.5),
        "residual_multiplier": metadata.number("residual_scale", 1.0),
        "logits_scaling": metadata.number("logit_scale"),
    }


class Granite(CausalLM):
    model_types = ("granite",)
    gguf = Architecture(("granite",), _gguf_config, changes=interleaved_rope)

    def make_layer(self, index: int) -> nn.Module:
        config, hf = self.config, self.config.hf
        bias = hf.attention_bias
        attention = Attention(config, index, qkv_bias=bias, output_bias=bias, scale=hf.attention_multiplier)
        return GraniteLayer(config, attention, GatedMlp(config, bias=hf.mlp_bias))

    def make_decoder(self) -> Decoder:
        embedding_scale, logit_scale = self.config.hf.embedding_multiplier, 1 / self.config.hf.logits_scaling
        return Decoder(self.config, self.make_layer, embedding_scale=embedding_scale, logit_scale=logit_scale)
