"""GGUF: each matrix has a ggml type of its own, and stays in it."""

from collections import Counter
from dataclasses import dataclass, replace

from nybble.errors import CheckpointError, OptionError
from nybble.kernels.backend import Backend
from nybble.kernels.weights import CodebookWeight, IntegerWeight, WeightSpec
from nybble.models.checkpoint.checkpoint import Settings
from nybble.models.checkpoint.gguf.checkpoint import architecture_of
from nybble.models.checkpoint.gguf.store import BlockTensor, GgufStore
from nybble.models.checkpoint.gguf.views import add_views
from nybble.models.checkpoint.store import TensorStore
from nybble.models.checkpoint.views import FLOATS
from nybble.models.families import FAMILIES
from nybble.models.layers.decoder import CausalLM
from nybble.quant.formats.base import StoredModule, StoredWeight
from nybble.quant.formats.fp8 import open_fp8
from nybble.quant.formats.ggml import BLOCK_TYPES


class Gguf:
    name, tool = "GGUF", "not recorded"

    def __init__(self, settings: Settings) -> None:
        pass

    def open(self, module: StoredModule) -> StoredWeight | None:
        tensor = module.claim("weight", None)
        if not isinstance(tensor, BlockTensor):
            return open_fp8(module, (None, None), eight_bit_inputs=False)
        factor = module.claim("weight_scale", FLOATS) if module.has("weight_scale") else None

        def read() -> IntegerWeight | CodebookWeight:
            weight = read_blocks(module.store, tensor)
            if factor and not weight.scales.mul_(module.read_finite(factor)).isfinite().all():
                raise module.store.damaged(factor, "is too large")
            return weight

        return StoredWeight(spec_of(tensor), read)


@dataclass
class TypeSize:
    type: str
    count: int = 0  # of tensors
    stored_bytes: int = 0
    memory_bytes: int = 0


def name_gguf_tensors(model: CausalLM, store: GgufStore) -> None:
    """Afterwards the store has every tensor of the model under its usual name."""
    try:
        add_views(model, store, architecture_of(store), lambda matrix: read_blocks(store, matrix).dequantize())
    except CheckpointError:
        if not (model.config.wrapped and model.config.family in FAMILIES):
            raise
        raise OptionError(
            f"The tensors of {store.name} do not fit transformers' modules for {model.config.family}. "
            "Leave --model-impl out, and its native family reads them."
        ) from None


def sizes_by_type(store: GgufStore, backend: Backend) -> list[TypeSize]:
    """Of the tensors that the model uses, once they are named. The type that fills most of the file comes first."""
    in_memory: Counter[str] = Counter()
    for view in store.views.values():
        if isinstance(view, BlockTensor):
            in_memory[view.name] += backend.choose_kernel(spec_of(view)).num_bytes
        else:
            in_memory[view.name] += view.num_bytes
    sizes: dict[str, TypeSize] = {}
    for name, info in store.infos.items():
        if name in in_memory:
            size = sizes.setdefault(info.type.name, TypeSize(info.type.name))
            size.count += 1
            size.stored_bytes += info.num_bytes
            size.memory_bytes += in_memory[name]
    return sorted(sizes.values(), key=lambda size: -size.stored_bytes)


def spec_of(matrix: BlockTensor) -> WeightSpec:
    spec = BLOCK_TYPES[matrix.type_name].spec(matrix.shape[0], matrix.width)
    return replace(spec, reordered=matrix.column_order is not None)


def read_blocks(store: TensorStore, matrix: BlockTensor) -> IntegerWeight | CodebookWeight:
    weight = BLOCK_TYPES[matrix.type_name].decode(matrix.read())
    assert isinstance(weight, IntegerWeight | CodebookWeight)
    floats = (tensor for tensor in weight.row_tensors.values() if tensor.is_floating_point())
    if not all(tensor.isfinite().all() for tensor in floats):
        raise store.damaged(matrix, "has a scale that is NaN or infinity")
    return replace(weight, column_order=matrix.column_order)
