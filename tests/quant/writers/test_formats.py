"""Our readers, which are checked against the real tools' files, read back what our writers wrote."""

import json
import re

import pytest
import torch

from nybble import LLM, OptionError
from tests.quant.quantizing import WIDE, run, tensors_of, weight_of
from tests.tiny import EXACT, edit_tensors, oracle_logits, random_tokens, relative_error, write_tiny

TOKENS = random_tokens(32)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("source"), "qwen2", **WIDE)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("recipe", "formats"),
    [
        ({"method": "rtn", "sym": False}, ["gptq", "awq"]),
        ({"method": "rtn", "sym": True, "group_size": -1}, ["gptq", "awq"]),
        ({"method": "rtn", "bits": 3, "group_size": 32, "sym": True}, ["gptq"]),
        ({"method": "rtn", "head_bits": 8, "max_shard_size": 50_000, "sym": True}, ["gptq"]),
        ({"method": "int8"}, ["gptq", "bitsandbytes"]),
    ],
    ids=str,
)
def test_formats_hold_the_same_weights(source, tmp_path, recipe, formats):
    logits = {}
    for name in ("compressed-tensors", *formats):
        run(source, tmp_path / name, format=name, samples=1, **recipe)
        logits[name] = LLM(tmp_path / name, **EXACT).logits(TOKENS)
        assert settings_of(tmp_path / name)["quant_method"] == name
    assert all(relative_error(logits[name], logits["compressed-tensors"]) < 1e-5 for name in formats)


def test_gptq_never_needs_a_zero_point_of_0(folder, tmp_path, recwarn):
    name = "model.layers.0.mlp.up_proj"
    edit_tensors(folder, lambda tensors: tensors[f"{name}.weight"].abs_())
    run(folder, out := tmp_path / "out", method="rtn", format="gptq", sym=False)
    assert relative_error(weight_of(out, name, (96, 64)).dequantize(), tensors_of(folder)[f"{name}.weight"]) < 0.1
    assert not [warning for warning in recwarn if "zero points" in str(warning.message)]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"format": "awq", "bits": 3}, "only 4-bit integers. Use --format compressed-tensors or gptq"),
        ({"format": "awq", "head_bits": 8}, "cannot hold a quantized head"),
        ({"format": "awq", "target_size": 10**6}, "cannot follow --target-size"),
        ({"format": "gptq", "method": "fp8"}, "Use --format compressed-tensors"),
        ({"format": "gptq", "method": "w8a8"}, "Use --format compressed-tensors"),
        ({"format": "compressed-tensors", "method": "nf4"}, "Use --format bitsandbytes"),
        ({"format": "bitsandbytes"}, "holds only NF4"),
        ({"method": "nf4", "head_bits": 8}, "No format holds these options together"),
        ({"method": "nf4", "group_size": 16}, "needs groups of 32"),
        ({"method": "nf4", "sym": False}, "no zero points"),
        ({"method": "fp8", "bits": 4}, "always has 8 bits"),
        ({"method": "w8a8", "group_size": 64}, "one scale per row"),
        ({"method": "int8", "target_size": 10**6}, "For --target-size, use one of best"),
        ({"bits": 4, "target_size": 10**6}, "either it or --bits"),
        ({"bits": 5}, "one of 2, 3, 4, 8"),
        ({"group_size": 0}, "multiple of 16"),
        ({"method": "gguf"}, "one of best"),
        ({"tuning_steps": 5}, "is for --method autoround"),
        ({"group_size": 128}, "widths, 128 and 192, .* Use --group-size 64"),
    ],
    ids=str,
)
def test_what_cannot_be_written_is_refused_before_the_weights_are_opened(source, tmp_path, recipe, message):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text((source / "config.json").read_text())
    with pytest.raises(OptionError, match=message):
        run(model, tmp_path / "out", **recipe)
    assert list(tmp_path.iterdir()) == [model]


def test_a_tied_head_and_its_embedding_are_quantized_once(tmp_path):
    source = write_tiny(tmp_path / "source", tie_word_embeddings=True)
    report = run(source, out := tmp_path / "out", method="int8", head_bits=8)
    assert "Only nybble loads" in report.notes[0] and report.notes[0] in (out / "README.md").read_text()
    assert not [name for name, tensor in tensors_of(out).items() if tensor.dtype == torch.float32 and tensor.ndim == 2]
    assert not [name for name in tensors_of(out) if "lm_head" in name] and report.size.bits_per_weight_with_head < 9.2
    assert relative_error(LLM(out, **EXACT).logits(TOKENS), oracle_logits(source, TOKENS)) < 0.06


def test_an_untied_head_leaves_the_embedding_alone(source, tmp_path):
    report = run(source, out := tmp_path / "out", method="gptq", head_bits=8)
    name, settings = "model.embed_tokens.weight", settings_of(out)
    assert torch.equal(tensors_of(out)[name], tensors_of(source)[name]) and "Only nybble" not in str(report.notes)
    [(pattern, rule)] = settings["dynamic"].items()
    assert settings["lm_head"] and re.match(pattern.removeprefix("+:"), "lm_head") and rule["bits"] == 8
    assert weight_of(out, "lm_head", (288, 128)).bits == 8
