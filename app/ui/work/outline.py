"""A plain checkpoint of which only the shape is known, so that a model can be sized with no download."""

import json
import math
from collections.abc import Sequence
from typing import Any

from nybble.quant.checkpoint.source import Source


class Outline(Source):
    """config.json, and the header of a bfloat16 weights file. For the Llama and Qwen3 families."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        super().__init__(name)
        self._config, entries, end = config, {}, 0
        for tensor, shape in _shapes(config).items():
            start, end = end, end + 2 * math.prod(shape)
            entries[f"{tensor}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries).encode()
        self._start = len(header).to_bytes(8, "little") + header
        self._size = len(self._start) + end

    def first_of(self, file_names: Sequence[str]) -> str | None:
        return next((each for each in file_names if each in ("config.json", "model.safetensors")), None)

    def read_json(self, file_name: str) -> dict[str, Any] | None:
        return self._config if file_name == "config.json" else None

    def size(self, file_name: str) -> int:
        return self._size

    def read_into(self, file_name: str, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._start[offset : offset + len(buffer)]


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    tables = ["model.embed_tokens", *["lm_head"] * (not config["tie_word_embeddings"])]
    return {
        **{
            f"model.layers.{index}.{name}": layer[name]
            for index in range(config["num_hidden_layers"])
            for name in layer
        },
        **dict.fromkeys(tables, (config["vocab_size"], hidden)),
        "model.norm": (hidden,),
    }
