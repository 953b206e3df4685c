"""`--quantization`: unquantized weights are rounded as they are read, a few rows at a time and with no calibration."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nybble.kernels.memory import allocate_to_fill
from nybble.kernels.weights import STORED_KINDS, Kind, QuantizedWeight, Weight, WeightSpec, row_slices
from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.heads.head import FusionLinear
from nybble.models.layers.decoder import CausalLM
from nybble.models.layers.linear import Gate, Linear, LMHead, PerLayerEmbedding
from nybble.models.layers.mla import HeadsLinear
from nybble.quant.formats.base import StoredModule
from nybble.quant.formats.dense import claim_dense
from nybble.quant.methods.rtn import round_to_fp8, round_to_integers, round_to_nf4
from nybble.quant.weights_cache import SMALLEST_KEPT_BYTES, WeightsCache

# Part of the stamp of a file in the weights cache, so its spelling must stay.
STAMPED_SPEC = (
    "WeightSpec(kind='{kind}', out_features={0.out_features}, in_features={0.in_features}, bits={0.bits}, "
    "group_size={0.group_size}, reordered={0.reordered}, eight_bit_inputs={0.eight_bit_inputs})"
)


@dataclass(frozen=True)
class OnlineMethod:
    kind: Kind
    bits: int
    group_size: int | None  # None: one group per row
    encode: Callable[[Tensor], QuantizedWeight]
    equalizes: bool = False  # see `quant.equalize`

    def spec(self, out_features: int, in_features: int) -> WeightSpec:
        group_size = min(self.group_size or in_features, in_features)
        return WeightSpec(self.kind, out_features, in_features, self.bits, group_size)


ONLINE_METHODS = {
    "int4": OnlineMethod(
        "integer", 4, 64, partial(round_to_integers, bits=4, group_size=64, shrinks=(1.0, 0.95, 0.9)), equalizes=True
    ),
    "int8": OnlineMethod("integer", 8, 128, partial(round_to_integers, bits=8, group_size=128), equalizes=True),
    "fp8": OnlineMethod("fp8", 8, None, round_to_fp8),
    "nf4": OnlineMethod("codebook", 4, 64, partial(round_to_nf4, group_size=64)),
}
HEAD_METHOD = "int8"


def online_methods(model: CausalLM, quantization: str | None) -> dict[Linear, str | None]:
    """Of each linear layer. What is small, or only looked up, stays as it is stored."""
    in_layers = set(model.model.layers.modules())

    def method_of(linear: Linear) -> str | None:
        if isinstance(linear, LMHead | PerLayerEmbedding | HeadsLinear | FusionLinear):
            return quantization and HEAD_METHOD
        return quantization if linear in in_layers and not isinstance(linear, Gate) else None

    return {linear: method_of(linear) for linear in model.find(Linear)}


class OnlineWeight:
    """Stands where a `StoredWeight` does."""

    def __init__(self, module: StoredModule, name: str, threads: int) -> None:
        self.method, self._module, self._threads = ONLINE_METHODS[name], module, threads
        self._tensor, self.spec = claim_dense(module), self.method.spec(module.out_features, module.in_features)
        # Each gives what the matrix is multiplied by before it is rounded: [N, 1] or [K].
        self.rescalings: list[Callable[[], Tensor]] = []
        self.cache: WeightsCache | None = None

    def column_energy(self) -> Tensor:
        """[K]: each column's share of a row's squares, summed over rows. Rows have their own scales, so count alike."""

        def shares(rows: slice) -> Tensor:
            squares = self._read_rows(rows).square_()
            return squares.div_(squares.sum(1, keepdim=True).clamp_min_(1e-30)).sum(0)

        energy = torch.empty(self.spec.in_features)
        self._fill("energy", [], [energy], lambda: energy.copy_(torch.stack(self._for_each_slice(shares)).sum(0)))
        return energy

    def read(self) -> Weight:
        n, k = self.spec.out_features, self.spec.in_features
        factors = [rescaling() for rescaling in self.rescalings]
        sample = self.method.encode(torch.ones(1, k))
        row = sample.row_tensors
        fields: dict = {field: allocate_to_fill((n, value.shape[1]), value.dtype) for field, value in row.items()}

        def fill(rows: slice) -> None:
            values = self._read_rows(rows)
            for factor in factors:
                values *= factor.expand(n, k)[rows]
            part = self.method.encode(values)
            for field, whole in fields.items():
                whole[rows] = getattr(part, field)

        self._fill("weight", factors, [*fields.values()], lambda: self._for_each_slice(fill))
        return replace(sample, **fields)  # type: ignore[return-value]

    def _fill(self, what: str, factors: list[Tensor], results: list[Tensor], compute: Callable[[], object]) -> None:
        """`compute` writes the results, from the stored matrix and the factors, unless the cache has them."""
        if not self.cache:
            compute()
            return
        spec = STAMPED_SPEC.format(self.spec, kind=STORED_KINDS[self.spec.kind])
        recipe = b"".join([spec.encode(), *(factor.numpy().tobytes() for factor in factors)])
        has_nibbles = what == "weight" and self.spec.bits == 4
        self.cache.fill(f"{self._module.name}.{what}", recipe, results, compute, has_nibbles)

    def _read_rows(self, rows: slice) -> Tensor:
        values = self._tensor.read(rows).float()
        if not values.sum().isfinite():
            raise self._module.store.damaged(self._tensor, "holds NaN or infinity")
        return values

    def _for_each_slice(self, function: Callable[[slice], Any]) -> list[Any]:
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(function, row_slices(self.spec.out_features, self.spec.in_features)))


def attach_cache(
    weights: Sequence[OnlineWeight], checkpoint: Checkpoint, name: str, max_bytes: int
) -> WeightsCache | None:
    """`name` is the method's. None where a cache is turned off, or would save no time."""
    num_bytes = sum(_cached_bytes(weight.spec) for weight in weights)
    if not max_bytes or num_bytes < SMALLEST_KEPT_BYTES:
        return None
    # What the rounding makes of a fixed matrix, so that improving it outdates the cache with no version to raise.
    trial = torch.arange(16 * 320).float().square().sin().view(16, 320) ** 3
    results = [ONLINE_METHODS[method].encode(trial.clone()).dequantize() for method in (name, HEAD_METHOD)]
    rounding = torch.stack(results).numpy().tobytes()
    weights_cache = WeightsCache(checkpoint, name, rounding, num_bytes, max_bytes)
    for weight in weights:
        weight.cache = weights_cache
    return weights_cache


def _cached_bytes(spec: WeightSpec) -> int:
    """The codes, a scale and a zero point for each group, and the columns' energy."""
    return spec.out_features * (spec.in_features * spec.bits // 8 + 5 * spec.num_groups) + 4 * spec.in_features
