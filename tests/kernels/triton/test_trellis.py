"""What trellis weights meet only on Triton: the ops that rotate for them, splits, prompts, AMD's paths and graphs."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from nybble.kernels.backend import CacheSpec, HeadTransform
from nybble.kernels.checks import OpChecker
from nybble.kernels.operands import Activation, Norm, PackedExperts
from nybble.kernels.triton.backend import TritonBackend
from nybble.kernels.triton.checks import DecodedWeight, StartupChecker
from nybble.kernels.triton.fusion import GemmInput
from nybble.kernels.triton.tuned import weight_key
from tests.kernels.inputs import ROUNDING, activations, make_batch, tensor_bytes, trellis_weight, worst_row_error


@pytest.mark.parametrize("width", [192, 256])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_packing_keeps_the_size_and_the_start_up_check_reads_it_back(backend_as, bits, width):
    backend, (weight, matrix) = backend_as("sm_80"), trellis_weight(128, width, bits)
    packed = backend.pack(weight)
    num_bytes = 128 * width * bits // 8 + 4 * (2 * 128 + width)
    assert tensor_bytes(packed) == backend.choose_kernel(weight.spec).num_bytes == num_bytes
    assert worst_row_error(DecodedWeight(packed, torch.float16).rows(slice(64, None)), matrix[64:]) < 1e-6


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("sm_90", torch.bfloat16),
        pytest.param("gfx942", torch.bfloat16, marks=pytest.mark.long),
        pytest.param("sm_80", torch.float32, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.parametrize(("bits", "width"), [(2, 576), (3, 1152), (4, 576)])
def test_a_split_takes_up_the_stream_and_the_bias_is_added_once(backend_as, bits, width, target, dtype):
    backend, (weight, matrix), bias = backend_as(target, dtype), trellis_weight(64, width, bits), torch.randn(64)
    x = activations(backend, 3, width)
    sums = backend.project(x, backend.pack(weight, bias))
    assert sums.shape == (2, 3, 64)
    assert worst_row_error(sums.sum(0), x.double().cpu() @ matrix.T + bias) < ROUNDING[dtype]


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_scales_of_any_size_fit_float16(backend_as, size):
    backend, (weight, matrix) = backend_as("sm_80"), trellis_weight(64, 64, 3)
    weight = replace(weight, input_scales=weight.input_scales * size, output_scales=weight.output_scales / size)
    x = activations(backend, 2, 64)
    assert worst_row_error(backend.linear(x, backend.pack(weight)), x.double().cpu() @ matrix.T) < ROUNDING[x.dtype]


def test_a_prompt_unpacks_the_weight_in_parts_of_whole_blocks(backend_as):
    backend, (weight, matrix), bias = backend_as("sm_90"), trellis_weight(192, 256, 3), torch.randn(192)
    backend._workspace = torch.full((2 * 150 * 256,), 255, dtype=torch.uint8, device=backend.device)
    packed, x = backend.pack(weight, bias), activations(backend, 5, 256)
    backend.tuning.crossings[weight_key(packed.layout)] = 5
    assert worst_row_error(backend.linear(x, packed), x.double().cpu() @ matrix.T + bias) < ROUNDING[backend.dtype]
    assert not (backend._workspace == 255).all()


@pytest.mark.parametrize("width", [192, 384])
def test_the_norm_and_the_activation_rotate_the_inputs(backend_as, width):
    backend, (weight, matrix) = backend_as("sm_90"), trellis_weight(64, width, 3)
    packed, (gate, up) = backend.pack(weight), activations(backend, 2, 2, width)
    normed, _ = backend.add_norm(gate, None, Norm(torch.ones(width, device=backend.device), 1e-5), packed)
    gated = backend.activate(gate, up, Activation(), packed)
    gate, up = gate.double().cpu(), up.double().cpu()
    for got, exact in ((normed, functional.rms_norm(gate, (width,), eps=1e-5)), (gated, functional.silu(gate) * up)):
        assert isinstance(got, GemmInput)
        assert worst_row_error(backend.project(got, packed), exact @ matrix.T) < ROUNDING[backend.dtype]


def attention_arguments(backend, num_heads, head_dim):
    """One decode that is deep enough for a merge, and its result in float64."""
    cache, table = backend.new_cache(CacheSpec(1, head_dim, "float16"), 5, 16), [[3, 1, 2, 0, 4]]
    qkv = activations(backend, 70, num_heads + 2, head_dim)
    whole, last = (make_batch([(first, 70)], table, 16, backend.device) for first in (0, 69))
    queries = backend.rope_write(qkv.flatten(1), HeadTransform(), cache, whole)[-1:]
    qkv = qkv.double().cpu()
    attended = (qkv[-1, :-2] @ qkv[:, -2].T * 0.1).softmax(1) @ qkv[:, -1]
    return (queries, cache, last, 0.1, None), attended.view(1, -1)


@pytest.mark.long
@pytest.mark.parametrize(("num_heads", "head_dim"), [(2, 64), (3, 64), (2, 192), (2, 96)])
def test_attention_rotates_the_inputs_if_a_head_is_whole_blocks(backend_as, num_heads, head_dim):
    backend, (weight, matrix) = backend_as("sm_90"), trellis_weight(64, num_heads * head_dim, 3)
    packed, (arguments, exact) = backend.pack(weight), attention_arguments(backend, num_heads, head_dim)
    attended = backend.attention(*arguments, packed)
    assert isinstance(attended, GemmInput) == (head_dim != 96)
    assert worst_row_error(backend.project(attended, packed), exact @ matrix.T) < 2 * ROUNDING[backend.dtype]


@pytest.mark.long
def test_experts_in_slots_take_their_own_rotations(backend_as):
    backend = backend_as("sm_90")
    checker, device = OpChecker(backend, 1), backend.device
    gate, up, down = (
        checker.pack_experts([trellis_weight(rows, width, bits)[0] for _ in range(5)])
        for rows, width, bits in ((64, 128, 2), (64, 128, 3), (128, 64, 4))
    )
    experts = PackedExperts((gate, up), down, Activation(), slots=torch.empty(3, dtype=torch.int32, device=device))
    shares = torch.empty(4, 2, device=device)
    assert checker.check("moe", activations(backend, 4, 128), shares.int(), shares, experts).fault is None


def test_the_start_up_check_passes_rotated_inputs_and_finds_a_wrong_rotation(backend_as, monkeypatch):
    backend, (weight, _) = backend_as("sm_90"), trellis_weight(64, 128, 3)
    weight.input_scales[:2] = torch.tensor([0, 1e-6])
    packed, x, checker = backend.pack(weight), activations(backend, 2, 128), StartupChecker(backend)
    calls = {
        "add_norm": (x, None, Norm(torch.ones(128, device=backend.device), 1e-5), packed),
        "activate": (x, None, Activation(), packed),
        "attention": (*attention_arguments(backend, 2, 64)[0], packed),
        "project": (GemmInput(x), packed),
    }
    assert [op for op, arguments in calls.items() if checker.check(op, *arguments).fault] == []
    right, wrong = backend.activate, replace(packed, input_scales=packed.input_scales.flip(0))
    monkeypatch.setattr(backend, "activate", lambda *arguments: right(*arguments[:3], wrong))
    assert checker.check("activate", *calls["activate"]).fault


def test_a_graph_of_a_fused_step_is_deterministic(backend_as):
    backend = TritonBackend(torch.float16, backend_as("sm_90").gpu, deterministic=True)
    weight, matrix = trellis_weight(64, 128, 3)
    packed, x = backend.pack(weight), activations(backend, 5, 128)

    def step(rows):
        return backend.project(backend.activate(rows, None, Activation("relu"), packed), packed)

    step(x[:1])
    graph = backend.capture(lambda: step(x[:1]))
    x.normal_()
    assert torch.equal(graph.replay(), step(x)[:1])
    assert worst_row_error(graph.result, x[:1].double().cpu().relu() @ matrix.T) < ROUNDING[backend.dtype]
