"""nomic-bert: BERT with rope, a gated MLP, and no biases in its projections."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from nybble.kernels.backend import Batch
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config, rope_parameters
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.checkpoint.gguf.pooling import ENCODER_TENSOR_NAMES, encoder_outline
from nybble.models.config import ConfigKeys
from nybble.models.layers.attention import Attention
from nybble.models.layers.encoder import Encoder, PostNormLayer, PostNormStack
from nybble.models.layers.mlp import GatedMlp

# transformers' keys, and those of the model's own code, which its first files have.
OWN_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "max_trained_positions",
}


def _gguf_config(metadata: Metadata) -> Config:
    config = encoder_outline(metadata)
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    return config | {"rope_parameters": rope_parameters(metadata, head_dim)}


class NomicBert(Encoder):
    model_types = ("nomic_bert",)
    config_keys = ConfigKeys(norm_eps="layer_norm_eps")
    fixed_settings: ClassVar = {
        **dict.fromkeys(("prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "moe_every_n_layers"), False),
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1,
        "rotary_emb_scale_base": None,
    }
    aliases: ClassVar = {
        "model": ("nomic_bert", "bert", ""),
        "embed_tokens": ("embeddings.word_embeddings",),
        "embed_token_types": ("embeddings.token_type_embeddings",),
        "norm": ("emb_ln",),
        "layers": ("encoder.layers",),
        "self_attn": ("attn",),
        "qkv_proj": ("Wqkv",),
        "o_proj": ("out_proj",),
        "attention_norm": ("norm1",),
        "down_proj": ("fc2",),
        "mlp_norm": ("norm2",),
    }
    gguf = Architecture(
        ("nomic-bert",), _gguf_config, ENCODER_TENSOR_NAMES | {"mlp.fc12": "ffn_gate", "mlp.fc11": "ffn_up"}
    )
    model: PostNormStack

    @classmethod
    def usual_settings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        settings = {usual: stored[own] for usual, own in OWN_KEYS.items() if stored.get(own)} | dict(stored)
        if "rope_parameters" not in stored and "rotary_emb_base" in stored:
            settings["rope_theta"] = stored["rotary_emb_base"]
        return settings

    def make_layer(self, index: int) -> nn.Module:
        mlp = GatedMlp(self.config)
        mlp.gate_up_proj.parts = (("fc12", mlp.size), ("fc11", mlp.size))
        return PostNormLayer(self.config, Attention(self.config, index), mlp)

    def make_decoder(self) -> PostNormStack:
        return PostNormStack(self.config, self.make_layer, 0, self.config.hf.type_vocab_size)

    def embed(self, batch: Batch, token_types: Tensor) -> Tensor:
        return self.model.embed(batch.token_ids, batch.positions, token_types)
