"""The start-up check. A faulty GPU is played by kernels whose results are spoilt after they ran."""

import logging
import warnings

import pytest
import torch

from nybble import LLM, SamplingParams
from nybble.engine import startup
from nybble.engine.engine import Engine
from nybble.engine.warm_up import prepare_kernels
from nybble.errors import EngineError, KernelError
from nybble.kernels.operands import Norm
from nybble.kernels.triton import attention, linear, small_ops, verification
from nybble.kernels.triton.checks import DecodedWeight, StartupChecker
from nybble.kernels.triton.tiles import PLAIN_TILE
from nybble.kernels.triton.tuned import LONG_CHUNK_KEY
from tests.kernels.inputs import random_weight, worst_row_error
from tests.kernels.test_linear import WEIGHTS
from tests.models.configs import write_family
from tests.models.gguf import cases as gguf_cases
from tests.models.gguf.converting import convert, quantized
from tests.quant.formats.test_readers import write_case
from tests.tiny import oracle_greedy, relative_error, tokens_of, write_tiny

SMALL = {"backend": "triton", "num_blocks": 4, "max_num_seqs": 1, "max_num_batched_tokens": 2, "max_model_len": 8}
EXACT = SMALL | {"dtype": "float32", "kv_cache_dtype": "float32"}


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1, tokenizer=False)


@pytest.fixture(autouse=True)
def _no_earlier_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def checked(folder, **options):
    llm = LLM(folder, **options)
    prepare_kernels(llm._engine._runner)
    return llm


def answers_rightly(llm, folder):
    results = llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))
    return tokens_of(results) == oracle_greedy(folder, [[5, 6]], 2, eos_token_id=None)


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", torch.float16), ("sm_90", torch.bfloat16)])
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_reference_reads_packed_weights_as_they_were_given(backend_as, target, dtype, name):
    kind, n, k, options = WEIGHTS[name]
    weight, matrix = random_weight(kind, n, k, **options)
    first = (n - 1) // 64 * 64 if kind == "trellis" else 3  # its rows are rotated in blocks
    rows = DecodedWeight(backend_as(target, dtype).pack(weight), dtype).rows(slice(first, n))
    assert worst_row_error(rows, matrix[first:]) < (4e-3 if kind in ("dense", "codebook") else 1e-6)


def test_kernels_are_checked_once_and_another_model_adds_only_its_own(one_layer, tmp_path, monkeypatch, caplog):
    with caplog.at_level(logging.INFO):
        assert answers_rightly(checked(one_layer, **EXACT), one_layer)
    assert "Comparing" in caplog.text
    monkeypatch.setattr(StartupChecker, "sample", lambda *_: pytest.fail("checked again"))
    caplog.clear()
    with caplog.at_level(logging.INFO):
        checked(one_layer, **EXACT)
        assert "Comparing" not in caplog.text
        checked(write_tiny(tmp_path / "wider", num_hidden_layers=1, intermediate_size=128, tokenizer=False), **EXACT)
        assert "Comparing 3 ops" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("fault", ["garbage", "nan", "refused"])
def test_a_wrong_tile_is_replaced_and_every_start_says_so(one_layer, monkeypatch, fault):
    multiply = linear.linear

    def faulty(inputs, weight, out, tile, *rest):
        result = multiply(inputs, weight, out, tile, *rest)
        if tile != PLAIN_TILE and not llm._engine.backend._is_dry:
            if fault == "refused":
                raise RuntimeError("out of resource: shared memory")
            result[..., -1, 7] = 30 if fault == "garbage" else torch.nan
        return result

    monkeypatch.setattr(linear, "linear", faulty)
    for _ in range(2):
        llm = LLM(one_layer, **EXACT)
        with pytest.warns(UserWarning, match="linear in steps of about 8 tokens failed its check.*a plain launch"):
            prepare_kernels(llm._engine._runner)
        assert answers_rightly(llm, one_layer)


@pytest.mark.long
def test_a_kernel_that_failed_once_gets_no_second_chance(one_layer, monkeypatch):
    wrong_once, attend = [[(lambda: [torch.zeros(1, 1)], [torch.ones(1, 1)], 0.0)]], StartupChecker.attention
    monkeypatch.setattr(StartupChecker, "attention", lambda *args: wrong_once.pop() if wrong_once else attend(*args))
    with pytest.warns(UserWarning, match="attention in steps with prompts.*a plain launch"):
        checked(one_layer, **EXACT)


@pytest.mark.long
def test_after_a_fault_that_ends_the_process_the_next_start_takes_another_way(one_layer, monkeypatch):
    def crash(*_):
        raise RuntimeError("CUDA error: an illegal instruction was encountered\nand advice")

    with monkeypatch.context() as patch, pytest.raises(EngineError, match=r"add_norm does not run \(CUDA.*Start again"):
        patch.setattr(StartupChecker, "add_norm", crash)
        patch.setattr(verification, "_is_usable", lambda device: False)
        checked(one_layer, **EXACT)
    with pytest.warns(UserWarning, match="add_norm failed its check.*a plain launch"):
        checked(one_layer, **EXACT)


def test_a_norm_with_one_large_weight_is_no_fault_before_a_w8a8_layer(backend_as):
    backend = backend_as("sm_80")
    weight, norm_weight = backend.pack(random_weight("integer", 16, 4096, bits=8, w8a8=True)[0]), torch.ones(4096)
    norm_weight[7] = 60
    x = torch.empty(8, 4096, dtype=backend.dtype, device=backend.device)
    assert (
        StartupChecker(backend).check("add_norm", x, None, Norm(norm_weight.to(backend.device), 1e-5), weight).fault
        is None
    )


@pytest.mark.long
def test_wrong_attention_for_long_chunks_gives_way_to_the_paged_kernel(one_layer, monkeypatch):
    attend = attention.attend_long_chunks
    monkeypatch.setattr(attention, "attend_long_chunks", lambda *args: attend(*args) or args[4].zero_())
    llm = LLM(one_layer, **SMALL | {"dtype": "float16"})
    llm._engine.backend.tuning.crossings[LONG_CHUNK_KEY] = 2
    with pytest.warns(UserWarning, match="attention in steps with prompts.*the paged kernel"):
        prepare_kernels(llm._engine._runner)


@pytest.mark.long
def test_an_op_that_is_wrong_in_every_way_is_never_served(one_layer, monkeypatch):
    activate, start, select = small_ops.activate, Engine._start, startup.select_backend
    monkeypatch.setattr(small_ops, "activate", lambda *args: activate(*args) * 1.1)
    monkeypatch.setattr(Engine, "_start", lambda self, *args: start(self, *args) or self.prepare_steps())
    with pytest.raises(KernelError, match=r"activate differs from the reference by 1.*--backend reference"):
        LLM(one_layer, **EXACT)
    monkeypatch.setattr(startup, "select_backend", lambda name, *rest: select(name.replace("auto", "triton"), *rest))
    with pytest.warns(UserWarning, match="slow reference back end.*activate differs"):
        llm = LLM(one_layer, **EXACT | {"backend": "auto"})
    assert llm.stats()["backend"] == "reference" and answers_rightly(llm, one_layer)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5-moe", {"dtype": "bfloat16", "quantization": "int4"}),
        ("gemma4", {"dtype": "float16", "kv_cache_dtype": "int8", "quantization": "nf4"}),
        ("gpt-oss", {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16", "deterministic": True}),
        ("gpt-oss", {"dtype": "float16", "kv_cache_dtype": "int4"}),
        ("nemotron-h", {"dtype": "bfloat16"}),
        ("deepseek-v3", {"dtype": "float16", "quantization": "int4"}),
        ("gptq-act-order", {"dtype": "float16"}),
        ("fp8-block", {"dtype": "bfloat16"}),
        ("w8a8", {"dtype": "float16"}),
    ],
)
def test_sound_kernels_pass(tiny, tmp_path, name, options):
    folder = write_case(tiny, tmp_path, name)[0] if "8" in name or "gptq" in name else write_family(tmp_path, name)
    with warnings.catch_warnings(action="error", category=UserWarning):
        checked(folder, **SMALL | {"max_num_batched_tokens": 16, "max_model_len": 70, "num_blocks": 5} | options)


@pytest.mark.long
def test_a_gguf_file_of_mixed_types_passes_and_matches_the_reference(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    converted, _ = convert(gguf_cases.write_case(tmp_path / "model", "qwen3-moe", **gguf_cases.WIDE | sizes))
    path = quantized(converted, ["Q4_K", "Q6_K", "Q5_K", "IQ4_XS", "Q8_0"]).write(tmp_path / "model.gguf")
    with warnings.catch_warnings(action="error", category=UserWarning):
        llm = checked(path, **EXACT)
    assert relative_error(llm.logits([5, 6]), LLM(path, **EXACT | {"backend": "reference"}).logits([5, 6])) < 1e-4
