import dataclasses

import pytest
import torch

from nybble.kernels.reference.backend import ReferenceBackend
from nybble.kernels.weights import can_stack, stack
from tests.kernels.inputs import tensor_bytes, trellis_weight, worst_row_error


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_dequantizing_follows_the_definition(bits):
    weight, matrix = trellis_weight(128, 192, bits)
    assert worst_row_error(weight.dequantize(), matrix) < 1e-6
    assert str(weight.spec) == f"{bits}-bit trellis"


def test_rows_are_taken_in_whole_blocks():
    weight, matrix = trellis_weight(192, 64, 3)
    for index in (slice(64, None), torch.arange(192).roll(64)):
        assert worst_row_error(weight.rows(index).dequantize(), matrix[index]) < 1e-6
    for index in (slice(1), slice(32, 96), slice(0, 128, 2), torch.arange(64).flip(0), torch.tensor([190, 3, 3])):
        with pytest.raises(ValueError, match="only in blocks of 64"):
            weight.rows(index)
        assert worst_row_error(weight.dequantize_rows(index), matrix[index]) < 1e-6


def test_weights_stack_only_with_the_same_input_scales():
    first, second = (trellis_weight(rows, 128, 3)[0] for rows in (64, 128))
    assert not can_stack(first, second)
    second = dataclasses.replace(second, input_scales=first.input_scales.clone())
    assert can_stack(first, second)
    torch.testing.assert_close(
        stack([first, second]).dequantize(), torch.cat([first.dequantize(), second.dequantize()])
    )


def test_other_shapes_and_bits_are_refused():
    weight, _ = trellis_weight(64, 128, 3)
    with pytest.raises(ValueError, match=r"multiples of 64, and this one is \(64, 96\)"):
        dataclasses.replace(weight, codes=weight.codes[:, :96], input_scales=weight.input_scales[:96])
    with pytest.raises(ValueError, match="2, 3 or 4 bits, not 5"):
        dataclasses.replace(weight, bits=5)


def test_the_reference_expands_whole_blocks_of_a_wide_weight():
    backend = ReferenceBackend(torch.float32, torch.device("cpu"))
    (weight, matrix), x = trellis_weight(192, 1600, 3), torch.randn(2, 1600)
    packed = backend.pack(weight)
    assert worst_row_error(backend.linear(x, packed), x.double() @ matrix.T) < 1e-5
    assert tensor_bytes(packed) == backend.choose_kernel(weight.spec).num_bytes
