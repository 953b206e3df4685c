"""The language model of Qwen3-VL's MoE models: Qwen3's, with experts' shares that always sum to one."""

from dataclasses import replace

from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import llama_like
from nybble.models.families.qwen3 import Qwen3Moe, gguf_experts


class Qwen3VlMoe(Qwen3Moe):
    model_types = ("qwen3_vl_moe_text",)
    config_keys = replace(Qwen3Moe.config_keys, ignored=("layer_types", "norm_topk_prob", "sliding_window"))
    transformers_stacks_experts = False
    gguf = Architecture(("qwen3vlmoe",), lambda metadata: gguf_experts(metadata) | llama_like(metadata))
