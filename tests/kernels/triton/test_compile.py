"""The back end's own launches, compiled for GPUs that are not there. The interpreter accepts much that they refuse."""

from dataclasses import replace

import pytest
import torch
import triton

from nybble.kernels.examples import GGUF_TYPES, TRELLIS_TYPES, sized
from nybble.kernels.triton.device import GPUS
from nybble.kernels.triton.machine_code import TENSOR_CORES, leaves_dot_running, parse_sass
from nybble.kernels.weights import WeightSpec
from tests.kernels.triton import launches
from tests.kernels.triton.launches import assert_sound

pytestmark = pytest.mark.long

AMPERE_AND_HOPPER = ("sm_80", "sm_90")
AMD = ("gfx942", "gfx1100")
TIGHTEST_AND_HOPPER = ("sm_86", "sm_90")  # no GPU has less shared memory than the first


def weight(kind, bits, group=None, n=4096, k=14336, **options):
    """By default at the size of Llama-3.1-8B's down projection."""
    return WeightSpec(kind, n, k, bits, group or k, **options)


INT4 = weight("integer", 4, 128)
GGUF_WEIGHTS = {name: sized(spec, 4096, 14336) for name, spec in GGUF_TYPES.items()}
INT8_W8A8, FP8_W8A8 = weight("integer", 8, eight_bit_inputs=True), weight("fp8", 8, eight_bit_inputs=True)
WEIGHTS = {
    "dense": weight("dense", 16, n=128256, k=8192),
    "int3": weight("integer", 3, 64),
    "int4": INT4,
    "int4-g16": weight("integer", 4, 16),
    "int8": weight("integer", 8, 128),
    "fp8-block": weight("fp8", 8, 128),
    "codebook": weight("codebook", 4, 64),
    "q4_k": GGUF_WEIGHTS["q4_k"],
    "q6_k": GGUF_WEIGHTS["q6_k"],
}
TRELLIS_WEIGHTS = {name: sized(spec, 4096, 14336) for name, spec in TRELLIS_TYPES.items()}
MORE_WEIGHTS = {
    **GGUF_WEIGHTS,
    **TRELLIS_WEIGHTS,
    "narrow-trellis3": weight("trellis", 3, n=960, k=576),
    "narrow-q5_1": sized(GGUF_TYPES["q5_1"], 19, 96),
    "int2": weight("integer", 2, 64),
    "int4-act-order": replace(INT4, reordered=True),
    "int8-g32": weight("integer", 8, 32),
    "int8-per-row": weight("integer", 8),
    "int8-w8a8": INT8_W8A8,
    "int8-g128-w8a8": replace(INT8_W8A8, group_size=128),
    "fp8-w8a8": FP8_W8A8,
    "fp8-block-w8a8": replace(FP8_W8A8, group_size=128),
    "codebook-g16": weight("codebook", 4, 16),
    "ragged": weight("integer", 4, 64, n=960, k=576),
    "uneven-splits": weight("integer", 4, 128, k=11008),
    "narrow-int3": weight("integer", 3, 20, n=19, k=90),
    "narrowest-int3": weight("integer", 3, 16, n=17, k=32),
    "odd-w8a8": weight("fp8", 8, n=37, k=203, eight_bit_inputs=True),
}
ATTENTION = {
    "other-GPUs": {"targets": ("sm_86", "sm_89", "sm_100", "sm_120", *AMD)},
    "one-sequence": {"chunk_sizes": [1], "dtype": torch.float16},
    "float32-queries": {"dtype": torch.float32},
    "float32-head-64": {"dtype": torch.float32, "cache_dtype": "float32", "head_dim": 64},
    "float32-head-256": {"dtype": torch.float32, "cache_dtype": "float32", "head_dim": 256},
    "int8": {"cache_dtype": "int8"},
    "int4-other-GPUs": {"cache_dtype": "int4", "targets": ("sm_86", "sm_120", *AMD)},
    "int4-head-80": {"cache_dtype": "int4", "head_dim": 80, "block_size": 5, "dtype": torch.float32},
    "float16": {"cache_dtype": "float16"},
    "float32": {"cache_dtype": "float32"},
    "window-and-norms": {"window": 1000, "norms": True},
    "head-64": {"heads": 15, "kv_heads": 5, "head_dim": 64},
    "head-96": {"heads": 32, "kv_heads": 32, "head_dim": 96, "block_size": 256},
    "head-256": {"heads": 8, "kv_heads": 1, "head_dim": 256, "cache_dtype": "bfloat16"},
    "head-256-fp8": {"heads": 8, "kv_heads": 1, "head_dim": 256},
    "small-head-odd-blocks": {"head_dim": 12, "block_size": 5},
    "blocks-of-one": {"block_size": 1},
}


def named(compiled, kernel):
    (launch,) = (launch for launch in compiled if launch.kernel == kernel)
    return launch


def assert_lean_loop(launch):
    assert launch.count(TENSOR_CORES) > 0
    assert launch.count(r"LDGSTS\S*\.(64|128)") > 0, "the loop has no wide asynchronous loads"
    assert launch.count(r"LDG\.E\.[US](8|16)|I2F\.F16") == 0


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_go_from_wide_loads_to_tensor_cores_in_registers(compile_on, name):
    for target, compiled in compile_on(AMPERE_AND_HOPPER, launches.linear, torch.bfloat16, WEIGHTS[name], 16).items():
        assert_sound(compiled, GPUS[target])
        gemm = named(compiled, "linear_kernel")
        assert_lean_loop(gemm)
        assert gemm.spill_bytes == 0 and gemm.count("I2F") == 0
        if (name, target, triton.__version__) != ("int3", "sm_80", "3.6.0"):  # there the narrow third plane does
            assert gemm.count("STS") <= 2, "more than the scales goes through shared memory"


def test_int4_decoding_costs_under_three_instructions_a_weight(compile_on):
    for compiled in compile_on(AMPERE_AND_HOPPER, launches.linear, torch.float16, INT4, 1).values():
        gemm = named(compiled, "linear_kernel")
        assert 1 < gemm.count() * gemm.threads / (128 * 128) < 3


@pytest.mark.parametrize(("name", "ceiling"), [("q4_k", 3.5), ("q6_k", 4.3)])
def test_k_quants_decode_in_few_instructions_a_weight(compile_on, name, ceiling):
    for compiled in compile_on(AMPERE_AND_HOPPER, launches.linear, torch.float16, GGUF_WEIGHTS[name], 1).values():
        gemm = named(compiled, "linear_kernel")
        assert 1 < gemm.count() * gemm.threads / (128 * 128) < ceiling
        assert gemm.spill_bytes == 0 and gemm.count("STS") == 0


@pytest.mark.parametrize("name", ["q4_k", "q6_k"])
@pytest.mark.parametrize("num_tokens", [1, 256])
def test_k_quants_decode_with_no_spills(compile_on, name, num_tokens):
    by_target = compile_on(
        (*TIGHTEST_AND_HOPPER, "gfx942"), launches.linear, torch.bfloat16, GGUF_WEIGHTS[name], num_tokens
    )
    for target, compiled in by_target.items():
        assert not named(compiled, "linear_kernel").faults(GPUS[target].shared_bytes, may_spill=False)


@pytest.mark.parametrize("name", TRELLIS_WEIGHTS)
def test_trellis_codes_decode_in_at_most_six_instructions_a_weight(compile_on, name):
    [compiled] = compile_on(["sm_90"], launches.linear, torch.bfloat16, TRELLIS_WEIGHTS[name], 1).values()
    gemm = named(compiled, "linear_kernel")
    assert not gemm.faults(GPUS["sm_90"].shared_bytes, may_spill=False)
    assert_lean_loop(gemm)
    assert 1 < gemm.count() * gemm.threads / (128 * 128) <= 6 and gemm.count("STS") == 0


def test_trellis_experts_and_a_large_batch_compile_with_no_spills(compile_on):
    spec = TRELLIS_WEIGHTS["trellis3"]
    for targets, function, num_tokens in (
        (["sm_90"], launches.moe_in_slots, 1),
        (["sm_86", "gfx942"], launches.linear, 256),
    ):
        for target, compiled in compile_on(targets, function, torch.bfloat16, spec, num_tokens).items():
            assert not [launch for launch in compiled if launch.faults(GPUS[target].shared_bytes, may_spill=False)]


@pytest.mark.parametrize("num_tokens", [64, 256, 896])
def test_larger_tiles(compile_on, num_tokens):
    for target, compiled in compile_on(AMPERE_AND_HOPPER, launches.linear, torch.float16, INT4, num_tokens).items():
        assert_sound(compiled, GPUS[target])
        assert_lean_loop(named(compiled, "linear_kernel"))
        assert named(compiled, "linear_kernel").spill_bytes == 0


@pytest.mark.parametrize(("spec", "opcodes"), [(INT8_W8A8, ("IMMA", "IGMMA")), (FP8_W8A8, ("HMMA", "QGMMA"))], ids=str)
def test_w8a8_multiplies_in_eight_bits_where_the_gpu_can(compile_on, spec, opcodes):
    by_target = compile_on(AMPERE_AND_HOPPER, launches.linear, torch.bfloat16, spec, 256)
    for (target, compiled), opcode in zip(by_target.items(), opcodes, strict=True):
        assert_sound(compiled, GPUS[target])
        gemm = named(compiled, "linear_kernel")
        assert gemm.count(opcode) == gemm.count(TENSOR_CORES) > 0


@pytest.mark.parametrize(("spec", "opcodes"), [(INT8_W8A8, ("IMMA", "IGMMA")), (FP8_W8A8, ("HMMA", "QGMMA"))], ids=str)
def test_w8a8_experts_multiply_a_prompt_in_eight_bits(compile_on, spec, opcodes):
    by_target = compile_on(AMPERE_AND_HOPPER, launches.moe, torch.bfloat16, replace(spec, group_size=128), 2048)
    for (target, compiled), opcode in zip(by_target.items(), opcodes, strict=True):
        assert_sound(compiled, GPUS[target])
        gemms = [launch for launch in compiled if launch.kernel == "experts_kernel"]
        assert len(gemms) == 2 and all(gemm.count(opcode) == gemm.count(TENSOR_CORES) > 0 for gemm in gemms)


@pytest.mark.parametrize(("num_tokens", "reordered"), [(1, False), (2048, True)])
def test_experts_in_slots_compile(compile_on, num_tokens, reordered):
    spec = WeightSpec("integer", 1, 1, 4, 128, reordered=reordered)
    for target, compiled in compile_on(
        ("sm_86", "gfx942"), launches.moe_in_slots, torch.bfloat16, spec, num_tokens
    ).items():
        assert_sound(compiled, GPUS[target])
        assert [launch.kernel for launch in compiled].count("experts_kernel") == 2


def test_a_long_chunk_takes_far_fewer_instructions_than_paged_attention(compile_on):
    for compiled in compile_on(AMPERE_AND_HOPPER, launches.attention, torch.float16, [1, 512]).values():
        staged, paged = named(compiled, "long_chunk_kernel"), named(compiled, "prefill_kernel")
        assert_lean_loop(staged)
        assert staged.count(TENSOR_CORES) == paged.count(TENSOR_CORES) and staged.count() < 0.7 * paged.count()
        assert staged.spill_bytes == 0


def test_fp8_attention_needs_no_fp8_type_and_spills_nothing_in_decode(compile_on):
    for target, compiled in compile_on(AMPERE_AND_HOPPER, launches.attention, torch.bfloat16, [1] * 16 + [512]).items():
        assert_sound(compiled, GPUS[target])
        decode, prefill = named(compiled, "decode_kernel"), named(compiled, "prefill_kernel")
        assert_lean_loop(decode)
        assert_lean_loop(prefill)
        assert decode.spill_bytes == 0 and prefill.spill_bytes <= 64
        assert decode.count() * decode.threads / (2 * 64 * 128) < 4.5, "instructions for each byte of the cache"


def test_int4_attention_decodes_from_wide_loads_in_registers(compile_on):
    by_target = compile_on(AMPERE_AND_HOPPER, launches.attention, torch.bfloat16, [1] * 16, cache_dtype="int4")
    for target, compiled in by_target.items():
        decode = named(compiled, "decode_kernel")
        assert not decode.faults(GPUS[target].shared_bytes, may_spill=False)
        assert_lean_loop(decode)
        assert decode.count() * decode.threads / (2 * 64 * 128) < 4.5, "instructions for each cached number"


def test_prefill_from_a_float_cache_waits_for_its_last_dot(compile_on):
    """Its values go from memory to the dot untouched, so nothing else makes Hopper wait."""
    by_target = compile_on(AMPERE_AND_HOPPER, launches.attention, torch.bfloat16, [512], cache_dtype="bfloat16")
    for target, compiled in by_target.items():
        assert_sound(compiled, GPUS[target])
        assert_lean_loop(named(compiled, "prefill_kernel"))


def test_mla_decodes_from_wide_loads_and_keeps_its_queries_out_of_registers(compile_on):
    for target, compiled in compile_on(
        TIGHTEST_AND_HOPPER, launches.real_op, torch.bfloat16, "latent_attention", False
    ).items():
        decode = named(compiled, "decode_kernel")
        assert not decode.faults(GPUS[target].shared_bytes, may_spill=False)
        assert_lean_loop(decode)


@pytest.mark.parametrize("op", ["latent_write", "route", "mamba", "add_lora"])
def test_other_families_ops_compile_for_a_prompt(compile_on, op):
    [compiled] = compile_on(["sm_90"], launches.real_op, torch.bfloat16, op, True).values()
    assert_sound(compiled, GPUS["sm_90"])


def test_amd_decodes_on_matrix_cores_with_no_spills(compile_on):
    for call in ((launches.linear, torch.float16, INT4, 1), (launches.attention, torch.float16, [1] * 16)):
        for target, compiled in compile_on(AMD, *call).items():
            assert not [launch for launch in compiled if launch.faults(GPUS[target].shared_bytes, may_spill=False)]
            assert any(launch.count(TENSOR_CORES) for launch in compiled)


def test_amd_decodes_heads_of_512_with_no_spills(compile_on):
    shape = {"heads": 8, "kv_heads": 1, "head_dim": 512}
    for target, compiled in compile_on(AMD, launches.attention, torch.float16, [1] * 16, **shape).items():
        assert not named(compiled, "decode_kernel").faults(GPUS[target].shared_bytes, may_spill=False)


@pytest.mark.parametrize(
    "spec",
    [
        weight("integer", 4, 128, k=4096, reordered=True),
        weight("integer", 8, k=4096, eight_bit_inputs=True),
        weight("trellis", 3, k=4096),
    ],
    ids=str,
)
def test_the_op_before_reorders_rounds_or_rotates_a_weights_inputs(compile_on, spec):
    for target, compiled in compile_on(("sm_90", "gfx942"), launches.fused_inputs, torch.float16, spec).items():
        assert not [launch for launch in compiled if launch.faults(GPUS[target].shared_bytes, may_spill=False)]


@pytest.mark.parametrize(("pending", "running"), [("0x0", False), ("0x1", True)])
def test_a_running_dot_is_recognised(pending, running):
    sass = f"""
        /*0100*/  HGMMA.64x16x16.F32 R24, R40, gdesc[UR4], R24, gsb0 ;
        /*0110*/  WARPGROUP.DEPBAR.LE gsb0, {pending} ;
        /*0120*/  @P0 BRA 0x100 ;
    """
    assert leaves_dot_running(parse_sass(sass)) == running


@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS | MORE_WEIGHTS)
def test_every_weight(compile_on, name):
    spec = (WEIGHTS | MORE_WEIGHTS)[name]
    for call in (
        *(
            (TIGHTEST_AND_HOPPER, launches.linear, torch.bfloat16, spec, num_tokens)
            for num_tokens in (1, 64, 896, 4096)
        ),
        (TIGHTEST_AND_HOPPER, launches.linear, torch.float32, spec, 16),
        (() if spec.kind == "trellis" else TIGHTEST_AND_HOPPER, launches.embed, torch.bfloat16, spec),
        (("sm_89", "sm_120", *AMD), launches.linear, torch.float16, spec, 16),
    ):
        for target, compiled in compile_on(*call).items():
            assert_sound(compiled, GPUS[target])


@pytest.mark.slow
@pytest.mark.parametrize("name", ATTENTION)
def test_every_attention(compile_on, name):
    options = {"targets": TIGHTEST_AND_HOPPER, "dtype": torch.bfloat16, "chunk_sizes": [1] * 16 + [512]}
    for target, compiled in compile_on(function=launches.attention, **options | ATTENTION[name]).items():
        assert_sound(compiled, GPUS[target])


@pytest.mark.slow
@pytest.mark.parametrize("width", [37, 576, 8192])
def test_small_ops_on_every_gpu(compile_on, width):
    for target, compiled in compile_on(GPUS, launches.small_ops, torch.bfloat16, width).items():
        assert_sound(compiled, GPUS[target])
        assert not any(launch.spill_bytes for launch in compiled)
