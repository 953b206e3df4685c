"""One file for each family. Any subclass of `CausalLM` in this folder is found by its `model_types`."""

import pkgutil
import re
from importlib import import_module
from typing import Any

from nybble.errors import CheckpointError
from nybble.models.config import ModelConfig, read_config, text_settings
from nybble.models.layers.decoder import CausalLM

FAMILIES: dict[str, type[CausalLM]] = {
    model_type: value
    for file in pkgutil.iter_modules(__path__)
    for value in vars(import_module(f"{__name__}.{file.name}")).values()
    if isinstance(value, type) and issubclass(value, CausalLM)
    for model_type in vars(value).get("model_types", ())
}
# Types with a vision tower whose text_config may name any family, and the one that it means if it names none.
WRAPPERS = {"mistral3": "mistral", "llava": "llama", "idefics3": "llama", "smolvlm": "llama"}
GGUF_FAMILIES = {name: family for family in FAMILIES.values() if vars(family).get("gguf") for name in family.gguf.names}
# Each model_type and GGUF architecture that a family runs.
NATIVE_NAMES = frozenset([*FAMILIES, *WRAPPERS, *GGUF_FAMILIES, *(name.removesuffix("_text") for name in FAMILIES)])
WRITES_TEXT = re.compile(r"(.*)(ForCausalLM|ForConditionalGeneration|LMHeadModel)", re.IGNORECASE)


def config_of(stored: dict[str, Any], name: str) -> ModelConfig:
    """`stored` is config.json, and `name` the model's, for errors."""
    listed = stored.get("architectures") or []
    architectures = list(map(str, listed if isinstance(listed, list) else [listed]))
    named = [found[1].lower() for found in map(WRITES_TEXT.fullmatch, architectures) if found]
    family = stated = str(stored.get("model_type") or next(iter(named), "")).lower()
    if stated in WRAPPERS:
        family = str(text_settings(stored).get("model_type") or WRAPPERS[stated])
    if f"{family}_text" in FAMILIES:
        family = f"{family}_text"
    known = {model_type.removesuffix("_text").replace("_", "") for model_type in (*FAMILIES, *WRAPPERS)}
    if family not in FAMILIES or (architectures and not known & {stem.replace("_", "") for stem in named}):
        raise CheckpointError(
            f"{name} has the architecture {', '.join(architectures) or 'unnamed'} (model_type {stated!r}), which "
            f"nybble does not support. It runs the causal language models of these types: {', '.join(FAMILIES)}."
        )
    return read_config(family, FAMILIES[family].config_keys, stored, name)


def build_model(config: ModelConfig) -> CausalLM:
    return FAMILIES[config.family](config)
