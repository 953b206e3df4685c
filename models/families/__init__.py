"""One file per family, found by config.json's model_type."""

import re

from nybble.errors import CheckpointError
from nybble.kernels.backend import Backend
from nybble.models.config import ModelConfig, read_config, text_settings
from nybble.models.decoder import Decoder
from nybble.models.families.gemma3 import Gemma3
from nybble.models.families.gemma4 import Gemma4
from nybble.models.families.gpt2 import Gpt2
from nybble.models.families.gpt_oss import GptOss
from nybble.models.families.llama import Llama
from nybble.models.families.mistral import Mistral
from nybble.models.families.mixtral import Mixtral
from nybble.models.families.opt import Opt
from nybble.models.families.phi3 import Phi3
from nybble.models.families.qwen2 import Qwen2
from nybble.models.families.qwen3 import Qwen3
from nybble.models.families.qwen3_5 import Qwen35, Qwen35Moe
from nybble.models.families.qwen3_moe import Qwen3Moe
from nybble.models.families.smollm3 import SmolLM3
from nybble.models.loader import Loader
from nybble.quant.checkpoint.checkpoint import Checkpoint

FAMILIES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "phi3": Phi3,
    "smollm3": SmolLM3,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "gpt_oss": GptOss,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen2_5_vl_text": Qwen2,
    "qwen3_vl_text": Qwen3,
    "gpt2": Gpt2,
    "opt": Opt,
}
# Types with a vision tower whose text_config may name any family, and the one that it means if it names none.
CARRIERS = {"mistral3": "mistral", "llava": "llama"}
WRITES_TEXT = re.compile(r"(.*)(ForCausalLM|ForConditionalGeneration|LMHeadModel)", re.IGNORECASE)


def config_of(checkpoint: Checkpoint) -> ModelConfig:
    name, listed = checkpoint.source.name, checkpoint.config.get("architectures") or []
    architectures = [str(each) for each in (listed if isinstance(listed, list) else [listed])]
    named = [found[1].lower() for found in map(WRITES_TEXT.fullmatch, architectures) if found]
    family = stated = str(checkpoint.config.get("model_type") or next(iter(named), "")).lower()
    if stated in CARRIERS:
        family = str(text_settings(checkpoint.config).get("model_type") or CARRIERS[stated])
    family = f"{family}_text" if f"{family}_text" in FAMILIES else family
    known = {each.removesuffix("_text").replace("_", "") for each in (*FAMILIES, *CARRIERS)}
    if family not in FAMILIES or (architectures and not known & {each.replace("_", "") for each in named}):
        raise CheckpointError(
            f"{name} has the architecture {', '.join(architectures) or 'unnamed'} (model_type {stated!r}), which "
            f"nybble does not support. It runs the causal language models of these types: {', '.join(FAMILIES)}."
        )
    return read_config(family, checkpoint.config, name)


def describe_model(
    checkpoint: Checkpoint, config: ModelConfig, backend: Backend, quantization: str | None, threads: int
) -> Decoder:
    """The model with every tensor's name, type and shape checked, and none read: `model.loader.load()` does that."""
    loader = Loader(checkpoint, backend, quantization, threads)
    model = FAMILIES[config.family](loader, config)
    loader.check_leftovers()
    return model
