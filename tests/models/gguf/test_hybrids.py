"""Files with short convolutions, Mamba-2 or MLA, in their other dialects and in quantized types."""

import gguf
import numpy as np
import pytest

from nybble import CheckpointError
from nybble.app.quantize.evaluation import evaluate
from nybble.engine.options import EngineOptions
from tests.models.gguf.cases import write_case
from tests.models.gguf.converting import convert, decode, logits_of
from tests.models.gguf.test_families import matches
from tests.quant.quantizing import TEXT
from tests.tiny import EXACT, relative_error


def with_whole_kv_b(converted):
    """As the converter wrote it at first, with the sizes of the model's heads as the only ones."""
    settings, tensors = converted.settings, {}
    for keys in [name for name in converted.tensors if "attn_k_b" in name]:
        values = keys.replace("k_b", "v_b")
        whole = np.concatenate([converted.tensors[keys].swapaxes(1, 2), converted.tensors[values]], 1)
        tensors |= {keys: None, values: None, keys.replace("k_b", "kv_b"): whole.reshape(-1, whole.shape[2])}
    sizes = {f"attention.{part}_length": settings[f"attention.{part}_length_mla"] for part in ("key", "value")}
    sizes |= {"attention.key_length_mla": None, "attention.value_length_mla": None, "attention.head_count_kv": 4}
    return converted.changed(sizes, tensors)


def test_deepseek_from_before_kv_b_was_split(case, path):
    converted, expected = case("deepseek-v3")
    assert matches(with_whole_kv_b(converted).write(path), expected)


def test_ollamas_glm(case, path):
    converted, expected = case("glm4-moe-lite")
    for dialect in (converted, with_whole_kv_b(converted)):
        assert matches(dialect.changed({"expert_gating_func": 2}, architecture="glm4moelite").write(path), expected)


def test_quantized_head_matrices_run_as_they_are_stored(case, path):
    converted, _ = case("deepseek-v3")
    types = {"attn_k_b": "Q8_0", "attn_v_b": "Q4_0"}
    blocks = {
        name: (gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[types[stem]]), types[stem])
        for name, values in converted.tensors.items()
        for stem in types
        if stem in name
    }
    expected = logits_of(converted.changed(tensors={name: decode(blocks[name]) for name in blocks}).write(path))
    quantized = converted.changed(tensors=blocks).write(path.with_name("quantized.gguf"))
    assert relative_error(logits_of(quantized), expected) < 1e-4
    assert relative_error(logits_of(quantized, backend="cpu"), expected) < 2e-3


@pytest.mark.long
@pytest.mark.parametrize("name", ["deepseek-v3", "nemotron-h", "lfm2-moe"])
def test_eval_finds_no_error_in_any_layer_of_an_unquantized_file(tmp_path, path, name):
    converted, _ = convert(folder := write_case(tmp_path / "model", name))
    report = evaluate(str(converted.write(path)), str(folder), TEXT, EngineOptions(**EXACT), samples=1, seq_len=32)
    assert report.layers and all(error.own < 1e-3 for error in report.layers)


def test_a_dense_nemotron_under_its_own_architecture(case, path):
    converted, expected = case("nemotron-h-dense")
    absent = {key: None for key in converted.settings if key.startswith("expert_")}
    assert matches(converted.changed(absent, architecture="nemotron_h").write(path), expected)


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("deepseek-v3", {"expert_gating_func": 1}, {}, "expert_gating_func"),
        ("deepseek-v3", {}, {"blk.1.exp_probs_b.bias": None}, "as in DeepSeek-V2"),
        ("deepseek-v3", {"attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ("deepseek-v3", {}, {"blk.0.attn_v_b.weight": None}, "lacks the tensor blk.0.attn_v_b.weight"),
        ("lfm2", {"attention.sliding_window": 8}, {}, "sliding_window"),
        ("nemotron-h", {"expert_used_count": [0, 2, 3]}, {}, "differs from layer to layer"),
    ],
)
def test_what_cannot_run_is_refused_by_name(case, path, name, settings, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        logits_of(case(name)[0].changed(settings, tensors).write(path))
