"""Ministral 3 and Devstral 2: Mistral, with queries that grow once a token lies beyond the original context."""

from torch import nn

from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf.architecture import Architecture, interleaved_rope
from nybble.models.checkpoint.gguf.config import Config, original_length
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.config import ConfigKeys
from nybble.models.families.llama import Llama
from nybble.models.layers.attention import Attention, QueryScaling
from nybble.models.layers.decoder import CausalLM, DecoderLayer
from nybble.models.layers.mlp import GatedMlp


def _gguf_config(metadata: Metadata) -> Config:
    """Mistral Small 3 is also converted to this architecture, and does not scale its queries."""
    config = Llama.gguf.config(metadata)
    if config.get("model_type") == "mixtral":
        return config
    beta = metadata.number("attention.temperature_scale", 0)
    if not beta:
        return config | {"model_type": "mistral"}
    scaling = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original_length(metadata)}
    return config | {"model_type": "ministral3", "rope_parameters": config["rope_parameters"] | scaling}


class Ministral3(CausalLM):
    model_types = ("ministral3",)
    config_keys = ConfigKeys(ignored=("layer_types",))
    gguf = Architecture(("mistral3",), _gguf_config, changes=interleaved_rope)

    def make_layer(self, index: int) -> nn.Module:
        config = self.config
        attention = Attention(config, index, window=config.window_of(index), query_scaling=self._query_scaling())
        return DecoderLayer(config, attention, GatedMlp(config))

    def _query_scaling(self) -> QueryScaling | None:
        rope = self.config.hf.rope_parameters
        beta, length = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
        if not beta:
            return None
        if type(beta) not in (int, float) or type(length) is not int or length < 1:
            raise CheckpointError(
                "config.json needs a number for llama_4_scaling_beta and a positive original_max_position_embeddings, "
                f"and has {beta!r} and {length!r}. Restore the one that came with the weights."
            )
        return QueryScaling(beta, length)
