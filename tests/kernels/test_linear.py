import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.inputs import ROUNDING, activations, random_weight, tensor_bytes, worst_row_error

# kind, outputs, inputs, and how it is quantized
WEIGHTS = {
    "float16": ("dense", 70, 200, {}),
    "bfloat16": ("dense", 33, 131, {"dtype": torch.bfloat16}),
    "float32": ("dense", 64, 128, {"dtype": torch.float32}),
    "int4-g128": ("integer", 128, 512, {"group": 128}),
    "int4-g128-short-last-group": ("integer", 72, 576, {"group": 128}),
    "int4-g64": ("integer", 100, 960, {"group": 64}),
    "int4-g32": ("integer", 40, 160, {"group": 32}),
    "int4-g16": ("integer", 40, 176, {"group": 16}),
    "int4-g96": ("integer", 24, 288, {"group": 96}),
    "int4-g256": ("integer", 24, 640, {"group": 256}),
    "int4-g20": ("integer", 19, 90, {"group": 20}),
    "int4-per-row": ("integer", 37, 203, {}),
    "int4-act-order": ("integer", 48, 320, {"group": 64, "reordered": True}),
    "int4-tiny-scales": ("integer", 32, 256, {"group": 64, "size": 2.0**-12}),
    "int2-g64": ("integer", 48, 320, {"bits": 2, "group": 64}),
    "int3-g32": ("integer", 50, 352, {"bits": 3, "group": 32}),
    "int3-g16-act-order": ("integer", 32, 144, {"bits": 3, "group": 16, "reordered": True}),
    "int8-g128": ("integer", 64, 576, {"bits": 8, "group": 128}),
    "int8-g32": ("integer", 45, 96, {"bits": 8, "group": 32}),
    "int8-w8a8": ("integer", 72, 200, {"bits": 8, "w8a8": True}),
    "fp8-per-row": ("fp8", 70, 200, {}),
    "fp8-block": ("fp8", 64, 320, {"group": 128}),
    "fp8-w8a8": ("fp8", 72, 200, {"w8a8": True}),
    "fp8-block-w8a8": ("fp8", 40, 320, {"group": 128, "w8a8": True}),
    "codebook-g64": ("codebook", 70, 576, {"group": 64}),
    "codebook-g16": ("codebook", 40, 208, {"group": 16}),
    "codebook-g4": ("codebook", 17, 100, {"group": 4}),
    "trellis2": ("trellis", 64, 64, {"bits": 2}),
    "trellis3": ("trellis", 192, 576, {"bits": 3}),
    "trellis4": ("trellis", 128, 192, {"bits": 4}),
}


@pytest.fixture(params=WEIGHTS)
def case(request):
    kind, n, k, options = WEIGHTS[request.param]
    return random_weight(kind, n, k, **options)


def error_bound(backend, spec):
    if spec.eight_bit_inputs and backend.name == "triton":
        return 5e-2 if spec.kind == "fp8" else 2.5e-2
    if spec.kind != "dense" and getattr(backend, "round_inputs", False):
        return 2e-2
    # Triton holds codebooks in 16 bits.
    return max(ROUNDING[backend.dtype], 5e-4 if backend.name == "triton" else 0)


def test_linear_matches_the_matrix(backend, case):
    weight, matrix = case
    bias = torch.randn(len(matrix)) * matrix.std().float()
    packed = backend.pack(weight, bias)
    for num_rows in (1, 15, 70):
        x = activations(backend, num_rows, matrix.shape[1])
        got = backend.linear(x, packed)
        assert got.dtype == backend.dtype
        assert worst_row_error(got, x.double().cpu() @ matrix.T + bias) < error_bound(backend, weight.spec)


def test_embed_returns_rows(backend, case):
    weight, matrix = case
    ids = torch.tensor([len(matrix) - 1, 0, 9, 9], dtype=torch.int32)
    if weight.spec.kind == "trellis":
        with pytest.raises(ValueError, match="cannot be an embedding"):
            backend.embed(ids.to(backend.device), backend.pack(weight))
        return
    got = backend.embed(ids.to(backend.device), backend.pack(weight))
    # Where the cpu back end rounds inputs, it holds FP8 as int8. Its own tests bound the error of each value.
    is_int8 = weight.spec.kind == "fp8" and getattr(backend, "round_inputs", False)
    assert worst_row_error(got, matrix[ids]) < (2e-2 if is_int8 else max(ROUNDING[backend.dtype], 5e-4))


def test_bytes_are_as_predicted(backend, case):
    weight, _ = case
    assert tensor_bytes(backend.pack(weight)) == backend.choose_kernel(weight.spec).num_bytes


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_weights_stay_packed(backend, bits):
    weight, _ = random_weight("integer", 256, 1024, bits=bits, group=128)
    assert tensor_bytes(backend.pack(weight)) * 8 / (256 * 1024) < bits + 0.4


@pytest.mark.parametrize("kind", ["dense", "integer", "fp8", "codebook", "trellis"])
def test_out_may_be_some_float32_columns(backend, kind):
    weight, matrix = random_weight(kind, 64 if kind == "trellis" else 37, 128, group=64)
    x, wide = activations(backend, 3, 128), torch.full((3, len(matrix) + 13), 7.0, device=backend.device)
    backend.linear(x, backend.pack(weight), wide[:, 5:-8])
    assert worst_row_error(wide[:, 5:-8], x.double().cpu() @ matrix.T) < error_bound(backend, weight.spec)
    assert (wide[:, :5] == 7).all() and (wide[:, -8:] == 7).all()


@pytest.mark.parametrize("kind", ["dense", "integer", "fp8", "codebook", "trellis"])
def test_a_non_finite_row_stays_non_finite_and_alone(backend, kind):
    weight, _ = random_weight(kind, 64 if kind == "trellis" else 32, 128, group=64)
    x = activations(backend, 4, 128)
    x[1, 5], x[2, 70], x[3] = torch.nan, torch.inf, 0
    finite = backend.linear(x, backend.pack(weight)).isfinite()
    assert finite[[0, 3]].all() and not finite[[1, 2]].any()


@pytest.mark.parametrize("kind", ["integer", "fp8", "codebook"])
def test_decoding_never_builds_the_matrix(backend, kind):
    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype in ROUNDING:
                self.largest = max(self.largest, result.numel())
            return result

    weight, matrix = random_weight(kind, 1024, 1024, group=128)
    packed, x = backend.pack(weight), activations(backend, 1, 1024)
    with Watch() as watch:
        backend.linear(x, packed)
    assert 0 < watch.largest <= matrix.numel() / 4
