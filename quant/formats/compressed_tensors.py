"""compressed-tensors, as llm-compressor writes it. W = (value - zero) * weight_scale, with signed values."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nybble.kernels.bits import unpack_fields
from nybble.kernels.weights import IntegerWeight, WeightSpec
from nybble.models.checkpoint.checkpoint import Settings, lowercase
from nybble.models.checkpoint.views import FLOATS
from nybble.quant.formats.base import StoredModule, StoredWeight, autoround_tool, unsupported
from nybble.quant.formats.fp4 import open_fp4
from nybble.quant.formats.fp8 import open_fp8
from nybble.quant.formats.scale_grid import ScaleGrid

LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
FOLDED_TRANSFORMS = ("weight_input", "weight_output")  # the others must be applied to activations
KERNEL_WIDTHS = (2, 3, 4, 8)


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        self._schemes = list((settings.get("config_groups") or {}).values())
        layout = lowercase(settings, "format", default="dense")
        for name in {layout, *(lowercase(scheme, "format", default=layout) for scheme in self._schemes)}:
            if name not in LAYOUTS:
                raise unsupported(f"the compressed-tensors format {name}")
        if (sparsity := lowercase(settings.get("sparsity_config") or {}, "format", default="dense")) != "dense":
            raise unsupported(f"the sparse format {sparsity}")
        for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            if any(lowercase(step, "location") not in FOLDED_TRANSFORMS for step in transform.get("apply") or []):
                raise unsupported(f"a {transform.get('type')} transform of activations (transform_config)")
        self.name = f"compressed-tensors ({layout})"
        self.tool = autoround_tool(settings) or f"compressed-tensors {settings.get('version') or ''}".strip()

    def open(self, module: StoredModule) -> StoredWeight | None:
        module.ignore("input_scale", "input_zero_point", "output_scale", "output_zero_point")
        if module.dtype("weight") in FLOATS and module.has("weight_scale"):
            raise unsupported(f"compressed-tensors weights that were saved uncompressed ({module.name})")
        scheme = self._scheme_of(module.stored_name)
        weights, inputs = scheme.get("weights") or {}, scheme.get("input_activations") or {}
        block = weights.get("block_structure") or (1, weights.get("group_size"))
        if isinstance(block, str):
            block = [int(side) for side in block.split("x")]
        w8a8 = inputs.get("num_bits") == 8 and inputs.get("type") == weights.get("type")
        if module.dtype("weight_packed") == torch.uint8:
            return open_fp4(module)
        if module.has("weight_packed", "weight_shape", "weight_global_scale") or module.dtype("weight") == torch.int8:
            return open_integer(module, weights, block, w8a8)
        if weights.get("symmetric", True):
            module.ignore("weight_zero_point")
        return open_fp8(module, block, w8a8)

    def _scheme_of(self, name: str) -> Settings:
        def names_it(target: str) -> bool:
            return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name

        kind = "Embedding" if name.endswith("embed_tokens") else "Linear"
        by_name = (scheme for scheme in self._schemes if any(map(names_it, scheme.get("targets") or [])))
        by_kind = (scheme for scheme in self._schemes if kind in (scheme.get("targets") or []))
        return next(by_name, None) or next(by_kind, {})


def _open_fields(module: StoredModule, stated_bits: int) -> tuple[int, Callable[[], Tensor]]:
    """The width of the values, and a function that reads them with half their range added."""
    n, k = module.out_features, module.in_features
    if module.dtype("weight") == torch.int8:
        module.ignore("weight_shape")
        weight = module.claim("weight", [torch.int8], (n, k))

        def read_bytes() -> Tensor:
            fields = weight.read().view(torch.uint8).add_(2 ** (stated_bits - 1))
            if int(fields.max()) >= 2**stated_bits:
                raise module.store.contradiction(weight, f"has values of more than config.json's {stated_bits} bits")
            return fields

        return stated_bits, read_bytes
    packed = module.claim("weight_packed", [torch.int32])
    shape = module.claim("weight_shape", None, (2,)) if module.has("weight_shape") else None
    bits = next((width for width in (stated_bits, *range(1, 9)) if packed.shape == (n, -(-k * width // 32))), None)
    if bits is None:
        raise module.store.wrong_shape(packed, str([n, -(-k * stated_bits // 32)]))

    def read_words() -> Tensor:
        if shape is not None and (stored := shape.read().tolist()) != [n, k]:
            raise module.store.contradiction(shape, f"is {stored}, where config.json implies {[n, k]}")
        return unpack_fields(packed.read(), bits, k)

    return bits, read_words


def open_integer(module: StoredModule, weights: Settings, block: Sequence[object], w8a8: bool) -> StoredWeight:
    n, k = module.out_features, module.in_features
    bits, read_fields = _open_fields(module, weights.get("num_bits", 8))
    kernel_bits = next(width for width in KERNEL_WIDTHS if width >= bits)
    grid = ScaleGrid.open(module, "weight_scale", block)
    num_groups, zero_point = grid.shape[1], None
    if module.dtype("weight_zero_point") == torch.int32:
        zero_point = module.claim("weight_zero_point", None, (-(-n * bits // 32), num_groups))
    elif module.has("weight_zero_point") or not weights.get("symmetric", True):
        zero_point = module.claim("weight_zero_point", [torch.int8], grid.tensor.shape)
    reordered = lowercase(weights, "actorder") in ("group", "dynamic", "true") and num_groups > 1
    g_idx = module.claim("weight_g_idx", None, (k,)) if reordered or module.has("weight_g_idx") else None
    w8a8 = w8a8 and bits == 8 and num_groups == 1 and zero_point is None

    def read() -> IntegerWeight:
        codes, scales, order = read_fields(), grid.read(), None
        if g_idx is not None and not (g_idx.read() == -1).all():  # -1: allocated, and never filled in
            order, size = module.sort_by_group(g_idx, num_groups)
            if size != grid.group_size:
                raise module.store.contradiction(g_idx, f"has groups of {size}, not config.json's {grid.group_size}")
        if zero_point is None:
            zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
        elif zero_point.dtype == torch.int32:  # packed along the outputs
            zeros = unpack_fields(zero_point.read().T, bits, n).T.contiguous()
        else:
            zeros = grid.per_row(zero_point.read().view(torch.uint8) + 2 ** (bits - 1))
        return IntegerWeight(
            codes=codes if order is None else codes.index_select(1, order),
            scales=scales,
            zeros=zeros,
            bits=kernel_bits,
            group_size=grid.group_size,
            column_order=order,
            eight_bit_inputs=w8a8,
        )

    return StoredWeight(WeightSpec("integer", n, k, kernel_bits, grid.group_size, reordered, w8a8), read)
