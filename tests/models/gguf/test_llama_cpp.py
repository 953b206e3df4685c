"""Files that llama.cpp's own converter and programs wrote.

LLAMA_CPP_SOURCE names a checkout. Its programs are in build/bin there, or on the PATH.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

from nybble import CheckpointError
from tests.models.gguf.cases import CASES, WIDE, write_case
from tests.models.gguf.converting import PROMPT, decoded_llama_logits, logits_of
from tests.quant.quantizing import TEXT
from tests.tiny import edit_json, edit_tensors, oracle_logits, relative_error

pytestmark = pytest.mark.slow

SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
FUSING = ("llama", "mixtral", "qwen3-moe", "qwen3.5-moe", "gemma4-plain", "gpt-oss", "muse-glimmer")
TYPES = (
    *("F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4"),
)
RECIPES = ("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ2_M", "IQ3_XS")


def run(program, *arguments):
    places = os.pathsep.join([str(SOURCE / "build/bin"), os.environ["PATH"]])
    if (found := shutil.which(program, path=places)) is None:
        pytest.skip(f"{program} is not built")
    result = subprocess.run([found, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if "unknown model architecture" in result.stderr:
        pytest.skip("this llama.cpp is older than the architecture")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def add_prediction_layer(tensors):
    last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    tensors |= {f"mtp.layers.0.{name.partition('.layers.1.')[2]}": tensor.clone() for name, tensor in last.items()}


def transpose_experts(tensors):
    """As Qwen3-VL was published, and as the converter expects."""
    tensors |= {name: tensor.mT for name, tensor in tensors.items() if ".experts." in name}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each case's checkpoint as NAME, and its file as NAME.gguf."""
    if not (SOURCE / "convert_hf_to_gguf.py").exists():
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for name in CASES:
        folder = write_case(root / name, name)
        if name.startswith(("qwen3.5", "qwen3-next")):
            edit_tensors(folder, add_prediction_layer)
            edit_json(folder / "config.json", mtp_num_hidden_layers=1)
        if name == "gemma4-unified":  # the converter knows it only with its towers
            edit_json(folder / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])
        if name == "ministral":  # as it was published
            edit_json(folder / "config.json", architectures=["MistralForCausalLM"])
        if name == "qwen3-vl-moe":
            edit_tensors(folder, transpose_experts)
        jobs.append([folder, f"{folder}.gguf"])
        if name in FUSING:
            experts = ["--fuse-gate-up-exps"] if name == "qwen3.5-moe" else []
            jobs.append([folder, f"{folder}-fused.gguf", "--fuse-qkv", *experts])
    jobs.append([write_case(root / "wide", "llama", **WIDE, num_hidden_layers=1), root / "wide.gguf"])
    script = Path(__file__).with_name("run_converter.py")
    command = [sys.executable, "-P", script, SOURCE, *(shlex.join(map(str, job)) for job in jobs)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return root


@pytest.fixture(scope="module")
def imatrix(converted):
    out, text = converted / "imatrix.gguf", ["-f", TEXT, "-c", 128, "--chunks", 4]
    run("llama-imatrix", "-m", converted / "wide.gguf", "-o", out, *text, "-t", 1, "--no-ppl")
    return out


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_matches_transformers_on_the_original(converted, name):
    expected = oracle_logits(converted / name, PROMPT)
    for suffix in ("", "-fused") if name in FUSING else ("",):
        assert relative_error(logits_of(converted / f"{name}{suffix}.gguf"), expected) < 1e-4


def check_quantized(converted, path):
    """Returns the types that the file holds."""
    tensors = {tensor.name: (tensor.data, tensor.tensor_type.name) for tensor in gguf.GGUFReader(path).tensors}
    expected = decoded_llama_logits(converted / "wide", tensors)
    assert relative_error(logits_of(path), expected) < 1e-4
    assert relative_error(logits_of(path, backend="cpu"), expected) < 2e-3
    return {type_name for _, type_name in tensors.values()}


@pytest.mark.parametrize("type_name", TYPES)
def test_a_type_from_llama_quantize_matches_the_gguf_packages_decoding(converted, imatrix, path, type_name):
    options = ["--imatrix", imatrix, "--tensor-type", f"attn|ffn={type_name.lower()}"]
    run("llama-quantize", *options, converted / "wide.gguf", path, type_name if "F16" in type_name else "Q8_0", 1)
    assert type_name in check_quantized(converted, path)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_that_mixes_types(converted, imatrix, path, recipe):
    run("llama-quantize", "--imatrix", imatrix, converted / "wide.gguf", path, recipe, 1)
    assert len(check_quantized(converted, path) - {"F32"}) > 1


def test_parts_from_llama_gguf_split_and_their_merger(converted, tmp_path):
    options = ["--split-max-tensors", 20, "--no-tensor-first-split"]
    run("llama-gguf-split", *options, converted / "llama.gguf", tmp_path / "llama")
    parts = sorted(tmp_path.iterdir())
    run("llama-gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    assert len(parts) == 3
    for path in (*parts, tmp_path / "merged.gguf"):
        assert logits_of(path).equal(logits_of(converted / "llama.gguf"))


def test_an_importance_matrix_is_refused_by_name(imatrix):
    with pytest.raises(CheckpointError, match="is an importance matrix"):
        logits_of(imatrix)
