"""config.json, in its old or new spelling, as the few numbers that the layers need."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from nybble.errors import CheckpointError
from nybble.models.rope import Rope, join_rope_spellings, read_rope

# transformers has a default for each, and a default size would only be contradicted by the tensors.
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
LISTS_BY_LAYER = ("layer_types", "no_rope_layers")
NOT_ARCHITECTURE = ("model_type", "quantization_config", "compression_config", "dtype", "torch_dtype", "auto_map")


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    tied_head: bool
    rope: Rope
    stored_dtype: torch.dtype
    extra: Any  # transformers' config, for what only one family has


def read_config(family: str, stored: dict[str, Any], name: str) -> ModelConfig:
    from transformers import AutoConfig

    def invalid(problem: str) -> CheckpointError:
        return CheckpointError(f"config.json of {name} {problem}. Restore the one that came with the weights.")

    for key in (*SIZES, "num_key_value_heads", "head_dim", "max_position_embeddings"):
        value = stored.get(key)
        if (key in SIZES or value is not None) and (type(value) is not int or value < 1):
            raise invalid(f"needs a positive whole number for {key}, and has {value!r}")
    settings = copy.deepcopy({key: value for key, value in stored.items() if key not in NOT_ARCHITECTURE})
    if isinstance(window := settings.get("sliding_window"), int) and window < 1:  # some tools' way to say none
        settings["sliding_window"] = None
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(settings.get(key) or {}, dict):
            raise invalid(f"needs an object for {key}, and has {settings[key]!r}")
    try:
        config = AutoConfig.for_model(family, **join_rope_spellings(settings))
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        rope = read_rope(config, head_dim)
    except CheckpointError:
        raise
    except Exception as error:  # transformers' checks raise many types
        raise invalid(f"is not valid for {family}: {' '.join(str(error).split())}") from None
    if config.hidden_act.lower() not in ("silu", "swish"):
        raise CheckpointError(f"{name} uses the activation {config.hidden_act!r}. nybble runs {family} only with silu.")
    if 2 * len(rope.frequencies) > head_dim:  # the kernels would write past the head
        raise invalid(
            f"has rope turn {2 * len(rope.frequencies)} of a head's {head_dim} values: see partial_rotary_factor"
        )
    if not rope.frequencies.isfinite().all():
        raise invalid("has a rope scaling factor that gives no finite frequencies")
    if not config.rms_norm_eps >= 0:
        raise invalid(f"needs an rms_norm_eps of 0 or more, and has {config.rms_norm_eps}")
    for key in LISTS_BY_LAYER:
        if isinstance(listed := getattr(config, key, None), list) and len(listed) < config.num_hidden_layers:
            raise invalid(f"has {config.num_hidden_layers} layers, and {len(listed)} entries in {key}")
    num_kv_heads = config.num_key_value_heads or config.num_attention_heads
    if config.num_attention_heads % num_kv_heads:
        raise invalid(f"has {config.num_attention_heads} heads, no multiple of its {num_kv_heads} num_key_value_heads")
    is_float16 = str(stored.get("dtype") or stored.get("torch_dtype")).removeprefix("torch.") == "float16"
    return ModelConfig(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        tied_head=bool(config.tie_word_embeddings),
        rope=rope,
        stored_dtype=torch.float16 if is_float16 else torch.bfloat16,
        extra=config,
    )
