"""A GGUF model's family and config, from the file alone."""

from nybble.errors import CheckpointError
from nybble.models.checkpoint.gguf.architecture import Architecture
from nybble.models.checkpoint.gguf.config import Config
from nybble.models.checkpoint.gguf.metadata import Metadata
from nybble.models.checkpoint.gguf.pooling import pooling_settings
from nybble.models.checkpoint.gguf.store import GgufStore
from nybble.models.checkpoint.views import FLOATS
from nybble.models.config import GGUF_ORIGIN
from nybble.models.encoders import GGUF_ENCODERS
from nybble.models.families import GGUF_FAMILIES
from nybble.models.wrapped.gguf import WRAPPED_ARCHITECTURES

TOWERS = ("v.", "a.", "mm.", "model.vision_tower.")  # Ollama keeps them in the model's file
# Inputs are not rounded as the quantizer planned, and the KV cache has scales of its own.
UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")
NATIVE = GGUF_FAMILIES | GGUF_ENCODERS
ARCHITECTURES = {name: family.gguf for name, family in NATIVE.items()} | WRAPPED_ARCHITECTURES


def architecture_of(store: GgufStore) -> Architecture:
    name = store.header.get("general.architecture", str, "")
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{store.header.origin} has the architecture {name or 'unnamed'!r:.60}, which nybble does not support. "
            f"It runs GGUF files of these: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def read_gguf_config(store: GgufStore) -> Config:
    """As config.json would be. The tensors that are no part of that model are no longer `unclaimed`."""
    architecture = architecture_of(store)
    metadata = Metadata(store, store.header.metadata["general.architecture"])
    config = {GGUF_ORIGIN: store.header.origin, **architecture.config(metadata)}
    if family := NATIVE.get(metadata.architecture):
        config.setdefault("model_type", family.model_types[0])
    config |= pooling_settings(metadata, is_encoder=metadata.architecture in GGUF_ENCODERS)
    metadata.refuse_unread()
    unused = *TOWERS, "mtp.", *(f"blk.{index}." for index in range(metadata.num_layers, metadata.num_blocks))
    store.unclaimed -= {name for name in store.tensors if name.startswith(unused) or name.endswith(UNUSED_SCALES)}
    if any(store.tensors[name].dtype not in FLOATS for name in store.unclaimed):
        config["quantization_config"] = {"quant_method": "gguf"}
    return config
