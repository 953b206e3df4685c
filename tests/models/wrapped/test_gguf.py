"""GGUF files that run as transformers' modules."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nybble import CheckpointError
from tests.models.gguf import cases
from tests.models.gguf.converting import PROMPT, convert, logits_of
from tests.models.wrapped.sweep import logits_of as oracle_logits
from tests.models.wrapped.sweep import tiny_config, write_model
from tests.tiny import relative_error, write_tokenizer

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
OLMO3_ROPES = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 500.0}}
# With every feature on that a file can record.
CASES = {
    "gemma2": {"query_pre_attn_scalar": 16},
    "olmo2": {},
    "olmo3": {"rope_parameters": OLMO3_ROPES},
    "qwen2_moe": {"use_sliding_window": False},
    "glm4": {},
    "glm4_moe": {
        "use_qk_norm": True,
        "attention_bias": True,
        "routed_scaling_factor": 2.0,
        "num_nextn_predict_layers": 0,
    },
    "granitemoe": {"embedding_multiplier": 2.0, "residual_multiplier": 0.5},
}


@pytest.mark.slow
def test_files_from_llama_cpps_converter_match_transformers_on_the_original(tmp_path):
    source = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
    if not (source / "convert_hf_to_gguf.py").exists():
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    expected = {}
    for name, changes in CASES.items():
        expected[name] = oracle_logits(write_model(tmp_path / name, tiny_config(name, **changes)), PROMPT)
        write_tokenizer(tmp_path / name)
    jobs = [shlex.join([str(tmp_path / name), f"{tmp_path / name}.gguf"]) for name in CASES]
    script = Path(cases.__file__).with_name("run_converter.py")
    result = subprocess.run([sys.executable, "-P", script, source, *jobs], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    errors = {name: relative_error(logits_of(tmp_path / f"{name}.gguf"), expected[name]) for name in CASES}
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "gemma3", "phi3"])
def test_a_native_familys_file_runs_as_transformers_modules(tmp_path, name):
    converted, expected = convert(cases.write_case(tmp_path / "model", name))
    got = logits_of(converted.write(tmp_path / "model.gguf"), model_impl="transformers")
    assert relative_error(got, expected) < 1e-4


def test_an_architecture_with_no_native_family_runs_from_its_file(tmp_path):
    write_model(tmp_path, tiny_config("olmo2"))
    converted, expected = convert(tmp_path)
    path = converted.write(tmp_path / "model.gguf")
    assert relative_error(logits_of(path), expected) < 1e-4
    with pytest.raises(CheckpointError, match=r"'olmo2'.*--model-impl native"):
        logits_of(path, model_impl="native")
