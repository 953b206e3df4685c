"""The trellis code: how a row of symbols becomes levels, and the rotation around them.

A weight's symbol picks one of 2**bits runs of four neighbouring levels. Which of the four it gets is a hash of the
symbols before it in its row. So an encoder that looks ahead has four times the levels to choose from, and a kernel
still decodes any 16 weights from their own symbols and the 16 before, with one multiplication for each.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

BLOCK = 64  # outputs or inputs that are rotated together
WORD = 16  # symbols whose two low bits are hashed as one 32-bit word
# A multiple of 4, so that a symbol reaches only later ones. Chosen by search, for its error on normal values.
MULTIPLIER = 0x796229B8
# The positive levels for each number of bits, from Lloyd's algorithm on normal values. The negative ones mirror them.
MAGNITUDES = {
    2: (3, 8, 13, 20, 26, 34, 43, 63),
    3: (1, 3, 6, 8, 10, 12, 15, 17, 20, 23, 26, 30, 34, 40, 48, 63),
    4: (
        *(1, 3, 5, 7, 9, 11, 13, 15, 17, 20, 22, 24, 26, 28, 31, 33),
        *(36, 38, 41, 44, 47, 50, 53, 57, 61, 65, 70, 75, 82, 91, 104, 127),
    ),
}


def fits_trellis(out_features: int, in_features: int) -> bool:
    return out_features % BLOCK == 0 and in_features % BLOCK == 0


def level_table(bits: int) -> Tensor:
    """[4 * 2**bits] float32, ascending."""
    magnitudes = torch.tensor(MAGNITUDES[bits], dtype=torch.float32)
    return torch.cat([-magnitudes.flip(0), magnitudes])


def level_indices(codes: Tensor) -> Tensor:
    """[N, K] int32 places in `level_table`, for rows of uint8 symbols."""
    shifts = torch.arange(0, 2 * WORD, 2, device=codes.device)
    products = ((codes & 3).unflatten(1, (-1, WORD)) << shifts).sum(2) * MULTIPLIER
    hashes = (products + torch.nn.functional.pad(products >> 32, (1, -1))).int()
    return (hashes[..., None] >> shifts.int() & 3).flatten(1).add_(codes, alpha=4)


def rotate(values: Tensor) -> Tensor:
    """Each BLOCK of the last axis, times an orthonormal Hadamard matrix. Doing so twice changes nothing."""
    return (values.unflatten(-1, (-1, BLOCK)) @ values.new_tensor(_hadamard())).flatten(-2)


@cache
def _hadamard() -> np.ndarray:
    signs = [[(-1) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)]
    return np.array(signs) / BLOCK**0.5
