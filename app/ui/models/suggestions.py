"""A short list of openly licensed chat models. Their shapes are here, so that sizing them needs no network."""

from dataclasses import dataclass
from typing import Any

SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "head_dim": 64, "max_position_embeddings": 8192}
QWEN = {"model_type": "qwen3_5_text", "vocab_size": 248320, "head_dim": 256, "max_position_embeddings": 262144}
QWEN_MOE = QWEN | {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8}
GEMMA_MOE = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
}
SHAPE = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)


@dataclass(frozen=True)
class Suggestion:
    name: str
    about: str
    num_weights: int  # in its files, with any vision tower and draft head
    settings: dict[str, Any]  # of its text model
    shape: tuple[int, ...]  # in the order of SHAPE
    abilities: tuple[str, ...] = ("Images", "Tools", "Reasoning")

    @property
    def config(self) -> dict[str, Any]:
        return self.settings | dict(zip(SHAPE, self.shape, strict=True))


# From the weakest to the strongest.
SUGGESTIONS = (
    Suggestion(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "Quick on any CPU. Simple questions in English.",
        362_000_000,
        SMOLLM2,
        (32, 960, 2560, 15, 5, True),
        abilities=(),
    ),
    Suggestion(
        "Qwen/Qwen3.5-0.8B",
        "Tiny, and it reads images.",
        870_000_000,
        QWEN | {"linear_num_value_heads": 16},
        (24, 1024, 3584, 8, 2, True),
    ),
    Suggestion(
        "Qwen/Qwen3.5-2B",
        "Rewrites and summarizes, in many languages. Suits a laptop.",
        2_300_000_000,
        QWEN | {"linear_num_value_heads": 16},
        (24, 2048, 6144, 8, 2, True),
    ),
    Suggestion(
        "Qwen/Qwen3.5-4B",
        "A capable all-rounder, for a small GPU.",
        4_700_000_000,
        QWEN,
        (32, 2560, 9216, 16, 4, True),
    ),
    Suggestion(
        "Qwen/Qwen3.5-9B",
        "Stronger at code and maths. Best on a GPU.",
        9_700_000_000,
        QWEN,
        (32, 4096, 12288, 16, 4, False),
    ),
    Suggestion(
        "google/gemma-4-26B-A4B-it",
        "An MoE that reads 4 billion weights for a token, so it is quick for its size.",
        25_800_000_000,
        GEMMA_MOE | {"moe_intermediate_size": 704},
        (30, 2816, 2112, 16, 8, True),
    ),
    Suggestion(
        "Qwen/Qwen3.6-35B-A3B",
        "An MoE for coding agents. It runs on a small GPU too, with its experts offloaded.",
        36_000_000_000,
        QWEN_MOE | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        (40, 2048, 512, 16, 2, False),
    ),
    Suggestion(
        "Qwen/Qwen3.8-27B",
        "The strongest here, for a large GPU.",
        27_800_000_000,
        QWEN | {"linear_num_value_heads": 48},
        (64, 5120, 17408, 24, 4, False),
    ),
)
