"""One file per family, found by config.json's model_type."""

from nybble.errors import CheckpointError
from nybble.kernels.backend import Backend
from nybble.models.config import ModelConfig, read_config
from nybble.models.decoder import Decoder
from nybble.models.families.llama import Llama
from nybble.models.families.mistral import Mistral
from nybble.models.families.phi3 import Phi3
from nybble.models.families.qwen2 import Qwen2
from nybble.models.families.qwen3 import Qwen3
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
}


def config_of(checkpoint: Checkpoint) -> ModelConfig:
    name, listed = checkpoint.source.name, checkpoint.config.get("architectures") or []
    architectures = [str(each) for each in (listed if isinstance(listed, list) else [listed])]
    named = [each.lower().removesuffix("forcausallm") for each in architectures]
    family = str(checkpoint.config.get("model_type") or next(iter(named), "")).lower()
    if family not in FAMILIES or (named and not any(each in FAMILIES for each in named)):
        raise CheckpointError(
            f"{name} has the architecture {', '.join(architectures) or 'unnamed'} (model_type {family!r}), which "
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
