"""The arithmetic of the trellis kernels. The cases that every back end runs are in test_linear.py and test_moe.py."""

from dataclasses import replace

import pytest
import torch

from nybble.kernels.cpu.backend import CpuBackend
from nybble.kernels.trellis import rotate
from tests.kernels.inputs import trellis_weight, worst_row_error

pytestmark = pytest.mark.parametrize("bits", [2, 3, 4])


@pytest.mark.parametrize("num_tokens", [1, 7])
def test_every_level_is_exact(isa, bits, num_tokens):
    weight, matrix = trellis_weight(128, 192, bits)
    exact, rounding = CpuBackend(2, round_inputs=False, isa=isa), CpuBackend(2, isa=isa)
    x = torch.randn(num_tokens, 192)
    assert worst_row_error(exact.linear(x, exact.pack(weight)), x.double() @ matrix.T) < 1e-5
    # Once rotated, these have one input in each chunk, which int8 holds with no loss.
    rotated = torch.nn.functional.one_hot(torch.randint(32, (num_tokens, 6)), 32).flatten(1).float()
    x = rotate(rotated) / weight.input_scales
    assert worst_row_error(rounding.linear(x, rounding.pack(weight)), x.double() @ matrix.T) < 1e-3


def test_the_largest_products_do_not_overflow(isa, bits):
    weight, _ = trellis_weight(64, 64, bits)
    weight = replace(weight, codes=torch.zeros_like(weight.codes))  # the lowest level throughout
    # In some rows, fifteen inputs of each 16-bit lane are all rounded up.
    rotated = torch.ones(201, 64)
    rotated[:, [0, 8, 32, 40]] = torch.linspace(0, 2, 201)[:, None]
    x, backend = rotate(torch.cat([rotated, -rotated])) / weight.input_scales, CpuBackend(1, isa=isa)
    assert worst_row_error(backend.linear(x, backend.pack(weight)), (x @ weight.dequantize().T).double()) < 0.02


def test_an_outlier_costs_precision_in_its_own_block_only(isa, bits):
    weight, matrix = trellis_weight(64, 192, bits)
    backend, x = CpuBackend(1, isa=isa), torch.randn(3, 192)
    x[:, 5], x[:, :5], x[:, 6:64] = 3000, 0, 0
    packed, outlier = backend.pack(weight), x * (torch.arange(192) == 5)
    rest = backend.linear(x, packed) - backend.linear(outlier, packed)
    assert worst_row_error(rest, (x - outlier).double() @ matrix.T) < 0.02


def test_each_head_has_its_own_weight(isa, bits):
    heads, backend = [trellis_weight(64, 128, bits) for _ in range(3)], CpuBackend(2, isa=isa)
    packed, x = (
        backend.pack_experts(heads[0][0].spec, 3, [(weight, None) for weight, _ in heads]),
        torch.randn(5, 3, 128),
    )
    expected = torch.stack([x[:, head].double() @ matrix.T for head, (_, matrix) in enumerate(heads)], 1)
    assert worst_row_error(backend.linear_heads(x, packed), expected) < 0.02
