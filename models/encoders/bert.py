"""BERT: learned positions and token types, and a LayerNorm after each sum. RoBERTa and DistilBERT differ little."""

from typing import ClassVar

from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.pooling import ENCODER_TENSOR_NAMES, encoder_outline
from nybble.models.config import ConfigKeys
from nybble.models.layers.attention import Attention
from nybble.models.layers.encoder import Encoder, HeadLayer, PostNormLayer, PostNormStack, positions_after_padding
from nybble.models.layers.mlp import Mlp


class Bert(Encoder):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    config_keys = ConfigKeys(
        ignored=("num_key_value_heads", "head_dim"), norm_eps="layer_norm_eps", positions="learned"
    )
    fixed_settings: ClassVar = {"position_embedding_type": "absolute", "is_decoder": False}
    aliases: ClassVar = {
        "model": ("bert", "roberta", ""),
        "embed_tokens": ("embeddings.word_embeddings",),
        "embed_positions": ("embeddings.position_embeddings",),
        "embed_token_types": ("embeddings.token_type_embeddings",),
        "norm": ("embeddings.LayerNorm",),
        "layers": ("encoder.layer",),
        "self_attn": ("attention",),
        "qkv_proj": ("self.qkv",),
        "o_proj": ("output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "mlp": ("",),
        "up_proj": ("intermediate.dense",),
        "down_proj": ("output.dense",),
        "mlp_norm": ("output.LayerNorm",),
    }
    qkv_names: ClassVar = ("query", "key", "value")
    # RoBERTa's files are these too, without the positions that it skips.
    gguf = Architecture(
        ("bert",),
        encoder_outline,
        ENCODER_TENSOR_NAMES | {"self_attn.query": "attn_q", "self_attn.key": "attn_k", "self_attn.value": "attn_v"},
    )
    model: PostNormStack

    def make_layer(self, index: int) -> nn.Module:
        attention = Attention(self.config, index, qkv_bias=True, output_bias=True, rope=False)
        attention.qkv_proj.parts = tuple((name, attention.q_size) for name in self.qkv_names)
        return PostNormLayer(self.config, attention, Mlp(self.config, bias=True))

    def make_decoder(self) -> PostNormStack:
        num_token_types = self.config.hf.type_vocab_size if "embed_token_types" in self.aliases else 0
        return PostNormStack(self.config, self.make_layer, self.config.rope.context_length, num_token_types)

    def embed(self, batch: Batch, token_types: Tensor) -> Tensor:
        return self.model.embed(batch.token_ids, batch.positions, token_types)

    def classifier_layers(self) -> list[HeadLayer]:
        return [HeadLayer("bert.pooler.dense", "Tanh"), HeadLayer("classifier")]


class Roberta(Bert):
    model_types: ClassVar[tuple[str, ...]] = ("roberta", "xlm-roberta", "camembert")

    @property
    def pad_token_id(self) -> int:
        return self.config.hf.pad_token_id or 0

    @property
    def max_tokens(self) -> int:
        return super().max_tokens - self.pad_token_id - 1

    def embed(self, batch: Batch, token_types: Tensor) -> Tensor:
        return self.model.embed(batch.token_ids, positions_after_padding(batch, self.pad_token_id), token_types)

    def classifier_layers(self) -> list[HeadLayer]:
        return [HeadLayer("classifier.dense", "Tanh"), HeadLayer("classifier.out_proj")]


class DistilBert(Bert):
    model_types = ("distilbert",)
    config_keys = ConfigKeys(
        sizes=("vocab_size", "dim", "hidden_dim", "n_layers", "n_heads"),
        intermediate_size="hidden_dim",
        activation="activation",
        norm_eps=1e-12,
        positions="learned",
    )
    aliases: ClassVar = {
        "model": ("distilbert", ""),
        **{name: Bert.aliases[name] for name in ("embed_tokens", "embed_positions", "norm", "self_attn")},
        "layers": ("transformer.layer",),
        "o_proj": ("out_lin",),
        "attention_norm": ("sa_layer_norm",),
        "mlp": ("ffn",),
        "up_proj": ("lin1",),
        "down_proj": ("lin2",),
        "mlp_norm": ("output_layer_norm",),
    }
    qkv_names: ClassVar = ("q_lin", "k_lin", "v_lin")

    def classifier_layers(self) -> list[HeadLayer]:
        return [HeadLayer("pre_classifier", "ReLU"), HeadLayer("classifier")]
