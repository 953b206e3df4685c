"""The weight types that GGUF's blocks become. The interpreter is slow, so most of Triton's cases are `long`."""

import pytest
import torch

from nybble.kernels.examples import GGUF_TYPES
from nybble.kernels.operands import Activation, PackedExperts
from nybble.quant.formats.ggml import BLOCK_TYPES
from tests.kernels.conftest import on_every_backend
from tests.kernels.inputs import ROUNDING, activations, gguf_weight, tensor_bytes, worst_row_error
from tests.kernels.test_linear import error_bound

# The most that a packed weight may take, in multiples of its bytes in the file.
GROWTH = {name: 1.1 for name in BLOCK_TYPES if name.startswith(("Q", "IQ4", "MX")) and name != "Q1_0"} | {"IQ3_S": 1.35}


@on_every_backend(GGUF_TYPES, quick_on_triton=("q4_k", "q6_k"))
def test_linear_and_embed_match_the_matrix(backend, name):
    weight, matrix = gguf_weight(name, 37, 512)
    bias = torch.randn(37)
    packed = backend.pack(weight, bias)
    for num_rows in (1, 19) if backend.dtype.itemsize == 2 else (1, 15):
        x = activations(backend, num_rows, 512)
        got = backend.linear(x, packed)
        assert worst_row_error(got, x.double().cpu() @ matrix.T + bias) < error_bound(backend, weight.spec)
    ids = torch.tensor([36, 0, 9, 9], dtype=torch.int32)
    assert worst_row_error(backend.embed(ids.to(backend.device), packed), matrix[ids]) < ROUNDING[backend.dtype]


@on_every_backend(["q4_k", "q6_k", "q5_1", "iq2_s"], quick_on_triton=())
def test_columns_may_be_in_any_order(backend, name):
    weight, matrix = gguf_weight(name, 19, 256, reordered=True)
    packed, x, ids = backend.pack(weight), activations(backend, 3, 256), torch.tensor([18, 2], dtype=torch.int32)
    assert worst_row_error(backend.linear(x, packed), x.double().cpu() @ matrix.T) < error_bound(backend, weight.spec)
    assert worst_row_error(backend.embed(ids.to(backend.device), packed), matrix[ids]) < ROUNDING[backend.dtype]


@pytest.mark.parametrize(("name", "width"), [("q4_1", 32), ("q5_0", 32), ("q5_1", 96), ("q2_0", 64), ("q8_0", 192)])
def test_rows_of_one_block_or_a_few(backend, name, width):
    weight, matrix = gguf_weight(name, 19, width)
    x = activations(backend, 3, width)
    got = backend.linear(x, backend.pack(weight))
    assert worst_row_error(got, x.double().cpu() @ matrix.T) < error_bound(backend, weight.spec)


@on_every_backend(["q4_k", "q6_k", "q5_0", "iq4_xs"], quick_on_triton=())
def test_experts(backend, name):
    """The down projection's type differs, as it does in files."""
    gate_ups, downs = ([gguf_weight(*args) for _ in range(2)] for args in (("q8_0", 512, 32), (name, 32, 256)))
    gate_up, down = (
        backend.pack_experts(stack[0][0].spec, 2, [(weight, None) for weight, _ in stack])
        for stack in (gate_ups, downs)
    )
    x, chosen = activations(backend, 2, 32), torch.tensor([[0], [1]], dtype=torch.int32, device=backend.device)
    got = backend.moe(x, chosen, torch.ones(2, 1, device=backend.device), PackedExperts((gate_up,), down, Activation()))
    for expert, row in enumerate(x.double().cpu()):
        gate, up = (gate_ups[expert][1] @ row).chunk(2)
        expected = downs[expert][1] @ (gate * gate.sigmoid() * up)
        assert worst_row_error(got[expert, None], expected[None]) < 2 * error_bound(backend, downs[0][0].spec)


@pytest.mark.parametrize("backend", ["reference", "cpu-portable", "triton-float16"], indirect=True)
@pytest.mark.parametrize("name", GROWTH)
def test_packed_weights_are_about_as_small_as_in_their_files(backend, name):
    """The widths are those of small models, where padding and each row's own bytes count most."""
    block_type, num_rows = BLOCK_TYPES[name], 64
    for width in (576, 960, 2880) if block_type.num_weights == 32 else (256, 960, 2880):
        if width % block_type.num_weights == 0:
            blocks = torch.full(
                (num_rows, width // block_type.num_weights * block_type.num_bytes), 49, dtype=torch.uint8
            )
            weight = block_type.decode(blocks)
            num_bytes = tensor_bytes(backend.pack(weight))
            assert num_bytes == backend.choose_kernel(weight.spec).num_bytes
            assert num_bytes <= GROWTH[name] * blocks.numel(), width
