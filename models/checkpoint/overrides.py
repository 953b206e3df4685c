"""`--hf-overrides`: changes to config.json, put where the model will read them."""

import warnings
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]
OUTER_KEYS = ("architectures", "model_type", "quantization_config", "tie_word_embeddings", "dtype", "torch_dtype")
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
# They are read for embeddings and scores, whatever the family.
POOLING_KEYS = ("classifier_from_token", "is_original_qwen3_reranker", "is_causal", "sentence_transformers")


def with_overrides(config: Settings, overrides: Mapping[str, Any]) -> Settings:
    """A change reaches the language model whether or not it, or the config, has a `text_config`."""
    outer = {key: value for key, value in overrides.items() if key != "text_config"}
    inner = overrides.get("text_config") or {}
    if not isinstance(inner, dict):
        return config | dict(overrides)
    if not isinstance(config.get("text_config"), dict):
        return _changed(config, outer | inner)
    for_text = {key: outer.pop(key) for key in list(outer) if key not in OUTER_KEYS and not key.endswith("_config")}
    return _merged(config, outer) | {"text_config": _changed(config["text_config"], for_text | inner)}


def _changed(config: Settings, changes: Settings) -> Settings:
    """Rope has an old and a new spelling, and what is stored in one must not outrank a change in the other."""
    _warn_of_unknown(config, changes)
    stored, given = config.get("rope_parameters"), changes.get("rope_parameters")
    if isinstance(stored, dict) and isinstance(given, dict) and given.keys() & {"rope_type", "type"}:
        # Another scaling inherits none of this one's settings.
        config = config | {"rope_parameters": {key: stored[key] for key in ROPE_KEYS if key in stored}}
    changed = _merged(config, changes)
    if "rope_scaling" in changes:
        changed["rope_scaling"] = changes["rope_scaling"] or {"rope_type": "default"}
    elif "rope_parameters" in changes:
        changed.pop("rope_scaling", None)
    parameters = changed.get("rope_parameters")
    if isinstance(parameters, dict) and "rope_theta" in parameters:
        changed["rope_theta"] = changes.get("rope_theta", parameters["rope_theta"])
        changed["rope_parameters"] = parameters | {"rope_theta": changed["rope_theta"]}
    return changed


def _merged(stored: Settings, changes: Settings) -> Settings:
    nested = [key for key, value in changes.items() if isinstance(value, dict) and isinstance(stored.get(key), dict)]
    return stored | changes | {key: _merged(stored[key], changes[key]) for key in nested}


def _warn_of_unknown(config: Settings, changes: Settings) -> None:
    from transformers import CONFIG_MAPPING

    kind = str(config.get("model_type"))
    defaults = dir(CONFIG_MAPPING[kind]) if kind in CONFIG_MAPPING else []
    if unknown := sorted(changes.keys() - {*config, *defaults, *OUTER_KEYS, *ROPE_KEYS, *POOLING_KEYS}):
        warnings.warn(
            f"--hf-overrides sets {', '.join(unknown)}, which this model's config does not have.", stacklevel=2
        )
