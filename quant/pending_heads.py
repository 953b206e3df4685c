"""MLA's kv_b_proj, cut into a key matrix and a value matrix for each head.

The keys' is applied transposed. A quantized matrix has its groups along its rows, so that takes a second rounding,
to 8 bits, unless its scales are in blocks. A GGUF file has both as they are applied.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nybble.kernels.backend import Backend
from nybble.kernels.weights import DenseWeight, Fp8Weight, Weight, WeightSpec
from nybble.models.layers.mla import HeadsLinear
from nybble.quant.formats.base import StoredWeight
from nybble.quant.methods.rtn import round_to_integers
from nybble.quant.online import OnlineWeight
from nybble.quant.pending import PendingLinear

GROUP_SIZE = 64  # it divides the published heads, and the blocks of FP8 checkpoints


class PendingHeads(PendingLinear):
    linear: HeadsLinear

    def __init__(self, linear: HeadsLinear, parts: Sequence[StoredWeight | OnlineWeight]) -> None:
        """`parts` is the whole matrix, or all heads' key matrices and all their value matrices."""
        super().__init__(linear, parts, None)
        key_shape, value_shape = linear.head_shapes.values()
        keys, values = _reshaped(parts[0].spec, *key_shape), _reshaped(parts[-1].spec, *value_shape)
        if len(parts) == 1 and keys.kind != "dense":
            keys = _in_8_bits(keys)
        self.specs = [keys, _in_8_bits(values) if values.reordered else values] * linear.num_heads

    def read_whole(self) -> Weight:
        """As transformers holds it."""
        if len(self.parts) == 1:
            return self.read(0)
        keys, values = (self.read(index).dequantize() for index in range(2))
        heads = [half.unflatten(0, (self.linear.num_heads, -1)) for half in (self._transpose(keys), values)]
        return DenseWeight(torch.cat(heads, 1).flatten(0, 1))

    def read_runs(self) -> list[Weight]:
        if len(self.parts) == 2:
            return [self.read(0), self.read(1)]
        whole, linear = self.read(0), self.linear
        rows = torch.arange(linear.out_features).view(linear.num_heads, -1)
        keys, values = (whole.rows(half.flatten()) for half in rows.tensor_split([linear.key_dim], 1))
        if values.spec.reordered:
            values = round_to_integers(values.dequantize(), 8, GROUP_SIZE)
        elif not isinstance(values, DenseWeight):
            values = replace(values, eight_bit_inputs=False)
        return [self._transposed(keys), values]

    def load(self, backend: Backend, runs: list[Weight]) -> None:
        num_heads, self.specs = self.linear.num_heads, []
        for weight, (height, _) in zip(runs, self.linear.head_shapes.values(), strict=True):
            heads = [weight.rows(slice(head * height, (head + 1) * height)) for head in range(num_heads)]
            packed = backend.pack_experts(heads[0].spec, num_heads, ((head, None) for head in heads))
            self.linear.weights.append((slice(num_heads * height), packed))
            self.specs += [heads[0].spec] * num_heads

    def _transposed(self, keys: Weight) -> Weight:
        if isinstance(keys, DenseWeight):
            return DenseWeight(self._transpose(keys.values))
        if isinstance(keys, Fp8Weight) and keys.column_order is None:
            scales = self._transpose(keys.scales[:, torch.arange(keys.spec.in_features) // keys.group_size])
            firsts = scales[:, ::GROUP_SIZE].contiguous()
            if torch.equal(firsts[:, torch.arange(scales.shape[1]) // GROUP_SIZE], scales):
                return Fp8Weight(codes=self._transpose(keys.codes), scales=firsts, group_size=GROUP_SIZE)
        return round_to_integers(self._transpose(keys.dequantize()), 8, GROUP_SIZE)

    def _transpose(self, matrices: Tensor) -> Tensor:
        """Each head's, of matrices that stand one below the other."""
        return matrices.unflatten(0, (self.linear.num_heads, -1)).mT.flatten(0, 1).contiguous()


def _reshaped(spec: WeightSpec, height: int, width: int) -> WeightSpec:
    group_size = width if spec.kind == "dense" else spec.group_size
    return replace(spec, out_features=height, in_features=width, group_size=group_size, eight_bit_inputs=False)


def _in_8_bits(spec: WeightSpec) -> WeightSpec:
    return WeightSpec("integer", spec.out_features, spec.in_features, 8, min(GROUP_SIZE, spec.in_features))
