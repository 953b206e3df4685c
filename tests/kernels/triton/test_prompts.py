"""The kernels that take over for prompts: the vendor's GEMM on an unpacked weight, and attention from the workspace."""

from dataclasses import replace

import pytest
import torch

from nybble.kernels.backend import CacheSpec, HeadTransform
from nybble.kernels.triton import long_attention, unpacked_linear
from nybble.kernels.triton.tuned import LONG_CHUNK_KEY, weight_key
from tests.kernels.inputs import ROUNDING, activations, make_batch, poison, random_weight, worst_row_error
from tests.kernels.test_attention import CASES, as_cached, check_attention
from tests.kernels.test_linear import WEIGHTS


def with_workspace(backend, num_bytes):
    backend._workspace = torch.full((num_bytes,), 255, dtype=torch.uint8, device=backend.device)
    return backend


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", torch.float16), ("sm_90", torch.bfloat16)])
@pytest.mark.parametrize("name", [name for name in WEIGHTS if "w8a8" not in name])
def test_an_unpacked_weight_in_several_parts_matches_the_matrix(backend_as, monkeypatch, target, dtype, name):
    (kind, n, k, options), parts = WEIGHTS[name], []
    num_bytes = 2 * 64 * (k + 128) if kind == "trellis" else 2**14  # its parts are whole blocks of rows
    backend = with_workspace(backend_as(target, dtype), num_bytes)
    weight, matrix = random_weight(kind, n, k, **options)
    bias = torch.randn(n) * matrix.std().float() if k % 64 else None
    packed, x, gemm = backend.pack(weight, bias), activations(backend, 5, k), unpacked_linear.vendor_gemm
    monkeypatch.setattr(unpacked_linear, "vendor_gemm", lambda *args: parts.append(len(args[1])) or gemm(*args))
    backend.tuning.crossings[weight_key(packed.layout)] = 5
    wide = torch.zeros(5, n + 3, dtype=dtype, device=backend.device)
    backend.linear(x, packed, wide[:, 3:])
    assert sum(parts) == n and not wide[:, :3].any()
    assert worst_row_error(wide[:, 3:], x.double().cpu() @ matrix.T + (0 if bias is None else bias)) < ROUNDING[dtype]


@pytest.mark.parametrize(
    ("options", "is_deterministic", "num_tokens", "unpacks"),
    [({}, False, 1023, False), ({}, False, 1024, True), ({}, True, 1024, False), ({"w8a8": True}, False, 1024, False)],
)
def test_the_table_says_when_a_weight_is_unpacked(backend_as, options, is_deterministic, num_tokens, unpacks):
    backend = backend_as("sm_80")
    backend._deterministic = is_deterministic
    layout = backend.pack(random_weight("integer", 16, 32, bits=8, **options)[0]).layout
    assert backend._unpacks(layout, num_tokens, None) == unpacks


@pytest.mark.parametrize(
    "case",
    [
        "window",
        *[pytest.param(name, marks=pytest.mark.long) for name in ("fp8", "int8", "bfloat16", "sinks-value-norm")],
        *[pytest.param(name, marks=pytest.mark.long) for name in ("small-head-odd-blocks", "one-key-head")],
        *[pytest.param(name, marks=pytest.mark.long) for name in ("int4", "int4-head-80")],
    ],
)
def test_staged_attention_matches_softmax_over_the_rounded_cache(backend_as, case):
    backend = with_workspace(backend_as("sm_90" if case == "fp8" else "sm_80"), 2**20)
    backend.tuning.crossings[LONG_CHUNK_KEY] = 10
    check_attention(backend, **CASES[case])
    assert not (backend._workspace == 255).all()


@pytest.mark.parametrize("window", [None, 150])
def test_chunks_that_the_workspace_cannot_hold_take_the_paged_kernel(backend_as, monkeypatch, window):
    """It has room for six tiles of 64. The batch is padded with empty chunks, as under a graph."""
    backend, chunks, staged = backend_as("sm_80"), [(130, 300), (290, 299), (0, 130), (299, 300)], []
    with_workspace(backend, 6 * 64 * 16 * 4).tuning.crossings[LONG_CHUNK_KEY] = 100
    cache, table = backend.new_cache(CacheSpec(1, 16, "fp8"), 20, 16), [*range(19, 0, -1)]
    poison(cache)
    qkv, attend = activations(backend, 300, 48), long_attention.attend_long_chunks
    queries = backend.rope_write(qkv, HeadTransform(), cache, make_batch([(0, 300)], [table], 16, backend.device))
    batch = replace(make_batch([*chunks, (0, 0), (0, 0)], [table] * 6, 16, backend.device), longest_decode=2**17)
    monkeypatch.setattr(
        "nybble.kernels.triton.attention.attend_long_chunks",
        lambda *args: staged.extend(args[2].staged_ends.tolist()) or attend(*args),
    )
    got = backend.attention(queries[batch.positions], cache, batch, 0.3, window)

    q, k, v = qkv.float().cpu().split(16, 1)
    positions = batch.positions.cpu()
    distance = positions[:, None] - torch.arange(300)
    scores = q[positions].double() @ as_cached(k, "fp8").double().T * 0.3
    weights = scores.masked_fill((distance < 0) | (distance >= (window or 300)), -torch.inf).softmax(1)
    assert worst_row_error(got, weights @ as_cached(v, "fp8").double()) < ROUNDING[backend.dtype]
    assert staged == [5] * 6
