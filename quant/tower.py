"""Finds a vision tower's tensors in a checkpoint. Quantized ones are decoded, since transformers' modules run them."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from nybble.errors import CheckpointError
from nybble.models.checkpoint.views import FLOATS
from nybble.models.vision.tower import Readers, Tower
from nybble.quant.formats import WeightReader
from nybble.quant.formats.base import StoredWeight


def usual_name(name: str) -> str:
    """Versions of transformers differ in how they nest a tower."""
    return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")


def claim_tower(tower: Tower, reader: WeightReader) -> Readers:
    """Checks every tensor against the files' headers, and reads none."""
    store = reader.checkpoint.store
    stored_modules = {_module_name(tower, name): name.rpartition(".")[0] for name in store.tensors}
    readers: dict[str, Callable[[], Tensor]] = {}
    for name, shape in tower.shapes.items():
        path, _, attribute = name.rpartition(".")
        if (stored_module := stored_modules.get(usual_name(name).rpartition(".")[0])) is None:
            raise CheckpointError(f"Its weights lack the vision tower's {name}. Use a checkpoint that kept the tower.")
        if isinstance(tower.model.get_submodule(path), nn.Linear) and attribute == "weight":
            readers[name] = partial(_decoded, reader.open(reader.module(stored_module, *shape)))
        else:
            readers[name] = store.claim(f"{stored_module}.{attribute}", FLOATS, shape).read
    own = [name for name in store.unclaimed if _module_name(tower, name).partition(".")[0] in tower.family.modules]
    # Old checkpoints also hold buffers, and SigLIP's head, which no projector reads.
    store.refuse_leftovers([name for name in own if name.endswith("weight") and ".head." not in name])
    return readers


def _module_name(tower: Tower, tensor_name: str) -> str:
    name = usual_name(tensor_name)
    for stored, own in tower.family.renamed.items():
        if name.startswith(stored):
            name = own + name.removeprefix(stored)
    return name.rpartition(".")[0]


def _decoded(weight: StoredWeight) -> Tensor:
    return weight.read().dequantize()
