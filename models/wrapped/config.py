"""config.json as transformers reads it, and the class of transformers that runs it. No checkpoint's code ever runs."""

import copy
from functools import partial
from typing import Any

import torch

from nybble.errors import CheckpointError, UnsupportedError
from nybble.kernels.operands import Activation
from nybble.models.config import MAX_LAYERS, ConfigKeys, ModelConfig, Wrapped, find_problem, stored_dtype, text_settings
from nybble.models.layers.rope import Rope, join_rope_spellings

# These name code to fetch, or settings that are ours to make.
DROPPED_KEYS = {
    *("auto_map", "quantization_config", "compression_config", "dtype", "torch_dtype", "return_dict"),
    *("attn_implementation", "_attn_implementation", "experts_implementation", "_experts_implementation"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}
PAGED_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
CHECKED_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
UNSTATED_CONTEXT = 2048
MIN_LIMITED_CONTEXT = 1024  # a model that is exact only for less is of no use


class CannotRunError(Exception):
    """Its message completes "... cannot run through transformers' modules:"."""


def refusal(name: str, class_name: str, model_type: str, reason: object) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has the architecture {class_name} (model_type {model_type!r}), which nybble does not support through "
        f"transformers' modules: {reason}. Use another model."
    )


def in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.240}".rstrip(".")


def read_wrapped_config(whole: dict[str, Any], model_type: str, name: str, why: str) -> ModelConfig:
    """`whole` is config.json, and `why` the reason that no native family runs it."""
    import transformers

    def invalid(problem: str) -> CheckpointError:
        return CheckpointError(f"config.json of {name} {problem}. Restore the one that came with the weights.")

    class_name = _class_name(whole, model_type, name)
    refuse = partial(refusal, name, class_name, model_type)
    sizes = {key: value for key, value in text_settings(whole).items() if key in CHECKED_SIZES}
    if problem := find_problem(sizes, ConfigKeys(), needs_sizes=False):
        raise invalid(problem)
    try:
        config_class: Any = transformers.CONFIG_MAPPING[model_type]
        config = config_class.from_dict(config_class._decode_special_floats(_cleaned(whole)))
        text = config.get_text_config(decoder=True)
        keys = "vocab_size", "hidden_size", "num_hidden_layers"
        vocab_size, hidden_size, num_layers = (getattr(text, key, 1) for key in keys)
    except Exception as error:  # transformers' checks raise many types
        raise invalid(f"is not valid for {model_type} ({in_short(error)})") from None
    if num_layers > MAX_LAYERS:
        raise invalid(f"has {num_layers} layers, and nybble runs up to {MAX_LAYERS}")
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - PAGED_LAYER_TYPES):
        raise refuse(f"its {others[0]} layers keep more than keys and values between tokens")
    if getattr(text, "prefix_lm", False):  # no trace shows it: transformers' caller must mark the prompt
        raise refuse("it was trained to read its prompt in both directions (prefix_lm)")
    try:
        rope = _read_context(text)
    except CannotRunError as reason:
        raise refuse(reason) from None
    return ModelConfig(
        family=model_type,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        num_layers=num_layers,
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
        rope=rope,
        window_rope=rope,
        stored_dtype=stored_dtype(text_settings(whole)),
        hf=text,
        wrapped=Wrapped(name, class_name, config, why),
        # Only the native layers read these. The model's own config has the heads that its trace has shown.
        intermediate_size=hidden_size,
        num_heads=1,
        num_kv_heads=1,
        head_dim=1,
        norm_eps=0.0,
        norm_offset=0.0,
        activation=Activation(),
    )


def _class_name(whole: dict[str, Any], model_type: str, name: str) -> str:
    import transformers
    from transformers.models.auto import modeling_auto as auto

    tables = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    candidates = [table[model_type] for table in tables if model_type in table]
    listed = whole.get("architectures") or []
    architectures = list(map(str, listed if isinstance(listed, list) else [listed]))
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{name} has the architecture {', '.join(architectures) or 'unnamed'} (model_type {model_type!r}), which "
            f"nybble does not support: neither it nor transformers {transformers.__version__} has that model, and a "
            "checkpoint's own code is never run. A newer transformers may have it."
        )
    stated = {architecture.lower() for architecture in architectures}
    writers = {class_name.lower(): class_name for table in tables for class_name in table.values()}
    if not candidates:  # the text model of a multimodal one may be listed only under the latter's type
        listed = [writers[architecture] for architecture in stated & writers.keys()]
        candidates = [kind for kind in listed if getattr(transformers, kind).config_class.model_type == model_type]
    if not candidates or whole.get("is_encoder_decoder") or (stated and not stated & writers.keys()):
        raise UnsupportedError(
            f"{name} has the architecture {', '.join(architectures) or 'unnamed'} (model_type {model_type!r}), which "
            "nybble does not support: it is none of transformers' causal language models. Use another model."
        )
    return next((candidate for candidate in candidates if candidate.lower() in stated), candidates[0])


def _cleaned(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in DROPPED_KEYS}
    kept = {key: _cleaned(value) if isinstance(value, dict) else copy.deepcopy(value) for key, value in kept.items()}
    pad_token_id, vocab_size = kept.get("pad_token_id"), kept.get("vocab_size")
    if isinstance(pad_token_id, int) and isinstance(vocab_size, int) and pad_token_id >= vocab_size:
        kept["pad_token_id"] = None  # torch asserts on it, and nothing is padded
    return join_rope_spellings(kept)


def _read_context(text: Any) -> Rope:
    """The model turns its own queries and keys, so this tells the engine only the lengths."""
    length = next((getattr(text, key) for key in CONTEXT_KEYS if getattr(text, key, None)), UNSTATED_CONTEXT)
    parameters = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    if any(own.get("rope_type") == "longrope" for own in by_layer_type):
        raise CannotRunError("it has longrope for one kind of layer")
    scaling, original = parameters.get("rope_type"), parameters.get("original_max_position_embeddings") or length
    if scaling == "default" and parameters.get("factor") not in (None, 1):
        raise CannotRunError("its config.json has a rope scaling factor but no rope_type")
    if scaling in ("linear", "yarn"):  # many configs keep the length from before scaling
        length = max(length, int(original * (parameters.get("factor") or 1)))
    for reason, limit in _limits(text).items():
        if limit < min(length, MIN_LIMITED_CONTEXT):
            raise CannotRunError(f"{reason} after {limit} tokens")
        length = min(length, limit)
    return Rope(torch.empty(0), 1.0, length, short_length=original if scaling == "longrope" else None)


def _limits(text: Any) -> dict[str, int]:
    """Llama 4's. Up to these lengths it is an ordinary decoder."""
    limits = {}
    if "chunked_attention" in (getattr(text, "layer_types", None) or ()) and text.attention_chunk_size:
        limits["its attention starts a new chunk"] = text.attention_chunk_size
    if getattr(text, "attn_temperature_tuning", False) and not all(text.no_rope_layers):
        limits["it scales its queries by the cache's length"] = int(text.floor_scale) - 1
    return limits
