"""The model whose hidden states are pooled: an encoder, or a native decoder without its LM head."""

from dataclasses import replace
from typing import Any

import torch

from nybble.errors import CheckpointError
from nybble.models.checkpoint.names import ALIASES
from nybble.models.checkpoint.source import Source
from nybble.models.config import ModelConfig, read_config, text_settings
from nybble.models.encoders import ENCODERS
from nybble.models.families import FAMILIES, NATIVE_NAMES, WRITES_TEXT, build_model, config_of
from nybble.models.layers.decoder import CausalLM
from nybble.models.pooling.config import architectures_of, has_pooling_settings

OWN_CODE = {"AutoModel", "AutoModelForSequenceClassification"}
OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice", "ColBERT")


def is_pooling_model(source: Source, stored: dict[str, Any]) -> bool:
    """Whether it was saved to make embeddings or scores, and not to write text. `stored` is its config."""
    names = architectures_of(stored)
    writes_text = any(map(WRITES_TEXT.fullmatch, names))
    is_bare = str(stored.get("model_type")) in NATIVE_NAMES and any(name.endswith("Model") for name in names)
    return ((is_encoder(stored) or is_bare) and not writes_text) or has_pooling_settings(source, stored)


def is_encoder(stored: dict[str, Any]) -> bool:
    return str(stored.get("model_type")) in ENCODERS


def is_two_way(stored: dict[str, Any]) -> bool:
    """Whether a token sees those after it. Some decoders were retrained so."""
    settings = text_settings(stored)
    is_retrained = settings.get("use_bidirectional_attention") in (True, "all") or settings.get("is_causal") is False
    return is_encoder(stored) or is_retrained


def backbone_config(stored: dict[str, Any], name: str) -> ModelConfig:
    """`stored` is config.json, and `name` the model's, for errors."""
    if head := next((head for head in architectures_of(stored) if head.endswith(OTHER_HEADS)), None):
        raise CheckpointError(f"{name} is a {head}, and nybble makes only one vector or one score for a text.")
    return _encoder_config(stored, name) if is_encoder(stored) else _decoder_config(stored, name)


def build_backbone(config: ModelConfig) -> CausalLM:
    if config.family in ENCODERS:
        model: CausalLM = ENCODERS[config.family](config)
    else:
        model = build_model(config)
        prefixes = *model.aliases.get("model", ALIASES["model"]), ""  # a model with no head is saved with none
        vars(model)["aliases"] = {**model.aliases, "model": prefixes}
    return model


def _encoder_config(stored: dict[str, Any], name: str) -> ModelConfig:
    family = ENCODERS[stored["model_type"]]
    for key, value in family.fixed_settings.items():
        if stored.get(key) not in (None, value):
            raise CheckpointError(
                f"{name} has {key} {stored[key]!r:.60} in its config, which nybble cannot run. Use another model."
            )
    config = read_config(stored["model_type"], family.config_keys, family.usual_settings(stored), name)
    # Their activations are small, so on a GPU float16's three more bits cost nothing.
    is_bfloat16 = "bfloat16" in str(stored.get("dtype") or stored.get("torch_dtype"))
    return replace(config, tied_head=False, stored_dtype=torch.bfloat16 if is_bfloat16 else torch.float16)


def _decoder_config(stored: dict[str, Any], name: str) -> ModelConfig:
    stated = str(stored.get("model_type"))
    if stated not in NATIVE_NAMES:
        raise CheckpointError(
            f"{name} has the architecture {', '.join(architectures_of(stored)) or 'unnamed'} (model_type {stated!r}), "
            f"which nybble does not support for embeddings or scores. It runs these encoders: {', '.join(ENCODERS)}; "
            f"and these decoders: {', '.join(FAMILIES)}."
        )
    if OWN_CODE & set(stored.get("auto_map") or ()) and "is_causal" not in stored:
        raise CheckpointError(
            f"{name} has model code of its own (auto_map), which nybble does not run. If that is {stated} with "
            """two-way attention, give --hf-overrides '{"is_causal": false}', and if it is plain, true."""
        )
    settings = {key: value for key, value in stored.items() if key != "architectures"}
    if stated == "gemma3_text" and stored.get("use_bidirectional_attention"):  # its window is the width of both sides
        settings |= {"use_bidirectional_attention": False, "sliding_window": stored.get("sliding_window", 0) // 2 + 1}
    elif stored.get("is_causal") is False and stored.get("sliding_window"):  # and this one leaves the token itself out
        settings["sliding_window"] = stored["sliding_window"] + 1
    return replace(config_of(settings, name, "native"), tied_head=False)
