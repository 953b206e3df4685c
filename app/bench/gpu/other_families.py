"""The sizes of published models that are not shaped like Llama, cut to one layer of each kind."""

from typing import Any

WINDOW_THEN_FULL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_E2B = {"vocab_size": 262144, "hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8}
# By the name on the command line: the name in a report, and the config.
OTHER_SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt-oss": (
        "gpt-oss-20b",
        WINDOW_THEN_FULL
        | {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
        | {"num_attention_heads": 64, "num_local_experts": 32},
    ),
    "qwen3.5": (
        "Qwen3.5-35B-A3B",
        {"model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 2048, "num_attention_heads": 16}
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "gemma4": (
        "Gemma 4 E2B",
        WINDOW_THEN_FULL
        | GEMMA4_E2B
        | {"model_type": "gemma4_text", "num_key_value_heads": 1, "final_logit_softcapping": 30.0},
    ),
}
