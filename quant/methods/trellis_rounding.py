"""Rounding to the trellis type (after Tseng et al., QTIP, 2024).

Rows and columns are scaled by how much their errors cost, and rotated. That leaves entries which are alike and nearly
normal, as the code needs them, and each row is then one path through the trellis.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nybble.kernels.trellis import BLOCK, rotate
from nybble.kernels.weights import TrellisWeight
from nybble.quant.formats.trellis import SCALE_DTYPE
from nybble.quant.methods.folding import centred
from nybble.quant.methods.hessian import block_feedback, damped, feedback
from nybble.quant.methods.trellis_feedback import search_plainly, search_two_sided
from nybble.quant.methods.trellis_search import open_search
from nybble.quant.methods.trellis_spec import DEVIATIONS, TrellisSpec

# The rotation spreads a huge entry over its block, where float32's error would then outweigh the small ones.
ROTATED_DAMPING = 1e-5


@dataclass(frozen=True)
class RotatedInputs:
    """The side of the rotation that the projections of a group share, so that they run as one."""

    scales: Tensor  # [K]
    along: Tensor  # [K, K]: the error feedback after the rotation
    pivots: Tensor  # [K]
    costs: Tensor  # [K]: of a squared error in each column, before it

    @classmethod
    def of(cls, hessian: Tensor, column_sizes: Tensor) -> Self:
        """column_sizes: [K], each column's squared weights, summed with the effects of their rows."""
        # An error costs the diagonal if no other column makes up for it, and `unexplained` if all do. About half will.
        unexplained = torch.cholesky_inverse(torch.linalg.cholesky(hessian)).diagonal().reciprocal()
        costs = hessian.diagonal().sqrt() * unexplained.sqrt()
        scales = _balancing(column_sizes, costs)
        return cls(scales, *feedback(_rotated(hessian, scales)), costs)


def round_to_trellis(weight: Tensor, spec: TrellisSpec) -> TrellisWeight:
    """Without calibration. All matrices of one width get the same input scales."""
    input_scales = _signs(weight.shape[1], weight.device)
    output_scales = _balancing(weight.square().sum(1), torch.ones_like(weight[:, 0]))
    values = _rotated_weight(weight, output_scales, input_scales)
    scales = _row_scales(values.square().mean(1), spec)
    indices = search_plainly(open_search(spec.bits, weight.device), values / scales[:, None])
    return _encoded(weight, indices, spec, scales, output_scales, input_scales)


def round_with_feedback(weight: Tensor, spec: TrellisSpec, inputs: RotatedInputs, outputs: Tensor) -> TrellisWeight:
    """outputs: [blocks, N / blocks, N / blocks], damped."""
    output_scales = _balancing(weight.square() @ inputs.costs, outputs.diagonal(0, 1, 2).flatten())
    values = _rotated_weight(weight, output_scales, inputs.scales)
    outputs = _rotated_blocks(outputs, output_scales)
    variances = values.square().mean(1).view(outputs.shape[:2])
    rows, down = block_feedback(outputs, variances.clamp_min(1e-30))
    scales = _row_scales(variances.flatten()[rows], spec)
    search, back = open_search(spec.bits, weight.device), rows.flatten().argsort()
    down *= scales[:, None] / scales[..., None]
    indices = search_two_sided(search, spec.bits, values[rows] / scales[..., None], inputs.along, inputs.pivots, down)
    return _encoded(weight, indices.flatten(0, 1)[back], spec, scales.flatten()[back], output_scales, inputs.scales)


def _stored(scales: Tensor) -> Tensor:
    return scales.to(SCALE_DTYPE).float()


def _signs(count: int, device: torch.device) -> Tensor:
    """Random ones, so that no pattern in the weights lines up with the rotation."""
    return (torch.randint(2, (count,), generator=torch.Generator().manual_seed(count)) * 2.0 - 1).to(device)


def _balancing(sizes: Tensor, costs: Tensor) -> Tensor:
    """The rotation spreads errors evenly, so their cost is sum(sizes / scales^2) * sum(costs * scales^2)."""
    return _stored(centred((sizes / costs) ** 0.25)) * _signs(len(sizes), sizes.device)


def _row_scales(variances: Tensor, spec: TrellisSpec) -> Tensor:
    return _stored(variances.clamp_min(1e-30).sqrt() / DEVIATIONS[spec.bits])


def _rotated_weight(weight: Tensor, output_scales: Tensor, input_scales: Tensor) -> Tensor:
    return rotate((rotate(weight / input_scales) / output_scales[:, None]).T).T.contiguous()


def _rotated(hessian: Tensor, scales: Tensor) -> Tensor:
    return damped(rotate(rotate(hessian * torch.outer(scales, scales)).T), ROTATED_DAMPING)


def _rotated_blocks(blocks: Tensor, scales: Tensor) -> Tensor:
    """Of a block-diagonal matrix. Where the rotation crosses a block's edge, it brings in some of the next block."""
    size, rotated = blocks.shape[1], []
    for index, block in enumerate(blocks):
        start, stop = index * size, (index + 1) * size
        before, after = start % BLOCK, -stop % BLOCK
        previous, following = blocks[index - 1], blocks[(index + 1) % len(blocks)]
        whole = torch.block_diag(previous[size - before :, size - before :], block, following[:after, :after])
        rotated.append(_rotated(whole, scales[start - before : stop + after])[before:, before:][:size, :size])
    return torch.stack(rotated)


def _encoded(
    weight: Tensor, indices: Tensor, spec: TrellisSpec, scales: Tensor, outputs: Tensor, inputs: Tensor
) -> TrellisWeight:
    outputs = outputs * weight.any(1)  # a row of zeros stays one
    return TrellisWeight(
        codes=indices >> 2, bits=spec.bits, scales=scales[:, None], output_scales=outputs, input_scales=inputs
    )
