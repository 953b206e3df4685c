"""A stored matrix as an adapter changes it: computed in float32 as it is read, a few rows at a time.

Rounding the sum to 16 bits would lose much of a small update.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from nybble.kernels.weights import row_slices
from nybble.models.checkpoint.tensor_files import StoredTensor, fill_from_rows

# For the index of a matrix in a stack: [rows, rank] and [rank, columns], whose product is added to it.
Factors = Callable[[int], tuple[Tensor, Tensor]]


def with_update(base: StoredTensor, factors: Factors) -> StoredTensor:
    """`base` is one matrix, or a stack of them."""
    height = base.shape[-2]

    def read(rows: slice) -> Tensor:
        values = _read_rows(base, rows)
        for index in range(rows.start // height, (rows.stop - 1) // height + 1):
            start, stop = max(rows.start, index * height), min(rows.stop, (index + 1) * height)
            left, right = factors(index)
            values[start - rows.start : stop - rows.start].addmm_(left[start - index * height :][: stop - start], right)
        return values

    return _computed(base, read)


def with_magnitudes(base: StoredTensor, magnitudes: Callable[[], Tensor], of_columns: bool) -> StoredTensor:
    """DoRA: each output's weights are brought to a learned length."""

    @cache
    def column_scales() -> Tensor:
        squares = torch.stack([_read_rows(base, rows).square_().sum(0) for rows in row_slices(*base.shape)])
        return magnitudes() / squares.sum(0).sqrt()

    def read(rows: slice) -> Tensor:
        values = _read_rows(base, rows)
        return values.mul_(column_scales() if of_columns else (magnitudes()[rows] / values.norm(dim=1))[:, None])

    return _computed(base, read)


def with_rows(base: StoredTensor, indices: Tensor, new_rows: Callable[[], Tensor]) -> StoredTensor:
    def read(rows: slice) -> Tensor:
        inside = (rows.start <= indices) & (indices < rows.stop)
        return _read_rows(base, rows).index_copy_(0, indices[inside] - rows.start, new_rows()[inside])

    return _computed(base, read)


def with_offset(base: StoredTensor, offset: Callable[[], Tensor]) -> StoredTensor:
    """For a bias."""
    return _computed(base, lambda rows: _read_rows(base, rows).add_(offset()))


def rounded(merged: StoredTensor, dtype: torch.dtype) -> StoredTensor:
    return replace(_computed(merged, lambda rows: _read_rows(merged, rows)), dtype=dtype)


def _read_rows(tensor: StoredTensor, rows: slice) -> Tensor:
    """Rows are counted through a whole stack."""
    width = tensor.shape[-1]
    values = torch.empty(rows.stop - rows.start, width, dtype=tensor.dtype)
    tensor.fill(values.view(-1), rows.start * width)
    return values.float()


def _computed(base: StoredTensor, read: Callable[[slice], Tensor]) -> StoredTensor:
    return replace(base, dtype=torch.float32, fill=partial(fill_from_rows, read, base.shape[-1]))
