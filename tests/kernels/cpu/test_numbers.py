"""Cases that only this back end's arithmetic and thresholds call for."""

from dataclasses import replace

import pytest
import torch

from nybble.kernels import examples
from nybble.kernels.backend import CacheSpec, HeadTransform
from nybble.kernels.cpu.backend import CpuBackend
from nybble.kernels.cpu.bandwidth import RUN_COUNTS, sum_rows
from nybble.kernels.cpu.calls import Native
from nybble.kernels.operands import Activation, PackedExperts
from nybble.kernels.weights import CodebookWeight, IntegerWeight
from nybble.quant.methods.rtn import NF4_LEVELS, round_to_fp8
from tests.kernels.inputs import make_batch, poison, random_weight, tensor_bytes, worst_row_error


def rounded_for(isa, bits, x):
    chunks = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = chunks.abs().amax(2, keepdim=True)
    if bits == 8 and isa in ("avx2", "portable"):
        peaks = peaks.maximum((chunks[..., ::2] + chunks[..., 1::2]).abs().amax(2, keepdim=True))
    # A chunk's scale is the next whole multiple of its row's unit.
    units = x.abs().amax(1)[:, None, None] / torch.tensor(127.0 * 32766)
    multipliers = (peaks * (units.reciprocal() * (1 / 127))).floor() + 1
    codes = (chunks * (units.reciprocal() / multipliers)).round()
    return (codes.double() * multipliers * units).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("group", [16, 48, 32, 96, None])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_rounding_the_inputs_is_the_only_error(isa, bits, group):
    weight, matrix = random_weight("integer", 37, 331, bits=bits, group=group)
    x = torch.randn(9, 331)
    x[:, 40] *= 500
    rounding, exact = CpuBackend(2, isa=isa), CpuBackend(2, round_inputs=False, isa=isa)
    assert worst_row_error(rounding.linear(x, rounding.pack(weight)), rounded_for(isa, bits, x) @ matrix.T) < 1e-5
    assert worst_row_error(exact.linear(x, exact.pack(weight)), x.double() @ matrix.T) < 1e-5


E2M1_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
IQ4_LEVELS = torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


@pytest.mark.parametrize(
    ("codebook", "bits", "bound"),
    [(E2M1_LEVELS, 5, 1e-5), (IQ4_LEVELS, 8, 1e-5), (NF4_LEVELS, 8, 5e-3)],
    ids=["e2m1", "iq4", "nf4"],
)
@pytest.mark.parametrize("num_tokens", [1, 2, 9])
@pytest.mark.parametrize("group", [16, 64])
def test_a_codebook_as_integers_keeps_its_levels(isa, codebook, bits, bound, num_tokens, group):
    codes, x = torch.randint(16, (70, 192)), torch.randn(num_tokens, 192)
    scales = torch.rand(70, 192 // group).half().float()
    weight = CodebookWeight(codes=codes.byte(), scales=scales, codebook=codebook, group_size=group)
    matrix = (codebook[codes] * scales.repeat_interleave(group, 1)).double()
    rounding, exact = CpuBackend(2, isa=isa), CpuBackend(2, round_inputs=False, isa=isa)
    assert worst_row_error(rounding.linear(x, rounding.pack(weight)), rounded_for(isa, bits, x) @ matrix.T) < bound
    assert worst_row_error(exact.linear(x, exact.pack(weight)), x.double() @ matrix.T) < 1e-5


@pytest.mark.parametrize("pair", [(127, 127), (127, 0), (63.5, 63.5), (127, -127), (125.5, 1.5)])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_products_do_not_overflow(isa, bits, pair):
    top = 2**bits - 1
    codes, zeros = torch.tensor([[top], [0]], dtype=torch.uint8), torch.tensor([[0], [top]], dtype=torch.uint8)
    weight = IntegerWeight(codes=codes.expand(2, 64), zeros=zeros, scales=torch.ones(2, 1), group_size=64, bits=bits)
    backend, x = CpuBackend(1, isa=isa), torch.tensor([[1.0], [-1.0]]) * torch.tensor(pair).repeat(32)
    totals = rounded_for(isa, bits, x).sum(1, keepdim=True) * torch.tensor([top, -top])
    torch.testing.assert_close(backend.linear(x, backend.pack(weight)), totals.float())


@pytest.mark.parametrize("num_tokens", [1, 2, 7])
def test_coarse_inputs_lose_a_bit_and_never_overflow(isa, num_tokens):
    backend, signs = CpuBackend(1, isa=isa, coarsely=True), torch.randn(256).sign()
    # The first two rows are the largest codes, with the inputs' own signs and against them.
    codes = torch.cat([torch.stack([signs, -signs]).clamp_min(0) * 255, torch.randint(256, (35, 256))]).byte()
    zeros, scales = torch.randint(100, 156, (37, 2)).byte(), torch.rand(37, 2).half().float()
    weight = IntegerWeight(codes=codes, zeros=zeros, scales=scales, group_size=128, bits=8)
    packed, spread = backend.pack(weight), torch.randn(num_tokens, 256)
    with_outliers = spread * (1 + 50 * (torch.arange(256) % 37 == 0))
    for x in (signs.repeat(num_tokens, 1), spread.abs() * signs, spread, with_outliers):
        expected = x @ weight.dequantize().T
        assert ((backend.linear(x, packed) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.04
    assert backend.linear(spread.index_fill(1, torch.tensor([5]), torch.nan), packed).isnan().all()


def test_coarse_inputs_that_all_round_up_fit_and_ignore_their_batch(isa):
    backend, codes = CpuBackend(1, isa=isa, coarsely=True), torch.tensor([[0], [255]]).repeat(1, 32).byte()
    weight = IntegerWeight(
        codes=codes, zeros=torch.full((2, 1), 128).byte(), scales=torch.ones(2, 1), group_size=32, bits=8
    )
    # In some rows, fifteen inputs of each lane are just above 15.5 steps, and the lane's sum nears its bound.
    x = torch.ones(201, 32)
    x[:, [0, 2]] = torch.linspace(0, 2, 201)[:, None]
    x, packed = torch.cat([x, -x]), backend.pack(weight)
    got = backend.linear(x, packed)
    torch.testing.assert_close(got, x @ weight.dequantize().T, rtol=0.04, atol=0)
    for size in (1, 2, 5):
        assert torch.equal(torch.cat([backend.linear(rows, packed) for rows in x.split(size)]), got)


def gguf_weight(name, **changes):
    """With a codebook of integers, as GGUF's are."""
    weight = examples.random_weight(examples.sized(replace(examples.GGUF_TYPES[name], **changes), 37, 768))
    return replace(weight, codebook=IQ4_LEVELS) if isinstance(weight, CodebookWeight) else weight


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("name", examples.GGUF_TYPES)
def test_gguf_types_lose_nothing_but_the_rounding_of_inputs(isa, name, reordered):
    weight, x = gguf_weight(name, reordered=reordered), torch.randn(7, 768)
    matrix, order = weight.dequantize(), weight.column_order if reordered else torch.arange(768)
    rounding, exact = CpuBackend(2, isa=isa), CpuBackend(2, round_inputs=False, isa=isa)
    assert "int8 inputs" in rounding.choose_kernel(weight.spec).name
    rounded = rounded_for(isa, 8 if weight.spec.kind == "codebook" else weight.bits, x[:, order])
    assert worst_row_error(rounding.linear(x, rounding.pack(weight)), rounded @ matrix[:, order].double().T) < 1e-5
    assert worst_row_error(exact.linear(x, exact.pack(weight)), x.double() @ matrix.double().T) < 1e-5
    assert torch.equal(rounding.embed(torch.arange(37), rounding.pack(weight)), matrix)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "q5_1", "iq2_s"])
def test_each_expert_has_its_own_scales_and_offsets(isa, name):
    backend, x = CpuBackend(2, round_inputs=False, isa=isa), torch.randn(3, 256)
    specs = [examples.sized(replace(examples.GGUF_TYPES[name], reordered=True), n, 256) for n in (512, 256)]
    weights = [[examples.random_weight(spec) for _ in range(3)] for spec in specs]
    gate_up, down = (backend.pack_experts(part[0].spec, 3, [(weight, None) for weight in part]) for part in weights)
    chosen = torch.arange(3, dtype=torch.int32)[:, None]
    got = backend.moe(x, chosen, torch.ones(3, 1), PackedExperts((gate_up,), down, Activation()))
    for token, (first, second) in enumerate(zip(*weights, strict=True)):
        gate, up = (first.dequantize().double() @ x[token].double()).chunk(2)
        expected = second.dequantize().double() @ (gate * gate.sigmoid() * up)
        assert worst_row_error(got[[token]], expected[None]) < 1e-5


# As the files hold them.
GGUF_BITS = {"q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625, "iq4_xs": 4.25, "q2_0": 2.25}
GGUF_BITS |= {"q4_0": 4.5, "q4_1": 5, "q5_0": 5.5, "q5_1": 6, "q8_0": 8.5}


@pytest.mark.parametrize("name", GGUF_BITS)
def test_gguf_types_are_about_as_small_as_in_their_files(isa, name):
    spec, backend = examples.sized(examples.GGUF_TYPES[name], 64, 512), CpuBackend(1, isa=isa)
    num_bytes = tensor_bytes(backend.pack(examples.random_weight(spec)))
    assert num_bytes == backend.choose_kernel(spec).num_bytes
    assert 8 * num_bytes / (64 * 512) <= 1.05 * GGUF_BITS[name]


@pytest.mark.parametrize(("group", "step_group"), [(None, 64), (128, 64), (96, 32), (16, 16)])
def test_fp8_as_int8_rounds_only_values_far_below_their_neighbours(isa, group, step_group):
    weight, matrix = random_weight("fp8", 37, 203, group=group)
    weight.codes[0] %= 8  # subnormals
    matrix[0] = weight.codes[0] * 2.0**-9 * weight.scales[0, torch.arange(203) // weight.group_size]
    rounding, exact = CpuBackend(1, isa=isa), CpuBackend(1, round_inputs=False, isa=isa)
    assert torch.equal(exact.embed(torch.arange(37), exact.pack(weight)).double(), matrix)
    got = rounding.embed(torch.arange(37), rounding.pack(weight)).double()
    for values, expected in zip(got.split(step_group, 1), matrix.split(step_group, 1), strict=True):
        peaks = expected.abs().amax(1, keepdim=True)
        assert ((values - expected).abs() <= peaks / 128 * (expected.abs() < peaks / 8)).all()


def test_fp8_as_int8_errs_a_fifth_as_much_as_fp8_itself(isa):
    values, backend = torch.randn(64, 1024), CpuBackend(1, isa=isa)
    weight = round_to_fp8(values)
    got = backend.embed(torch.arange(64), backend.pack(weight))
    assert (got - weight.dequantize()).norm() < (weight.dequantize() - values).norm() / 5


def test_a_weight_of_several_slices(isa):
    weight, matrix = random_weight("integer", 1100, 260, group=1)
    backend, x = CpuBackend(2, isa=isa), torch.randn(2, 260)
    assert worst_row_error(backend.linear(x, backend.pack(weight)), x.double() @ matrix.T) < 1e-5


def test_silu_is_accurate_element_by_element(isa):
    gate = torch.linspace(-80, 80, 20001)[None]
    got = CpuBackend(1, isa=isa).activate(gate, None, Activation())
    torch.testing.assert_close(got.double(), gate.double() * gate.double().sigmoid(), rtol=5e-7, atol=0)


def through_the_cache(backend, values, cache_dtype):
    """A one-token sequence attends to its own value alone."""
    count, head_dim = values.shape
    cache = backend.new_cache(CacheSpec(1, head_dim, cache_dtype), count, 1)
    batch = make_batch([(0, 1)] * count, [[i] for i in range(count)], 1, backend.device)
    qkv = torch.cat([torch.zeros(count, 2 * head_dim), values], 1)
    return backend.attention(backend.rope_write(qkv, HeadTransform(), cache, batch), cache, batch, 1.0, None)


@pytest.mark.parametrize("cache_dtype", ["float16", "bfloat16"])
def test_sixteen_bit_caches_round_as_torch_does(isa, cache_dtype):
    """Every finite value, the ties between them, and what lies outside."""
    dtype = getattr(torch, cache_dtype)
    exact = torch.arange(2**15, dtype=torch.int16).view(dtype).float()
    exact = exact[exact.isfinite()]
    ties = exact[:-1] + exact.diff() / 2
    values = torch.cat([exact, ties, ties * 1.0001, torch.tensor([65519.0, 65520.0, 3.4e38, torch.inf, torch.nan])])
    values = torch.cat([values, -values, torch.zeros(-2 * len(values) % 256)]).view(-1, 256)
    got = through_the_cache(CpuBackend(2, isa=isa), values, cache_dtype)
    torch.testing.assert_close(got, values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cache_dtype", ["fp8", "int8", "int4"])
def test_quantized_caches_do_not_hide_a_non_finite_value(isa, cache_dtype):
    values = torch.randn(4, 40)
    values[1, 3], values[2, 39], values[3] = torch.nan, -torch.inf, 0
    finite = through_the_cache(CpuBackend(1, isa=isa), values, cache_dtype).isfinite().all(1)
    assert finite.tolist() == [True, False, False, True]


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(("heads", "head_dim", "block_size"), [(3, 64, 16), (8, 128, 64), (100, 6, 3)])
def test_attention_at_depth(isa, heads, head_dim, block_size, window):
    """Scores that grow along the sequence make each span outweigh those before it."""
    backend, length = CpuBackend(3, isa=isa), 1500
    qkv = torch.randn(length, heads + 2, head_dim)
    qkv[:, heads] *= torch.linspace(0.5, 2, length)[:, None]
    table = torch.randperm(-(-length // block_size)).tolist()
    cache = backend.new_cache(CacheSpec(1, head_dim, "float32"), len(table), block_size)
    poison(cache)
    backend.rope_write(qkv.flatten(1), HeadTransform(), cache, make_batch([(0, length)], [table], block_size, "cpu"))
    for count in (1, 40):
        batch = make_batch([(length - count, length)], [table], block_size, "cpu")
        got = backend.attention(qkv[-count:, :heads].contiguous(), cache, batch, 0.125, window)
        expected = []
        for end in range(length - count + 1, length + 1):
            seen = qkv[end - (window or end) : end].double()
            expected.append((seen[-1, :heads] @ seen[:, heads].T * 0.125).softmax(1) @ seen[:, heads + 1])
        assert worst_row_error(got, torch.stack(expected)) < 1e-5


@pytest.mark.parametrize("num_runs", RUN_COUNTS)
def test_measuring_bandwidth_reads_every_word(isa, num_runs):
    rows = torch.randint(1000, (5, 1024), dtype=torch.int32)
    assert sum_rows(Native(isa, 2), rows, num_runs).tolist() == rows.sum(1).tolist()


def test_gelu_is_within_a_few_rounding_errors(isa):
    x = torch.linspace(-12, 12, 4001)[None]
    errors = CpuBackend(1, isa=isa).activate(x, None, Activation("gelu")) - x * torch.special.ndtr(x.double())
    assert (errors.abs() <= 4e-7 * x.abs()).all()
