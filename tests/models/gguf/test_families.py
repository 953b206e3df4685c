"""Each family from a GGUF file alone, as llama.cpp and as Ollama write it."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from nybble.models.checkpoint.checkpoint import Checkpoint
from nybble.models.checkpoint.source import open_source
from nybble.models.families import FAMILIES, config_of
from tests.models.gguf.cases import CASES, write_case
from tests.models.gguf.converting import PROMPT, convert, logits_of
from tests.tiny import relative_error

TOWER = {"v.blk.0.attn_q.weight": np.ones((2, 2), "f"), "mm.0.weight": np.ones((2, 2), "f")}


def matches(path, expected):
    return relative_error(logits_of(path), expected) < 1e-4


def fused(converted, whole, parts, join=np.concatenate):
    changes = {}
    for name in converted.tensors:
        if f".{parts[0]}." in name:
            names = [name.replace(parts[0], part) for part in parts]
            if all(part in converted.tensors for part in names):
                changes[name.replace(parts[0], whole)] = join([converted.tensors[part] for part in names])
                changes |= dict.fromkeys(names)
    assert changes
    return converted.changed(tensors=changes)


def renamed(converted, old, new):
    names = [name for name in converted.tensors if old in name]
    assert names
    return converted.changed(tensors=dict.fromkeys(names)).changed(
        tensors={name.replace(old, new): converted.tensors[name] for name in names}
    )


def config_of_file(path):
    return config_of(Checkpoint(open_source(path)).config, "model")


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_on_the_original(case, path, name):
    converted, expected = case(name)
    assert matches(converted.write(path), expected)


def test_every_family_that_reads_gguf_has_a_case():
    tested = {FAMILIES.get(model_type) for model_type, _ in CASES.values()}
    assert {family for family in FAMILIES.values() if hasattr(family, "gguf")} <= tested


@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe", "muse-glimmer"])
def test_fused_projections(case, path, name):
    converted, expected = case(name)
    converted = fused(converted, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    if name == "qwen3.5-moe":
        converted = fused(converted, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
        converted = fused(converted, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
        converted = fused(converted, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], np.hstack)
    assert matches(converted.write(path), expected)


def test_ollamas_gpt_oss(case, path):
    def alternate(pair):
        return np.stack(pair, 2).reshape(len(pair[0]), -1, *pair[0].shape[2:])

    converted, expected = case("gpt-oss")
    converted = fused(converted, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    converted = fused(converted, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], alternate)
    for old, new in [("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")]:
        converted = renamed(converted, old, new)
    absent = dict.fromkeys(["rope.scaling.type", "rope.scaling.yarn_truncate", "feed_forward_length"])
    assert matches(converted.changed(absent, architecture="gptoss").write(path), expected)


def test_ollamas_qwen35_with_its_tower_and_prediction_layer(case, path):
    converted, expected = case("qwen3.5")
    settings = {
        "attention.head_count_kv": [0, 2],
        "attention.recurrent_layers": None,
        "full_attention_interval": 2,
        "ssm.v_head_reordered": True,
        "rope.mrope_section": [2, 1, 1],
        "vision.block_count": 1,
        "image_token_id": 7,
    }
    tensors = TOWER | {"mtp.fc.weight": np.ones((2, 2), "f")}
    assert matches(renamed(converted, "ssm_dt.bias", "ssm_dt").changed(settings, tensors).write(path), expected)


def test_a_prediction_layer_counts_as_a_block(case, path):
    converted, expected = case("qwen3.5")
    settings = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    tensors = {"blk.2.nextn.enorm.weight": np.ones(64, "f")}
    assert matches(converted.changed(settings, tensors).write(path), expected)


def test_ollamas_gemma4(case, path):
    converted, expected = case("gemma4")
    converted, apart = renamed(converted, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"), {}
    for index in range(4):
        name = f"blk.{index}.ffn_gate_up_exps.weight"
        gate, up = np.split(converted.tensors[name], 2, axis=1)
        apart |= {name: None, name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    unused = {"blk.2.attn_k.weight": converted.tensors["blk.0.attn_k.weight"]}  # this layer shares its keys
    assert matches(converted.changed(tensors=apart | unused | TOWER).write(path), expected)


def test_gemma4_with_needless_keys_and_values_fused_to_its_queries(case, path):
    converted, expected = case("gemma4")
    names = [f"attn_{part}.{suffix}" for part in "kv" for suffix in ("weight", "bias")]
    converted = converted.changed(tensors={f"blk.2.{name}": converted.tensors[f"blk.0.{name}"] for name in names})
    assert matches(fused(converted, "attn_qkv", ["attn_q", "attn_k", "attn_v"]).write(path), expected)


def test_ollamas_gemma3(case, path):
    converted, expected = case("gemma3")
    settings = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon"])
    settings |= {"rope.global.freq_base": 5000.0, "rope.local.freq_base": 100.0, "mm.tokens_per_image": 256}
    assert matches(converted.changed(settings, TOWER).write(path), expected)


@pytest.mark.parametrize(
    ("num_layers", "scalar", "factor", "soft_cap"),
    [(18, 24, None, 3), (26, 24, None, None), (34, 24, 8, 3), (62, 16, 8, 3)],
)
def test_what_gemma3_files_do_not_say_follows_from_the_size(case, path, num_layers, scalar, factor, soft_cap):
    settings = dict.fromkeys(["rope.scaling.type", "rope.scaling.factor"])
    settings |= {"block_count": num_layers, "rope.local.freq_base": 100.0}
    last_layer = {f"blk.{num_layers - 1}.attn_norm.weight": np.ones(64, "f")}
    config = config_of_file(case("gemma3")[0].changed(settings, last_layer).write(path)).hf
    assert config.query_pre_attn_scalar == scalar
    assert config.rope_parameters["full_attention"].get("factor") == factor
    assert config.final_logit_softcapping == soft_cap


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("qwen2", "qwen2vl"),
        ("qwen2", "qwen25vl"),
        ("qwen3", "qwen3vl"),
        ("qwen3-moe", "qwen3vlmoe"),
        ("mistral", "mistral3"),
    ],
)
def test_the_language_model_of_a_model_that_sees(case, path, name, architecture):
    converted, expected = case(name)
    settings = {"rope.dimension_sections": [4, 2, 2, 0], "n_deepstack_layers": 3, "expert_feed_forward_length": None}
    assert matches(converted.changed(settings, TOWER, architecture).write(path), expected)


def test_ollamas_ministral_3(case, path):
    converted, expected = case("ministral3")
    settings = {"attention.temperature_scale": None, "rope.scaling_beta": 0.3}
    assert matches(converted.changed(settings, TOWER).write(path), expected)


def test_the_first_files_of_qwen3_next_keep_its_fused_projection(tmp_path, path):
    converted, expected = convert(folder := write_case(tmp_path / "model", "qwen3-next"))
    whole = load_file(folder / "model.safetensors")["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    tensors = {"blk.0.ssm_in.weight": whole, "blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}
    assert matches(converted.changed(tensors=tensors).write(path), expected)


def test_a_window_that_a_llama_file_states_is_kept(tmp_path, path):
    converted, expected = convert(write_case(tmp_path / "model", "mistral", sliding_window=12))
    assert matches(converted.write(path), expected)


def test_llama_3s_factors_never_make_a_sequence_be_computed_again(case, path):
    converted = case("llama")[0].changed({"rope.scaling.original_context_length": 32})
    assert config_of_file(converted.write(path)).rope.switch(256) is None


def test_phi3_within_its_short_range_and_without_factors(tmp_path, case, path):
    folder = write_case(tmp_path / "model", "phi3")
    assert relative_error(logits_of(case("phi3")[0].write(path), PROMPT[:30]), logits_of(folder, PROMPT[:30])) < 1e-5
    converted, expected = convert(write_case(tmp_path / "plain", "phi3", rope_parameters=None))
    empty = {f"rope_factors_{length}.weight": np.zeros(0, "f") for length in ("short", "long")}  # as Ollama has them
    assert matches(converted.changed(tensors=empty).write(path), expected)


def test_a_yarn_factor_that_transformers_ignores_is_ignored(case, path):
    converted, expected = case("qwen2")
    assert matches(
        converted.changed({"rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * 2.0794415)}).write(path), expected
    )


def test_version_2_a_large_alignment_and_no_suffix(case, tmp_path):
    converted, expected = case("llama")
    path = converted.write(tmp_path / "sha256-0123", {"general.alignment": 4096})
    path.write_bytes(path.read_bytes().replace(b"GGUF\3", b"GGUF\2", 1))
    (tmp_path / "config.json").write_text("of another model")
    (tmp_path / "adapter_config.json").write_text("likewise")
    assert gguf.GGUFReader(path).alignment == 4096 and matches(path, expected)
