"""config.json, in its old or new spelling, as the few numbers that the layers need."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from nybble.errors import CheckpointError
from nybble.kernels.operands import Activation
from nybble.models.rope import Rope, join_rope_spellings, read_ropes

# transformers has a default for each, and a default size would only be contradicted by the tensors.
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES_OF_FAMILY = {
    "gpt2": ("vocab_size", "n_embd", "n_layer", "n_head"),
    "opt": ("vocab_size", "hidden_size", "ffn_dim", "num_hidden_layers", "num_attention_heads"),
    "qwen3_5_moe_text": ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
}
OTHER_SIZES = (
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "num_experts_per_tok", "linear_conv_kernel_dim"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads"),
)
LISTS_BY_LAYER = ("layer_types", "no_rope_layers")
NOT_ARCHITECTURE = ("model_type", "quantization_config", "compression_config", "dtype", "torch_dtype", "auto_map")
# Keys that other families read, and that transformers' code for this one does not.
IGNORED_BY_FAMILY = {
    **dict.fromkeys(("gpt2", "opt"), ("num_key_value_heads", "head_dim", "hidden_act")),
    **dict.fromkeys(("mixtral", "qwen3_moe"), ("layer_types",)),
}
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation("gelu_tanh")),
    **{name: Activation(name) for name in ("gelu", "relu")},
    "quick_gelu": Activation("silu", slope=1.702),
}


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int  # of the first layer, as is the next
    head_dim: int
    norm_eps: float
    activation: Activation
    tied_head: bool
    rope: Rope
    window_rope: Rope  # of the layers that have a window
    stored_dtype: torch.dtype
    extra: Any  # transformers' config, for what only one family has
    gain_offset: float = 0.0  # some families store each norm's gain less one

    def window_of(self, index: int) -> int | None:
        """On every layer, unless the config lists their kinds."""
        kinds = getattr(self.extra, "layer_types", None)
        return getattr(self.extra, "sliding_window", None) if not kinds or kinds[index] == "sliding_attention" else None


def text_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint that also holds a vision tower, the part about its language model."""
    if not isinstance(inner := stored.get("text_config"), dict):
        return stored
    outer = {key: stored[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if stored.get(key)}
    return inner | outer


def heads_of(config: Any, index: int) -> tuple[int, int]:
    """A layer's key and value heads, and their size, by transformers' config."""
    layer = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads, head_dim


def read_config(family: str, whole: dict[str, Any], name: str) -> ModelConfig:
    from transformers import AutoConfig

    def invalid(problem: str) -> CheckpointError:
        return CheckpointError(f"config.json of {name} {problem}. Restore the one that came with the weights.")

    stored, sizes = text_settings(whole), SIZES_OF_FAMILY.get(family, SIZES)
    for key in (*sizes, *OTHER_SIZES):
        value, is_needed = stored.get(key), key in sizes and stored is whole  # a text_config leaves its defaults out
        if (is_needed or value is not None) and (type(value) is not int or value < 1):
            raise invalid(f"needs a positive whole number for {key}, and has {value!r}")
    ignored = (*NOT_ARCHITECTURE, *IGNORED_BY_FAMILY.get(family, ()))
    settings = copy.deepcopy({key: value for key, value in stored.items() if key not in ignored})
    if family == "gemma3_text" and stored is not whole:  # beside a vision tower, transformers' head has no cap
        settings["final_logit_softcapping"] = None
    if isinstance(window := settings.get("sliding_window"), int) and window < 1:  # some tools' way to say none
        settings["sliding_window"] = None
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(settings.get(key) or {}, dict):
            raise invalid(f"needs an object for {key}, and has {settings[key]!r}")
    try:
        config = AutoConfig.for_model(family, **join_rope_spellings(settings))
        for key in LISTS_BY_LAYER:
            if isinstance(listed := getattr(config, key, None), list) and len(listed) < config.num_hidden_layers:
                raise invalid(f"has {config.num_hidden_layers} layers, and {len(listed)} entries in {key}")
        heads = [heads_of(config, index) for index in range(config.num_hidden_layers)]
        ropes = read_ropes(config, [head_dim for _, head_dim in heads])
    except CheckpointError:
        raise
    except Exception as error:  # transformers' checks raise many types
        raise invalid(f"is not valid for {family}: {' '.join(str(error).split())}") from None
    activation = _first_of(config, "hidden_activation" if "gemma" in family else "hidden_act", "activation_function")
    if str(activation).lower() not in ACTIVATIONS:
        raise CheckpointError(f"{name} uses the activation {activation!r}. nybble runs {', '.join(ACTIVATIONS)}.")
    eps = config.layer_norm_epsilon if family == "gpt2" else 1e-5 if family == "opt" else config.rms_norm_eps
    if not eps >= 0:
        raise invalid(f"needs an rms_norm_eps of 0 or more, and has {eps}")
    for num_kv_heads, _ in heads:
        if config.num_attention_heads % num_kv_heads:
            raise invalid(
                f"has {config.num_attention_heads} heads, no multiple of its {num_kv_heads} num_key_value_heads"
            )
    is_float16 = str(stored.get("dtype") or stored.get("torch_dtype")).removeprefix("torch.") == "float16"
    mlp_key = {"gpt2": "n_inner", "opt": "ffn_dim"}.get(family, "intermediate_size")
    return ModelConfig(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=_first_of(config, mlp_key) or 4 * config.hidden_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=heads[0][0],
        head_dim=heads[0][1],
        norm_eps=eps,
        activation=ACTIVATIONS[activation.lower()],
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
        rope=ropes[0],
        window_rope=ropes[1],
        stored_dtype=torch.float16 if is_float16 else torch.bfloat16,
        extra=config,
    )


def _first_of(config: Any, *keys: str) -> Any:
    return next(filter(None, (getattr(config, key, None) for key in keys)), None)
