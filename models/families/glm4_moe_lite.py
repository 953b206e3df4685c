"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that have experts."""

from dataclasses import replace

from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.families import deepseek_v3


def _gguf_config(metadata: Metadata) -> Config:
    config = deepseek_v3.gguf_config(metadata)
    kinds = ["dense" if index < config["first_k_dense_replace"] else "sparse" for index in range(metadata.num_layers)]
    return config | {"mlp_layer_types": kinds}


class Glm4MoeLite(deepseek_v3.DeepseekV3):
    model_types = ("glm4_moe_lite",)
    config_keys = replace(deepseek_v3.DeepseekV3.config_keys, positions="partial rope")
    gguf = Architecture(("glm4moelite",), _gguf_config, deepseek_v3.GGUF_NAMES)  # Ollama's. llama.cpp's is deepseek2

    def has_experts(self, index: int) -> bool:
        return self.config.hf.mlp_layer_types[index] == "sparse"
