"""A decoder of the trellis format that follows docs/trellis.md line by line, and takes its constants from that page."""

import re
from pathlib import Path

import numpy
import torch

PAGE = (Path(__file__).parents[2] / "docs" / "trellis.md").read_text()
MULTIPLIER = int(re.search(r"word\[i\] \* (0x\w+)", PAGE)[1], 16)
MAGNITUDES = {
    int(b): [*map(int, row.split())] for b, row in re.findall(r"^\| (\d) \| ([\d ]+) \|$", PAGE, re.MULTILINE)
}


def codes_of(row, b):
    number = int.from_bytes(bytes(row), "little")
    return [number >> (k * b) & (2**b - 1) for k in range(8 * len(row) // b)]


def levels_of(s, b):
    table = [-magnitude for magnitude in reversed(MAGNITUDES[b])] + MAGNITUDES[b]
    levels, previous = [], 0
    for i in range(len(s) // 16):
        product = sum(s[16 * i + j] % 4 * 4**j for j in range(16)) * MULTIPLIER
        hashed, previous = (product + previous // 2**32) % 2**32, product
        levels += [table[4 * s[16 * i + j] + hashed // 4**j % 4] for j in range(16)]
    return levels


BLOCK = numpy.array([[-1 / 8 if bin(r & c).count("1") % 2 else 1 / 8 for c in range(64)] for r in range(64)])


def decode(parts, width=None):
    """A module's tensors by suffix. Integers need the model's `width` to tell their bits."""
    rows = parts["weight_packed"].tolist()
    if "weight_zero_point" in parts:
        codes = torch.tensor([codes_of(row, 8 if len(row) == width else 4)[:width] for row in rows])
        groups = torch.arange(width) // (width // parts["weight_scale"].shape[1])
        return (codes - parts["weight_zero_point"][:, groups].long()) * parts["weight_scale"][:, groups].float()
    inner, outer, inputs = (parts[f"weight_{name}_scale"].double().numpy() for name in ("row", "output", "input"))
    b = 8 * len(rows[0]) // len(inputs)
    levels = numpy.array([levels_of(codes_of(row, b), b) for row in rows])
    left, right = (numpy.kron(numpy.eye(size // 64), BLOCK) for size in levels.shape)
    return torch.tensor(numpy.diag(outer) @ left @ numpy.diag(inner) @ levels @ right @ numpy.diag(inputs)).float()
