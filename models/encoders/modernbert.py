"""ModernBERT: a Llama-like layer with LayerNorm, and on most layers a window that reaches both ways."""

from typing import ClassVar

from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.kernels.backend import Batch
from nybble.models.config import ConfigKeys, ModelConfig
from nybble.models.layers.attention import Attention
from nybble.models.layers.decoder import Decoder, DecoderLayer, MakeLayer
from nybble.models.layers.encoder import Encoder, HeadLayer
from nybble.models.layers.mlp import GatedMlp
from nybble.models.layers.norm import LayerNorm, ResidualSum
from nybble.models.layers.op import parameter

HEAD_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU", "tanh": "Tanh"}


def layer_norm(config: ModelConfig) -> LayerNorm:
    norm = LayerNorm(config.hidden_size, config.norm_eps)
    if not config.hf.norm_bias:
        norm.bias = parameter(config.hidden_size, fill=0.0)
    return norm


class ModernBertStack(Decoder):
    def __init__(self, config: ModelConfig, make_layer: MakeLayer) -> None:
        super().__init__(config, make_layer, layer_norm)
        self.embedding_norm = layer_norm(config)

    def forward(self, embedded: Tensor, batch: Batch) -> Tensor:
        return super().forward(self.embedding_norm(embedded), batch)


class ModernBert(Encoder):
    model_types = ("modernbert",)
    config_keys = ConfigKeys(activation="hidden_activation", norm_eps="norm_eps")
    aliases: ClassVar = {
        "model": ("model", ""),
        "embed_tokens": ("embeddings.tok_embeddings",),
        "embedding_norm": ("embeddings.norm",),
        "norm": ("final_norm",),
        "input_layernorm": ("attn_norm",),
        "self_attn": ("attn",),
        "qkv_proj": ("Wqkv",),
        "o_proj": ("Wo",),
        "post_attention_layernorm": ("mlp_norm",),
        "gate_up_proj": ("Wi",),
        "down_proj": ("Wo",),
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.classifier_pooling = config.hf.classifier_pooling

    def make_layer(self, index: int) -> nn.Module:
        config, hf = self.config, self.config.hf
        window = hf.local_attention // 2 + 1 if hf.layer_types[index] == "sliding_attention" else None
        attention = Attention(config, index, qkv_bias=hf.attention_bias, output_bias=hf.attention_bias, window=window)
        layer = DecoderLayer(config, attention, GatedMlp(config, hf.mlp_bias), layer_norm)
        if index == 0:  # the embedding has just been normed
            layer.input_layernorm = ResidualSum(config.hidden_size, config.norm_eps)
        return layer

    def make_decoder(self) -> Decoder:
        return ModernBertStack(self.config, self.make_layer)

    def classifier_layers(self) -> list[HeadLayer]:
        activation = self.config.hf.classifier_activation
        if activation not in HEAD_ACTIVATIONS:
            known = ", ".join(HEAD_ACTIVATIONS)
            raise CheckpointError(f"config.json has the classifier_activation {activation!r}. nybble runs {known}.")
        return [HeadLayer("head.dense", HEAD_ACTIVATIONS[activation], "head.norm"), HeadLayer("classifier")]
