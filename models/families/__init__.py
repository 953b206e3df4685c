"""One file for each family. Any subclass of `CausalLM` in this folder is found by its `model_types`."""

import pkgutil
import re
from importlib import import_module
from typing import Any

from nybble.errors import CheckpointError, UnsupportedError
from nybble.models.config import GGUF_ORIGIN, ModelConfig, read_config, text_settings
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


def config_of(stored: dict[str, Any], name: str, impl: str = "auto") -> ModelConfig:
    """`stored` is config.json, `name` the model's, for errors, and `impl` the value of --model-impl."""
    listed = stored.get("architectures") or []
    architectures = list(map(str, listed if isinstance(listed, list) else [listed]))
    named = [found[1].lower() for found in map(WRITES_TEXT.fullmatch, architectures) if found]
    family = stated = str(stored.get("model_type") or next(iter(named), "")).lower()
    if stated in WRAPPERS:
        family = str(text_settings(stored).get("model_type") or WRAPPERS[stated])
    if f"{family}_text" in FAMILIES:
        family = f"{family}_text"
    known = {model_type.removesuffix("_text").replace("_", "") for model_type in (*FAMILIES, *WRAPPERS)}
    is_native = family in FAMILIES and (not architectures or known & {stem.replace("_", "") for stem in named})
    if impl == "transformers":
        return _wrapped_config(stored, stated, name, "--model-impl asks for them")
    if is_native and (impl == "native" or GGUF_ORIGIN in stored):
        return read_config(family, FAMILIES[family].config_keys, stored, name)
    if is_native:
        return _native_config_or_else(stored, family, stated, name)
    if impl == "native":
        raise UnsupportedError(
            f"{name} has the architecture {', '.join(architectures) or 'unnamed'} (model_type {stated!r}), which "
            f"nybble does not support with --model-impl native. Leave that out. Native are: {', '.join(FAMILIES)}."
        )
    return _wrapped_config(stored, stated, name, "it has no native family")


def _native_config_or_else(stored: dict[str, Any], family: str, stated: str, name: str) -> ModelConfig:
    """A variant that its family refuses goes to transformers' modules, if they run it correctly."""
    try:
        config = read_config(family, FAMILIES[family].config_keys, stored, name)
        build_model(config)
    except UnsupportedError as variant:
        try:
            config = _wrapped_config(stored, stated, name, f"its native family refuses it ({variant})")
            build_model(config)
        except CheckpointError as error:
            raise UnsupportedError(f"{variant} {error}") from None
    return config


def _wrapped_config(stored: dict[str, Any], model_type: str, name: str, why: str) -> ModelConfig:
    from nybble.models.wrapped.config import read_wrapped_config

    return read_wrapped_config(stored, model_type, name, why)


def build_model(config: ModelConfig) -> CausalLM:
    if config.wrapped:
        from nybble.models.wrapped.model import WrappedModel

        return WrappedModel(config)
    return FAMILIES[config.family](config)
