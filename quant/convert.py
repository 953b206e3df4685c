"""`--quantization`: plain weights are rounded as they are read, a few rows at a time and with no calibration."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from nybble.kernels.memory import allocate
from nybble.kernels.weights import Kind, QuantizedWeight, Weight, WeightSpec, row_slices
from nybble.quant.formats.base import Module, StoredWeight
from nybble.quant.formats.dense import claim_dense
from nybble.quant.methods.fp8 import round_to_fp8
from nybble.quant.methods.nf4 import round_to_nf4
from nybble.quant.methods.rtn import round_to_integers


@dataclass(frozen=True)
class Conversion:
    kind: Kind
    bits: int
    group_size: int | None  # None: one group per row
    encode: Callable[[Tensor], QuantizedWeight]


CONVERSIONS = {
    "int4": Conversion("integer", 4, 64, partial(round_to_integers, bits=4, group_size=64, shrinks=(1.0, 0.95, 0.9))),
    "int8": Conversion("integer", 8, 128, partial(round_to_integers, bits=8, group_size=128)),
    "fp8": Conversion("fp8", 8, None, round_to_fp8),
    "nf4": Conversion("table", 4, 64, partial(round_to_nf4, group_size=64)),
}
HEAD_CONVERSION = "int8"


def open_converted(module: Module, name: str, threads: int) -> StoredWeight:
    conversion, tensor, n, k = CONVERSIONS[name], claim_dense(module), module.out_features, module.in_features

    def encode(rows: slice) -> QuantizedWeight:
        values = tensor.read(rows).float()
        if not values.sum().isfinite():
            raise module.store.damaged(tensor, "holds NaN or infinity")
        return conversion.encode(values)

    def read() -> Weight:
        sample = encode(slice(0, 1))
        row = {field: getattr(sample, field) for field in sample.ROW_FIELDS}
        fields: dict = {field: allocate((n, value.shape[1]), value.dtype) for field, value in row.items()}

        def fill(rows: slice) -> None:
            part = encode(rows)
            for field, whole in fields.items():
                whole[rows] = getattr(part, field)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, row_slices(n, k)))
        return replace(sample, **fields)  # type: ignore[return-value]

    return StoredWeight(WeightSpec(conversion.kind, n, k, conversion.bits, min(conversion.group_size or k, k)), read)
