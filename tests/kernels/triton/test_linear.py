"""What the cases of every back end do not reach: the larger tiles, split sums, and each GPU's own paths."""

import pytest
import torch
import triton

from nybble.kernels.triton.packing import TritonWeight
from nybble.kernels.triton.tiles import linear_tile
from nybble.kernels.weights import SLICE_ELEMENTS
from tests.kernels.inputs import ROUNDING, activations, gguf_weight, random_weight, tensor_bytes, worst_row_error


def tile_of(backend, packed, num_tokens):
    return linear_tile(packed.layout, num_tokens, backend.dtype.itemsize, backend.gpu)


@pytest.mark.parametrize(
    ("num_tokens", "tile_tokens"), [(8, 8), (9, 16), (16, 16), (17, 64), (128, 64), (129, 128), (257, 128)]
)
def test_either_side_of_each_change_of_tile(backend_as, num_tokens, tile_tokens):
    backend = backend_as("sm_90")
    weight, matrix = random_weight("integer", 129, 256, group=128)
    packed, x = backend.pack(weight), activations(backend, num_tokens, 256)
    assert tile_of(backend, packed, num_tokens).tokens == tile_tokens
    assert worst_row_error(backend.linear(x, packed), x.double().cpu() @ matrix.T) < ROUNDING[backend.dtype]


def test_the_largest_tile(backend_as):
    backend = backend_as("sm_90")
    weight, matrix = random_weight("integer", 66 * 128, 32)
    packed, x = backend.pack(weight), activations(backend, 257, 32)
    assert tile_of(backend, packed, 257).tokens == 256
    assert worst_row_error(backend.linear(x, packed), x.double().cpu() @ matrix.T) < ROUNDING[backend.dtype]


@pytest.mark.parametrize(("kind", "group"), [("integer", 128), ("integer", 32), ("fp8", None), ("dense", None)])
@pytest.mark.parametrize("num_tokens", [3, 20])
def test_uneven_splits_add_the_bias_once_and_ignore_the_batch(backend_as, kind, group, num_tokens):
    backend = backend_as("sm_90")
    weight, matrix = random_weight(kind, 40, 17 * 128 - 80, group=group)
    bias = torch.randn(40) * matrix.norm(dim=1).float()
    packed, x = backend.pack(weight, bias), activations(backend, num_tokens, matrix.shape[1])
    assert packed.layout.num_k_tiles % tile_of(backend, packed, num_tokens).splits != 0
    wide = torch.full((num_tokens, 50), 7.0, device=backend.device)
    got = backend.linear(x, packed, wide[:, 5:45])
    assert worst_row_error(got, x.double().cpu() @ matrix.T + bias) < ROUNDING[backend.dtype]
    assert (wide[:, :5] == 7).all() and (wide[:, 45:] == 7).all()
    assert torch.equal(backend.linear(x[:-1], packed, torch.empty_like(got[:-1])), got[:-1])


@pytest.mark.parametrize(
    "options", [{"group": 64}, {"group": 64, "reordered": True}, {"bits": 8, "w8a8": True}], ids=str
)
def test_inputs_may_be_some_columns_between_nans(backend_as, options):
    backend = backend_as("sm_80")
    weight, _ = random_weight("integer", 24, 576, **options)
    wide = torch.full((3, 700), torch.nan, dtype=backend.dtype, device=backend.device)
    x, packed = activations(backend, 3, 576), backend.pack(weight)
    wide[:, 3:579] = x
    assert torch.equal(backend.linear(wide[:, 3:579], packed), backend.linear(x, packed))


@pytest.mark.parametrize("group", [None, 128])
@pytest.mark.parametrize(
    ("kind", "target", "rounds"), [("integer", "sm_80", True), ("fp8", "sm_89", True), ("fp8", "sm_86", False)]
)
def test_w8a8_rounds_its_inputs_only_where_the_gpu_multiplies_in_eight_bits(backend_as, kind, target, rounds, group):
    backend = backend_as(target)
    weight, matrix = random_weight(kind, 40, 1100, bits=8, group=group, w8a8=True)
    x = activations(backend, 5, 1100) * torch.logspace(-2, 0, 5).to(backend.device, backend.dtype)[:, None]
    got, x = backend.linear(x, backend.pack(weight)), x.float().cpu()
    if rounds:
        scale = x.abs().amax(1, keepdim=True) / (448 if kind == "fp8" else 127)
        x = ((x / scale).to(torch.float8_e4m3fn).float() if kind == "fp8" else (x / scale).round()) * scale
    assert worst_row_error(got, x.double() @ matrix.T) < ROUNDING[backend.dtype]
    assert ("W8A8" if rounds else "weight-only") in backend.choose_kernel(weight.spec).name


@pytest.mark.parametrize("kind", ["integer", "fp8"])
def test_w8a8_does_not_round_nan_away(backend_as, kind):
    backend = backend_as("sm_90")
    weight, _ = random_weight(kind, 32, 128, bits=8, w8a8=True)
    x = activations(backend, 4, 128)
    x[1, 5], x[2, 70], x[3] = torch.nan, torch.inf, 0
    finite = backend.linear(x, backend.pack(weight)).isfinite()
    assert finite[[0, 3]].all() and not finite[[1, 2]].any()


@pytest.mark.parametrize("kind", ["dense", "integer", "codebook"])
def test_a_weight_of_several_slices_is_packed_whole(backend_as, kind):
    backend = backend_as("sm_80")
    weight, matrix = random_weight(kind, SLICE_ELEMENTS // 500 + 9, 500, group=20, reordered=True)
    ids = torch.tensor([0, *range(len(matrix) - 200, len(matrix), 11), len(matrix) - 1], dtype=torch.int32)
    got = backend.embed(ids.to(backend.device), backend.pack(weight))
    assert worst_row_error(got, matrix[ids]) < ROUNDING[backend.dtype]


@pytest.mark.parametrize("width", [32, 64, 96, 192, 320, 576, 960])
@pytest.mark.parametrize(("bits", "group"), [(2, 16), (3, 32), (4, 128), (8, 1024)])
def test_narrow_weights_are_not_mostly_padding(backend_as, bits, group, width):
    weight, _ = random_weight("integer", 64, width, bits=bits, group=group)
    stored_bits = 64 * (width * bits + -(-width // group) * (16 + bits))
    assert 8 * tensor_bytes(backend_as("sm_80").pack(weight)) <= 1.6 * stored_bits


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="no GPU holds a weight of 100 GB")
def test_offsets_of_codes_scales_and_super_blocks_pass_32_bits(backend_as, tmp_path):
    """Only the last row is touched, and the rest of a sparse file is free."""
    backend, num_rows = backend_as("sm_80"), 2**27
    weight, matrix = gguf_weight("q2_k", 1, 2048)
    small, tensors = backend.pack(weight), {}
    for name, part in small.tensors.items():
        axis = min(part.ndim - 1, 1)
        sparse = torch.from_file(str(tmp_path / name), shared=True, size=part.numel() * num_rows, dtype=part.dtype)
        (tmp_path / name).unlink()
        tensors[name] = sparse.view(*part.shape[:axis], num_rows, *part.shape[axis + 1 :])
        tensors[name].narrow(axis, -1, 1).copy_(part)
    large = TritonWeight(small.layout._replace(num_rows=num_rows), None, **tensors)
    got = backend.embed(torch.full((16,), num_rows - 1, dtype=torch.int32), large)
    assert worst_row_error(got, matrix.expand(16, -1)) < ROUNDING[backend.dtype]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "bits"), [("integer", 3), ("integer", 4), ("integer", 8), ("fp8", 8), ("codebook", 4)]
)
def test_amds_plain_unpacking(backend_as, kind, bits, dtype):
    backend = backend_as("gfx942", dtype)
    weight, matrix = random_weight(kind, 40, 256, bits=bits, group=64)
    x = activations(backend, 3, 256)
    assert worst_row_error(backend.linear(x, backend.pack(weight)), x.double().cpu() @ matrix.T) < ROUNDING[dtype]
