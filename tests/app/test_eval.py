"""`nybble eval` against the same figures from plain transformers."""

import json

import pytest
import torch
import transformers

from nybble import LLM, OptionError
from nybble.app.quantize import evaluation
from nybble.engine.options import EngineOptions
from tests.app.test_commands import invoke
from tests.quant.quantizing import TEXT, run, write_jsonl
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    load_oracle,
    mean_kl,
    oracle_logits,
    random_tokens,
    write_tiny,
)

EXACT_FLAGS = ("--dtype", "float32", "--kv-cache-dtype", "float32")


def evaluate(model, base, *flags, text=TEXT):
    sizes = ("--samples", 5, "--seq-len", 64, "--threads", 1)
    return json.loads(invoke("eval", model, "--against", base, "--text", text, "--json", *sizes, *flags))


@pytest.fixture(scope="module")
def altered(tiny, tmp_path_factory):
    """Only its second layer differs."""
    folder = copy_of(tiny, tmp_path_factory.mktemp("altered"))
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(1.3))
    return folder


@torch.no_grad()
def test_the_figures_are_those_of_transformers(tiny, altered):
    tokens = transformers.AutoTokenizer.from_pretrained(tiny).encode(TEXT.read_text(encoding="utf-8"))
    windows = torch.tensor(tokens[: 5 * 64]).view(5, 64)
    base, model = (
        [load_oracle(folder)(window[None], labels=window[None]) for window in windows] for folder in (tiny, altered)
    )
    p, q = (torch.cat([output.logits for output in outputs]).log_softmax(-1) for outputs in (base, model))
    losses = torch.stack([output.loss for output in model])
    by_window = {
        "kl": (p.exp() * (p - q)).sum(-1).mean(1),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean(1),
    }

    report = evaluate(altered, tiny, *EXACT_FLAGS)
    found = report["divergence"]
    for key, values in by_window.items():
        expected = {"mean": float(values.mean()), "standard_error": float(values.std() / 5**0.5)}
        assert found[key] == pytest.approx(expected, rel=1e-3)
    perplexity = float(losses.mean().exp())
    expected = {"mean": perplexity, "standard_error": perplexity * float(losses.std() / 5**0.5)}
    assert found["perplexity"] == pytest.approx(expected, rel=1e-3)
    base_loss = torch.stack([output.loss for output in base]).mean()
    assert found["base_perplexity"]["mean"] == pytest.approx(float(base_loss.exp()), rel=1e-3)
    first, second = report["layers"]
    assert first["own"] == first["accumulated"] == 0 < second["accumulated"] < second["own"] < 0.3


@pytest.mark.long
def test_the_cache_type_and_conversion_are_measured(tiny):
    exact = evaluate(tiny, tiny, *EXACT_FLAGS)
    caches = [evaluate(tiny, tiny, "--dtype", "float32", "--kv-cache-dtype", kind) for kind in ("int8", "fp8", "int4")]
    converted = evaluate(tiny, tiny, "--quantization", "int4", *EXACT_FLAGS)
    kl = [report["divergence"]["kl"]["mean"] for report in (exact, *caches, converted)]
    assert kl[0] < 1e-9 and kl == sorted(set(kl)) and caches[1]["engine"]["kv_cache_dtype"] == "fp8"
    assert converted["size"]["bits_per_weight"] < 7 and converted["layers"][0]["own"] > 0.01


def test_a_quantized_model_gets_a_table(tiny, tmp_path):
    run(tiny, tmp_path / "out", method="awq")
    printed = invoke("eval", tmp_path / "out", "--against", tiny, "--text", TEXT, "--samples", 2, "--no-layers")
    assert "KL divergence" in printed and " ± " in printed and "kv_cache_dtype fp8" in printed
    assert "Own error" not in printed


@pytest.fixture(scope="module")
def calibrated(tiny, tmp_path_factory):
    """On the first 192 tokens of one long sample."""
    folder, tokens = tmp_path_factory.mktemp("calibrated"), random_tokens(400)
    run(tiny, folder / "out", write_jsonl(folder / "a.jsonl", [tokens]), samples=4, seq_len=48, method="gptq")
    return folder / "out", tokens


@pytest.mark.parametrize("written_by", ["this version", "0.1"])
@pytest.mark.parametrize("shift", [0, 24])
def test_only_text_that_calibration_did_not_see_is_scored(tiny, calibrated, tmp_path, written_by, shift):
    model, tokens = copy_of(calibrated[0], tmp_path / "model"), calibrated[1]
    if written_by == "0.1":
        (model / "calibration_hashes.json").unlink()
    length = 64 + shift  # 192 is within the third window
    flags = ["--seq-len", length, "--samples", 2, "--no-layers", "--threads", 1, "--json", *EXACT_FLAGS]
    text = write_jsonl(tmp_path / "renamed.jsonl", [tokens])
    report = json.loads(invoke("eval", model, "--against", tiny, "--text", text, *flags))
    start, llm = 192 // length * length, LLM(model, **EXACT)
    windows = [tokens[first : first + length] for first in (start, start + length)]
    scored = slice(max(191 - start, 0), None)  # from the position that predicts the first new token
    expected = torch.cat([oracle_logits(tiny, window) for window in windows])[scored]
    logits = torch.cat([llm.logits(window) for window in windows])[scored]
    assert report["divergence"]["num_tokens"] == len(logits)
    assert report["divergence"]["kl"]["mean"] == pytest.approx(mean_kl(expected, logits), rel=1e-3)
    assert report["notes"] == ["192 tokens of renamed.jsonl were in the calibration text, and are not scored."]


def test_a_text_that_calibration_saw_whole_is_refused(tiny, calibrated, tmp_path):
    model, tokens = calibrated
    with pytest.raises(OptionError, match="calibrated on all of"):
        evaluate(model, tiny, text=write_jsonl(tmp_path / "a.jsonl", [tokens[96:192], tokens[:48]]))


def test_another_architecture_with_the_same_tokens_and_one_short_window(tiny, tmp_path):
    (text := tmp_path / "short.txt").write_text("Hello there")
    report = evaluate(write_tiny(tmp_path / "other", "qwen3", num_hidden_layers=1), tiny, text=text)
    assert report["divergence"]["kl"]["mean"] > 0.1 and report["divergence"]["kl"]["standard_error"] is None
    assert report["layers"] == [] and "different layers" in report["notes"][0]


def test_models_with_other_tokens_are_refused(tiny, tmp_path):
    with pytest.raises(OptionError, match=r"different tokens \(vocab_size 300 and 288\)"):
        evaluate(write_tiny(tmp_path / "other", vocab_size=300), tiny)


def test_the_default_window_gives_way_to_max_model_len(tiny):
    flags = ["--max-model-len", 32, "--samples", 3, "--no-layers", "--threads", 1, "--json"]
    assert json.loads(invoke("eval", tiny, "--against", tiny, "--text", TEXT, *flags))["divergence"]["num_tokens"] == 96
    with pytest.raises(OptionError, match="less than a window of 64"):
        evaluate(tiny, tiny, "--max-model-len", 32)


def test_a_cache_that_cannot_hold_a_window_is_explained(tiny):
    with pytest.warns(UserWarning), pytest.raises(OptionError, match=r"holds 32 tokens.* lower --seq-len"):
        evaluate(tiny, tiny, "--num-blocks", 2)


def test_a_generation_config_that_cannot_be_served_is_not_in_the_way(tiny, tmp_path):
    folder = copy_of(tiny, tmp_path / "beams")
    edit_json(folder / "generation_config.json", num_beams=4)
    assert evaluate(folder, folder, *EXACT_FLAGS)["divergence"]["kl"]["mean"] == pytest.approx(0, abs=1e-6)


def test_an_empty_text_is_refused(tiny, tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(OptionError, match="is empty"):
        evaluate(tiny, tiny, text=tmp_path / "empty.txt")


def test_the_bases_logits_can_be_kept_for_the_same_windows(tiny, altered, tmp_path):
    def measure(samples, folder):
        steps, options = [], EngineOptions(threads=1)
        report = evaluation.evaluate(str(altered), str(tiny), TEXT, options, samples, 64, False, steps.append, folder)
        return report.divergence, sum(step.activity == "Running the base" for step in steps)

    expected, _ = measure(2, None)
    assert [measure(2, tmp_path), measure(2, tmp_path)] == [(expected, 2), (expected, 0)]
    assert measure(3, tmp_path)[1] == 3
