"""Quantized files stay packed, and give the values that the `gguf` package decodes."""

import json
from dataclasses import astuple

import gguf
import numpy as np
import pytest
import torch

from nybble import LLM, CheckpointError, OptionError
from nybble.app.inspection import inspect_model
from nybble.app.quantize.evaluation import evaluate
from nybble.engine.options import EngineOptions
from nybble.quant import online
from tests.models.gguf.cases import WIDE, write_case
from tests.models.gguf.converting import (
    PROMPT,
    convert,
    decode,
    decoded_llama_logits,
    logits_of,
    quantized,
    random_blocks,
    set_type_id,
)
from tests.quant.quantizing import TEXT
from tests.tiny import EXACT, relative_error

TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0", "MXFP4"),
    *("NVFP4", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
DOWN = "blk.0.ffn_down.weight"
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256}
WIDE_CASES = {
    "qwen3.5-moe": WIDE_EXPERTS | {"linear_value_head_dim": 64},
    "gemma4": WIDE_EXPERTS | {"hidden_size_per_layer_input": 64},
    "gpt-oss": WIDE,
    "phi3": WIDE | {"rope_parameters": None},
    "gpt2": {"hidden_size": 256},
}


@pytest.fixture(scope="module")
def llama(wide):
    return convert(wide)[0]


def as_floats(converted):
    return converted.changed(tensors={name: decode(tensor) for name, tensor in converted.tensors.items()})


def mixed_family(tmp_path, name):
    """With experts whose gate and up differ only in their codebook, quantized routers and reordered columns."""
    converted = quantized(
        convert(write_case(tmp_path / name, name, **WIDE_CASES[name]))[0], ["IQ4_XS", "IQ3_S", "Q4_K"]
    )
    for part, type_name in (("gate", "IQ3_S"), ("up", "IQ3_XXS")):
        if stack := converted.tensors.get(key := f"blk.0.ffn_{part}_exps.weight"):
            converted.tensors[key] = random_blocks(type_name, decode(stack).shape, 1)
    return converted


def check(path, expected):
    assert relative_error(logits_of(path), expected) < 1e-4
    assert relative_error(logits_of(path, backend="cpu"), expected) < 2e-3


@pytest.mark.parametrize("type_name", TYPES)
def test_a_type_matches_the_gguf_packages_decoding_in_transformers(wide, llama, path, type_name):
    converted = quantized(llama, [type_name])
    check(converted.write(path), decoded_llama_logits(wide, converted.tensors))


def test_projections_of_one_input_may_differ_in_type(wide, llama, path):
    converted = quantized(llama, ["Q4_K", "IQ3_S", "IQ3_XXS", "Q6_K", "IQ4_XS"])
    converted = converted.changed(tensors={"blk.0.attn_k.weight": llama.tensors["blk.0.attn_k.weight"].astype("f2")})
    check(converted.write(path), decoded_llama_logits(wide, converted.tensors))


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", *(pytest.param(name, marks=pytest.mark.long) for name in list(WIDE_CASES)[1:])]
)
def test_a_quantized_family_matches_its_decoded_file(tmp_path, path, name):
    converted = mixed_family(tmp_path, name)
    check(converted.write(path), logits_of(as_floats(converted).write(tmp_path / "floats.gguf")))


@pytest.mark.slow
def test_triton_runs_mixed_experts_and_reordered_columns(tmp_path, path):
    pytest.importorskip("triton")
    mixed_family(tmp_path, "qwen3.5-moe").write(path)
    options = {"backend": "triton", "dtype": "float16", "kv_cache_dtype": "float16", "num_blocks": 4}
    assert relative_error(logits_of(path, PROMPT[:5], **options), logits_of(path, PROMPT[:5])) < 0.01


def test_nvfp4_and_fp8_are_multiplied_by_their_own_scales(tmp_path, path):
    converted = convert(write_case(tmp_path / "model", "mixtral", num_hidden_layers=1))[0]
    stack, query, key = "blk.0.ffn_up_exps", "blk.0.attn_q", "blk.0.attn_k"
    blocks, factors = random_blocks("NVFP4", (4, 96, 64), 0), np.array([0.5, 1, 2, 3], "f")
    codes = {stem: torch.tensor(converted.tensors[f"{stem}.weight"]).to(torch.float8_e4m3fn) for stem in (query, key)}
    stored = {f"{stem}.weight": values.view(torch.int8).numpy() for stem, values in codes.items()}
    stored |= {f"{stack}.weight": blocks, f"{stack}.scale": factors, f"{query}.scale": factors[:1]}
    stored |= {f"{query}.input_scale": factors[3:], f"{key}.k_scale": factors[3:]}
    converted.changed(tensors=stored).write(path)
    for stem in codes:
        set_type_id(path, f"{stem}.weight", 43)
    floats = {
        f"{stack}.weight": decode(blocks) * factors[:, None, None],
        f"{query}.weight": codes[query].float().numpy() * 0.5,
        f"{key}.weight": codes[key].float().numpy(),
    }
    check(path, logits_of(converted.changed(tensors=floats).write(tmp_path / "floats.gguf")))


@pytest.mark.parametrize(("type_name", "scale_bytes"), [("Q4_K", [2, 3]), ("Q8_0", [0, 1]), ("MXFP4", [0])])
def test_a_scale_that_is_nan_is_refused(llama, path, type_name, scale_bytes):
    blocks, _ = random_blocks(type_name, (256, 256), 0)
    blocks[200, scale_bytes] = 255
    with pytest.raises(CheckpointError, match=rf"{DOWN} in .*model\.gguf has a scale that is NaN"):
        logits_of(llama.changed(tensors={DOWN: (blocks, type_name)}).write(path))


@pytest.mark.parametrize(
    ("type_names", "cache_dtype"), [(["Q8_0"], "int8"), (["Q4_K", "Q6_K"], "int8"), (["MXFP4"], "fp8")]
)
def test_the_automatic_kv_cache(llama, path, type_names, cache_dtype):
    facts = inspect_model(str(quantized(llama, type_names).write(path)), EngineOptions(backend="reference"))
    assert facts["kv_cache_dtype"] == cache_dtype


def test_inspect_shows_each_type_and_what_it_grows_to(llama, path):
    converted = quantized(llama, ["Q4_K"]).changed(tensors={DOWN: random_blocks("IQ1_S", (256, 256), 0)})
    facts = inspect_model(str(converted.write(path)), EngineOptions(backend="cpu"))
    types = {row["type"]: row for row in facts["gguf_types"]}
    stored = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.tensor_type.name == "Q4_K"]
    assert facts["format"] == "GGUF" and list(types) == ["Q4_K", "IQ1_S", "F32"]
    assert types["Q4_K"]["count"] == len(stored) and types["Q4_K"]["stored_bytes"] == sum(t.n_bytes for t in stored)
    assert types["Q4_K"]["memory_bytes"] <= 1.1 * types["Q4_K"]["stored_bytes"]
    assert types["IQ1_S"]["stored_bytes"] == 256 * 50 and types["IQ1_S"]["memory_bytes"] >= 256 * 96


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_an_unquantized_file_is_quantized_and_cached_like_its_original(tmp_path, path, monkeypatch, name):
    monkeypatch.setattr(online, "SMALLEST_KEPT_BYTES", 0)
    monkeypatch.setattr("nybble.kernels.weights.SLICE_ELEMENTS", 64 * 25)  # slices that end within a head
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = write_case(tmp_path / "original", name)
    convert(folder)[0].write(path)
    first = logits_of(path, quantization="int8")
    assert relative_error(first, logits_of(folder, quantization="int8")) < 2e-3 < relative_error(first, logits_of(path))
    assert len(list(tmp_path.glob("nybble/weights/model.gguf-int8-*"))) == 1
    monkeypatch.setattr(online.OnlineWeight, "_read_rows", None)
    assert logits_of(path, quantization="int8").equal(first)


@pytest.mark.parametrize("type_name", ["F16", "BF16"])
def test_16_bit_files_are_unquantized(wide, llama, path, type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    matrices = {name: values for name, values in llama.tensors.items() if values.ndim == 2}
    converted = llama.changed(tensors={name: (gguf.quantize(matrices[name], kind), type_name) for name in matrices})
    check(converted.write(path), decoded_llama_logits(wide, converted.tensors))
    assert inspect_model(str(path), EngineOptions(backend="reference", quantization="int4"))["format"] == "plain"


def test_quantizing_again_while_loading_is_refused(llama, path):
    quantized(llama, ["Q4_0"]).write(path)
    with pytest.raises(OptionError, match=r"already quantized \(GGUF\)"):
        LLM(path, **EXACT, quantization="int4")


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe", "gemma4"])
def test_eval_compares_a_file_with_its_original_layer_by_layer(tmp_path, path, name):
    folder = write_case(tmp_path / "original", name)
    converted, last = convert(folder)[0], "blk.1.attn_output.weight"
    converted.tensors[last] = gguf.quantize(converted.tensors[last], gguf.GGMLQuantizationType.Q4_0), "Q4_0"
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokenizer = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": list(vocabulary["vocab"]),
        "merges": list(map(" ".join, vocabulary["merges"])),
        "token_type": [3, 3] + [1] * 286,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    converted.write(path, {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()})
    for stored in folder.glob("tokenizer*"):  # transformers would add the family's own tokens
        stored.unlink()
    report = evaluate(str(path), str(folder), TEXT, EngineOptions(**EXACT), samples=2, seq_len=64)
    _, first_own, _ = astuple(report.layers[0])
    _, second_own, _ = astuple(report.layers[1])
    assert first_own < 1e-4 and 0.005 < second_own < 0.5
    assert report.size.bits_per_weight < report.base_size.bits_per_weight
