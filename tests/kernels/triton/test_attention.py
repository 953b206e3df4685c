"""What the cases of every back end do not reach: many spans, many heads, long windows and very large pools."""

import pytest
import torch

from nybble.errors import OptionError
from nybble.kernels.backend import CacheSpec, HeadTransform
from tests.kernels.inputs import ROUNDING, activations, make_batch, poison, worst_row_error
from tests.kernels.test_attention import as_cached, spread

HEAD_DIM, BLOCK_SIZE = 16, 16


def attend_last(backend, cache, table, qkv, chunk, window=None):
    """Write one sequence with one KV head, and attend from its last tokens."""
    length = len(qkv)
    whole = make_batch([(0, length)], [table], BLOCK_SIZE, backend.device)
    last = make_batch([(length - chunk, length)], [table], BLOCK_SIZE, backend.device)
    queries = backend.rope_write(qkv, HeadTransform(), cache, whole)
    return backend.attention(queries[-chunk:], cache, last, 0.3, window)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("heads", "length", "chunk", "window"),
    [(2, 1100, 1, None), (2, 400, 1, 130), (2, 385, 1, 2), (20, 70, 1, None), (1, 400, 200, 3), (3, 300, 90, 130)],
    ids=["two-merges", "window-over-spans", "window-over-tile-edge", "many-heads", "hidden-tiles", "long-window"],
)
def test_one_sequence_among_nan_blocks(backend_as, target, heads, length, chunk, window):
    backend, num_blocks = backend_as(target), -(-length // BLOCK_SIZE)
    cache = backend.new_cache(CacheSpec(1, HEAD_DIM, "fp8"), num_blocks + 1, BLOCK_SIZE)
    poison(cache)
    table = (torch.randperm(num_blocks) + 1).tolist() + [0] * 9
    qkv = activations(backend, length, (heads + 2) * HEAD_DIM)
    got = attend_last(backend, cache, table, qkv, chunk, window)

    q, k, v = qkv.float().cpu().view(length, -1, HEAD_DIM).split([heads, 1, 1], 1)
    k, v = as_cached(k[:, 0], "fp8").double(), as_cached(v[:, 0], "fp8").double()
    distance = torch.arange(length - chunk, length)[:, None, None] - torch.arange(length)
    scores = (q[-chunk:].double() @ k.T * 0.3).masked_fill(
        (distance < 0) | (distance >= (window or length)), -torch.inf
    )
    assert worst_row_error(got, scores.softmax(-1) @ v) < ROUNDING[backend.dtype]


@pytest.mark.parametrize("chunk", [1, 20])
@pytest.mark.parametrize("head_dim", [320, 512])
def test_rdna_sums_a_large_head_in_parts(backend_as, head_dim, chunk):
    backend, length = backend_as("gfx1100"), 40
    cache = backend.new_cache(CacheSpec(1, head_dim, "fp8"), 3, BLOCK_SIZE)
    qkv = activations(backend, length, 5 * head_dim)
    got = attend_last(backend, cache, [2, 0, 1], qkv, chunk)

    q, k, v = qkv.float().cpu().view(length, -1, head_dim).split([3, 1, 1], 1)
    k, v = as_cached(k[:, 0], "fp8").double(), as_cached(v[:, 0], "fp8").double()
    is_later = torch.arange(length - chunk, length)[:, None, None] < torch.arange(length)
    scores = (q[-chunk:].double() @ k.T * 0.3).masked_fill(is_later, -torch.inf)
    assert worst_row_error(got, scores.softmax(-1) @ v) < ROUNDING[backend.dtype]


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.long)])
@pytest.mark.parametrize(("length", "chunk"), [(150, 1), (21, 9)], ids=["three-spans", "prefill"])
def test_the_int4_cache_with_and_without_ptx(backend_as, target, length, chunk):
    backend = backend_as(target)
    cache = backend.new_cache(CacheSpec(1, HEAD_DIM, "int4"), 10, BLOCK_SIZE)
    poison(cache)
    qkv = activations(backend, length, 4 * HEAD_DIM)
    got = attend_last(backend, cache, [*range(9, -1, -1)], qkv, chunk)

    q, k, v = qkv.double().cpu().view(length, -1, HEAD_DIM).split([2, 1, 1], 1)
    k, v = spread(as_cached(spread(k[:, 0]), "int4", are_keys=True)), as_cached(v[:, 0], "int4")
    is_later = torch.arange(length - chunk, length)[:, None, None] < torch.arange(length)
    scores = (q[-chunk:] @ k.T * 0.3).masked_fill(is_later, -torch.inf)
    assert worst_row_error(got, scores.softmax(-1) @ v) < ROUNDING[backend.dtype]


@pytest.mark.parametrize("chunk", [1, 16])
def test_a_block_past_two_gib_answers_as_the_first_does(backend_as, chunk):
    """Only those two blocks are touched, and on a CPU untouched memory is free."""
    torch.use_deterministic_algorithms(False)
    backend, last = backend_as("sm_80"), 2**31 // (BLOCK_SIZE * 128)
    cache = backend.new_cache(CacheSpec(1, 128, "fp8"), last + 1, BLOCK_SIZE)
    qkv = activations(backend, BLOCK_SIZE, 4 * 128)
    far, near = (attend_last(backend, cache, [block], qkv, chunk) for block in (last, 0))
    assert cache.keys[last].storage_offset() == 2**31 and torch.equal(cache.keys[last], cache.keys[0])
    assert torch.equal(far, near)
    backend.copy_blocks([cache.values], [cache.values], [(last, 1)])
    assert torch.equal(cache.values[1], cache.values[0])


@pytest.mark.parametrize("cache_dtype", ["fp8", "int8", "int4"])
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_nan_value_is_not_rounded_into_a_number(backend_as, cache_dtype):
    backend = backend_as("sm_80")
    cache = backend.new_cache(CacheSpec(1, HEAD_DIM, cache_dtype), 1, BLOCK_SIZE)
    qkv = activations(backend, 5, 3 * HEAD_DIM)
    qkv[2, -1] = torch.nan
    assert attend_last(backend, cache, [0], qkv, 1).isnan().all()


def test_a_head_too_large_for_the_tiles_is_refused(backend_as):
    with pytest.raises(OptionError, match=r"640 dimensions.*at most 512.*--backend reference"):
        backend_as("sm_80").new_cache(CacheSpec(1, 640, "fp8"), 4, 16)
