"""Every method from end to end, judged through the engine against transformers on the original."""

from functools import cache

import pytest
import torch

from nybble import LLM, CheckpointError
from nybble.quant.methods.catalog import METHODS
from nybble.quant.pipeline.options import INTEGER_METHODS, METHOD_NAMES
from tests.models.test_llama_like import FAMILIES
from tests.quant.quantizing import WIDE, run, tensors_of, weight_of, write_case, write_jsonl
from tests.tiny import EXACT, edit_tensors, mean_kl, oracle_logits, write_tiny

UNSEEN = (
    "Whoever keeps a garden learns that the weather has plans of its own, and that patience is mostly waiting. " * 2
)


def kl_of(source, out):
    llm = LLM(out, **EXACT)
    tokens = llm.get_tokenizer().encode(UNSEEN)
    return mean_kl(oracle_logits(source, tokens), llm.logits(tokens))


def add_outliers(tensors):
    """As real models have: a few channels far larger than the rest."""
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[::16] *= 8
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")):
            tensor[:, ::16] /= 4


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    edit_tensors(folder := write_tiny(tmp_path_factory.mktemp("source")), add_outliers)
    return folder


@pytest.fixture(scope="module")
def kl(source, tmp_path_factory):
    @cache
    def measure(method, **recipe):
        run(source, out := tmp_path_factory.mktemp(method), method=method, **recipe)
        return kl_of(source, out)

    return measure


def test_the_command_line_offers_every_method():
    assert set(METHOD_NAMES) == set(METHODS)


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("method", ["gptq", "awq", "autoround", "best"])
def test_calibration_beats_rtn(kl, method, bits):
    assert kl(method, bits=bits) < 0.85 * kl("rtn", bits=bits)


def test_best_is_best(kl):
    assert kl("best", bits=4) < min(0.4 * kl("rtn", bits=4), *(kl(name, bits=4) for name in INTEGER_METHODS[2:]))


@pytest.mark.parametrize("method", INTEGER_METHODS)
def test_eight_bits_lose_almost_nothing(kl, method):
    assert kl(method, bits=8) < kl("rtn", bits=4) / 50


def test_few_tuning_steps_do_not_spoil_eight_bits(kl):
    assert kl("autoround", bits=8) < 1.4 * kl("rtn", bits=8)


@pytest.mark.parametrize(("method", "share"), [("int8", 0.03), ("w8a8", 0.03), ("fp8", 0.15), ("nf4", 1.8)])
def test_the_fixed_types(kl, method, share):
    assert 0 < kl(method) < share * kl("rtn", bits=4)


def test_smoothing_makes_inputs_easier_to_round(source, tmp_path, monkeypatch):
    smoothed = run(source, tmp_path / "smoothed", method="w8a8")
    monkeypatch.setattr("nybble.quant.methods.smoothquant.centred", torch.ones_like)
    assert smoothed.divergence.kl.mean < 0.5 * run(source, tmp_path / "plain", method="w8a8").divergence.kl.mean


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.long
def test_every_family_quantizes(family, tmp_path):
    source = write_case(tmp_path / "source", family, dtype=torch.bfloat16)
    for method in ("rtn", "best", "awq"):
        run(source, tmp_path / method, method=method)
    plain = kl_of(source, tmp_path / "rtn")
    assert kl_of(source, tmp_path / "best") < 0.6 * plain and kl_of(source, tmp_path / "awq") < 1.1 * plain


def test_hardware_without_bfloat16_does_as_well(source, kl, tmp_path, monkeypatch):
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr("nybble.quant.pipeline.quantizer.matmul_dtype", lambda device, dtype=dtype: dtype)
        run(source, tmp_path / str(dtype))
        assert kl_of(source, tmp_path / str(dtype)) < 0.4 * kl("rtn", bits=4)


@pytest.mark.parametrize("method", ["gptq", "best"])
def test_one_repeated_token_ends_in_rtn_and_says_so(source, kl, tmp_path, method):
    text = write_jsonl(tmp_path / "same.jsonl", [{"input_ids": [7] * 2000}])
    with pytest.warns(UserWarning, match="thin: 1,024 tokens, 1 of them distinct"):
        report = run(source, out := tmp_path / "out", text, method=method, format="compressed-tensors")
    assert len(report.fallbacks) == 8 and all("RTN" in note for note in report.fallbacks.values())
    assert "model.layers.1.mlp.down_proj: RTN" in (out / "README.md").read_text()
    assert kl_of(source, out) == pytest.approx(kl("rtn", bits=4))


def test_a_few_tokens_get_more_damping(source, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble.quant.pipeline.quantizer.matmul_dtype", lambda device: torch.float32)
    text = write_jsonl(tmp_path / "few.jsonl", [{"input_ids": [7, 8, 9, 10, 11, 12]}])
    with pytest.warns(UserWarning, match="thin"):
        report = run(source, tmp_path / "out", text, method="gptq")
    assert report.fallbacks["model.layers.0.self_attn.qkv_proj"].startswith("damping raised")


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_zeros_stay_zeros(tmp_path, method):
    def prune(tensors):
        for name, tensor in tensors.items():
            if "_proj" in name:
                tensor[3], tensor[5, 64:128] = 0, 0
        tensors["model.layers.0.input_layernorm.weight"][9] = 0
        tensors["model.layers.0.mlp.gate_proj.weight"][:, 11] = tensors["model.layers.0.mlp.up_proj.weight"][:, 11] = 0

    edit_tensors(source := write_tiny(tmp_path / "source", num_hidden_layers=1, **WIDE), prune)
    report = run(source, out := tmp_path / "out", method=method, samples=4)
    assert (
        all(tensor.float().isfinite().all() for tensor in tensors_of(out).values()) and report.divergence.kl.mean < 0.2
    )
    for name, original in tensors_of(source).items():
        if "_proj" in name:
            weight = weight_of(out, name.removesuffix(".weight"), original.shape)
            values = weight.dequantize()
            assert not values[3].any() and not values[5, 64:128].any() and values[5, :64].any()
            assert (weight.scales > 0).all()


@pytest.mark.parametrize("method", ["rtn", "gptq", "awq", "autoround"])
def test_a_result_that_is_not_finite_stops_the_run_at_its_layer(folder, tmp_path, method):
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0].fill_(1e25))
    with pytest.raises(CheckpointError, match="layer 2 of 2 gave NaN or infinity"):
        run(folder, tmp_path / "out", method=method)
    saved = [path.name for path in (tmp_path / "out.partial").glob("*/layer-*")]
    assert saved == ["layer-0.safetensors"] and not (tmp_path / "out").exists()


def test_a_nan_in_the_source_is_named(folder, tmp_path):
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0, 0].fill_(torch.nan))
    with pytest.raises(CheckpointError, match=r"model\.layers\.1\.mlp\.up_proj\.weight .* holds NaN"):
        run(folder, tmp_path / "out")
