"""The type of each tensor: as llama-quantize chooses it when it has an importance matrix, or one for all."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nybble.quant.formats.ggml import STORED
from nybble.quant.gguf.layout import FileTensor
from nybble.quant.gguf.settings import Settings

# Where rows are no multiple of 256.
FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
UNROUNDED = {"ffn_gate_inp": "F32", "ffn_gate_inp_shexp": "F32", "position_embd": "F32", "per_layer_model_proj": "F16"}
VALUES = ("attn_v", "attn_qkv")
# general.file_type, from which programs take the name that they show.
FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q8_0": 7,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q2_K": 10,
    "Q3_K_S": 11,
    "Q3_K_M": 12,
    "Q3_K_L": 13,
    "Q4_K_S": 14,
    "Q4_K_M": 15,
    "Q5_K_S": 16,
    "Q5_K_M": 17,
    "Q6_K": 18,
    "Q2_K_S": 21,
    "IQ4_NL": 25,
    "IQ4_XS": 30,
    "BF16": 32,
    "Q3_K": 11,
    "Q4_K": 14,
    "Q5_K": 16,
}


@dataclass(frozen=True)
class Sizes:
    """What a recipe asks about a model."""

    num_layers: int
    num_experts: int
    queries_per_key: int  # in the first layer, and 0 if that has no attention
    is_70b: bool

    @classmethod
    def of(cls, settings: Settings) -> "Sizes":
        keys, kv_heads = settings.keys, settings.keys["attention.head_count_kv"]
        kv_heads = kv_heads[0] if isinstance(kv_heads, list) else kv_heads
        ratio = kv_heads and keys["attention.head_count"] // kv_heads
        num_layers, num_experts = keys["block_count"], keys.get("expert_count", 0)
        is_70b = settings.architecture in ("llama", "qwen2", "qwen2vl") and num_layers == 80 and ratio > 1
        return cls(num_layers, num_experts, ratio, is_70b)


def kind_of(tensor: FileTensor) -> str:
    return tensor.name.split(".")[-2]


def fitting(type_name: str, width: int) -> str:
    candidates = type_name, FALLBACKS.get(type_name, type_name), "F16"
    return next(name for name in candidates if width % STORED[name].block_size == 0)


def usual_type(recipe: str) -> str:
    return re.sub("_[SML]$", "", recipe)


def table_type(tensor: FileTensor, usual: str, head: str, is_tied: bool) -> str:
    """With a tied head, every embedding is stored as the head."""
    return fitting(head if is_tied or kind_of(tensor) == "output" else usual, tensor.shape[-1])


def recipe_types(tensors: Sequence[FileTensor], recipe: str, is_mix: bool, sizes: Sizes) -> dict[str, str]:
    """By tensor. Without `is_mix`, every matrix in the layers has the one type."""
    usual, is_tied = usual_type(recipe), all(kind_of(tensor) != "output" for tensor in tensors)
    values = [tensor for tensor in tensors if tensor.role != "parameter" and kind_of(tensor) in VALUES]

    def type_of(tensor: FileTensor) -> str:
        kind = kind_of(tensor) if tensor.role != "parameter" else None
        if kind is None or UNROUNDED.get(kind) == "F32":
            return "F32"
        if STORED[usual].block_size == 1:
            return usual
        if kind in UNROUNDED:
            return UNROUNDED[kind]
        if tensor.role == "table":
            return table_type(tensor, usual, "Q8_0" if usual == "Q8_0" else "Q6_K", is_tied)
        raised = None
        if is_mix and kind in VALUES:
            raised = _values(recipe, values.index(tensor), len(values), sizes)
        elif is_mix:
            raised = _other(recipe, kind, tensor.layer or 0, sizes)
        return fitting(raised or usual, tensor.shape[-1])

    return {tensor.name: type_of(tensor) for tensor in tensors}


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and the last eighth, and every third in between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _values(recipe: str, index: int, count: int, sizes: Sizes) -> str | None:
    """Of the `index`th of `count` value projections. The fewer the KV heads, the less it costs to raise them."""
    if sizes.num_experts == 8:
        return "Q8_0"
    is_narrow = sizes.queries_per_key >= 4
    raised = {
        "Q2_K": "Q4_K" if is_narrow else "Q3_K",
        "Q2_K_S": "Q4_K" if is_narrow else None,
        "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "IQ4_XS": "Q5_K" if is_narrow else None,
        "Q4_K_S": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more_bits(index, count) else None),
    }.get(recipe)
    return "Q5_K" if sizes.is_70b and (raised or usual_type(recipe)) in ("Q3_K", "Q4_K") else raised


def _other(recipe: str, kind: str, layer: int, sizes: Sizes) -> str | None:
    count = sizes.num_layers
    if kind.startswith("ffn_down"):
        return {
            "Q2_K": "Q3_K",
            "Q2_K_S": "Q4_K" if layer < count // 8 else None,
            "Q3_K_M": "Q5_K" if layer < count // 16 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if layer < count // 8 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _gets_more_bits(layer, count) else None),
        }.get(recipe)
    if sizes.num_experts == 8:  # as in Mixtral, where attention is a small share
        is_raised = recipe in ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M")
        return {"attn_k": "Q8_0", "attn_output": "Q5_K" if is_raised else None}.get(kind)
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(recipe) if kind == "attn_output" else None
