"""nybble's own format, for trellis-coded weights and the few integer ones beside them. docs/trellis.md specifies it."""

from collections.abc import Callable

import torch
from torch import Tensor

from nybble.errors import CheckpointError
from nybble.kernels.bits import packed_bytes, unpack_fields
from nybble.kernels.trellis import BLOCK, MAGNITUDES, fits_trellis
from nybble.kernels.weights import IntegerWeight, TrellisWeight, WeightSpec
from nybble.models.checkpoint.checkpoint import Settings
from nybble.models.checkpoint.tensor_files import StoredTensor
from nybble.models.layers.linear import Embedding, Linear
from nybble.models.layers.mla import HeadsLinear
from nybble.quant.formats.base import StoredModule, StoredWeight

VERSION = 1
INTEGER_BITS = (4, 8)
# A TrellisWeight's vectors, and the suffix of each.
SCALES = {"scales": "weight_row_scale", "output_scales": "weight_output_scale", "input_scales": "weight_input_scale"}
SCALE_DTYPE = torch.bfloat16  # they are rounded before the codes are chosen, so range matters and precision does not


class Trellis:
    name, tool = "trellis", "nybble"

    def __init__(self, settings: Settings) -> None:
        version = settings.get("version")
        if type(version) is not int or version < 1:
            raise ValueError(f"the trellis format's version must be a whole number from 1, not {version!r:.40}")
        if version > VERSION:
            raise CheckpointError(
                f"This checkpoint is in version {version} of the trellis format, and this nybble reads up to version "
                f"{VERSION}. Upgrade nybble."
            )

    def open(self, module: StoredModule) -> StoredWeight | None:
        if module.has(*SCALES.values()):
            return _open_trellis(module)
        return _open_integers(module) if module.has("weight_packed", "weight_scale", "weight_zero_point") else None


def takes_rows_apart(linear: Linear, row_order: Callable[[], Tensor] | None) -> bool:
    """Whether the model needs single rows of this matrix, which the rotation has mixed in blocks."""
    if isinstance(linear, Embedding | HeadsLinear):
        return True
    if row_order is None:
        return False
    order = row_order()
    starts = order[::BLOCK, None] // BLOCK * BLOCK
    return not torch.equal(order, (starts + torch.arange(BLOCK)).flatten())


def _claim_codes(module: StoredModule, widths: tuple[int, ...]) -> tuple[StoredTensor, int]:
    """And their bits, which the length of a row tells."""
    shapes = [(module.out_features, packed_bytes(module.in_features, bits)) for bits in widths]
    packed = module.claim("weight_packed", [torch.uint8], *shapes)
    return packed, widths[shapes.index((packed.shape[0], packed.shape[1]))]


def _open_trellis(module: StoredModule) -> StoredWeight:
    n, k = module.out_features, module.in_features
    packed, bits = _claim_codes(module, tuple(MAGNITUDES))
    if not fits_trellis(n, k):
        raise module.store.damaged(packed, f"is trellis-coded, but {BLOCK} does not divide both {n} and {k}")
    vectors = [
        module.claim(name, [SCALE_DTYPE], (size,)) for name, size in zip(SCALES.values(), (n, n, k), strict=True)
    ]

    def read() -> TrellisWeight:
        rows, outputs, inputs = map(module.read_finite, vectors)
        codes = unpack_fields(packed.read(), bits, k)
        return TrellisWeight(codes=codes, bits=bits, scales=rows[:, None], output_scales=outputs, input_scales=inputs)

    return StoredWeight(WeightSpec("trellis", n, k, bits, k), read)


def _open_integers(module: StoredModule) -> StoredWeight:
    n, k = module.out_features, module.in_features
    packed, bits = _claim_codes(module, INTEGER_BITS)
    scales = module.claim("weight_scale", [torch.float16])
    if len(scales.shape) != 2 or scales.shape[0] != n or not scales.shape[1] or k % scales.shape[1]:
        raise module.store.wrong_shape(scales, f"[{n}, a divisor of {k}]")
    zeros, group_size = module.claim("weight_zero_point", [torch.uint8], scales.shape), k // scales.shape[1]

    def read() -> IntegerWeight:
        points = zeros.read()
        if int(points.max()) >= 2**bits:
            raise module.store.damaged(zeros, f"holds a zero point that has more than {bits} bits")
        codes, factors = unpack_fields(packed.read(), bits, k), module.read_finite(scales)
        return IntegerWeight(codes=codes, zeros=points, scales=factors, bits=bits, group_size=group_size)

    return StoredWeight(WeightSpec("integer", n, k, bits, group_size), read)
