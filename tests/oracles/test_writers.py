"""What `nybble quantize` writes gives nybble's logits when the format's own package reads it."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

from nybble import LLM
from tests.quant.quantizing import WIDE, run, tensors_of
from tests.tiny import EXACT, random_tokens, relative_error, write_tiny

TOKENS = random_tokens(48)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("source"), "qwen2", **WIDE)


def package_file(package, relative):
    """The two archived packages do not import whole beside a current transformers, so one file is loaded by path."""
    found = importlib.util.find_spec(package)
    if found is None:
        pytest.skip(f"{package} is not installed; `make oracles` installs it")
    spec = importlib.util.spec_from_file_location(f"oracle_{package}", Path(found.origin).parent / relative)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def logits_with(folder, make_linear):
    """transformers' model, with each quantized projection made by `make_linear` from its tensors."""
    stored, tensors = json.loads((folder / "config.json").read_text()), tensors_of(folder)
    settings = stored.pop("quantization_config")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stored)).float()
    quantized = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    assert len(quantized) == 14
    for name in quantized:
        model.set_submodule(name, make_linear(model.get_submodule(name), settings))
    model.load_state_dict(tensors, strict=True)
    return logits_of(model.float())


@torch.no_grad()
def logits_of(model):
    return model.eval()(torch.tensor([TOKENS])).logits[0].float()


def assert_same_logits(folder, theirs, tolerance):
    assert relative_error(theirs, LLM(folder, **EXACT).logits(TOKENS)) < tolerance


@pytest.mark.parametrize(
    "recipe",
    [
        {"method": "best", "format": "gptq", "sym": False},
        {"method": "gptq", "group_size": 32},
        {"method": "rtn", "bits": 2, "format": "gptq"},
        {"method": "autoround", "bits": 3, "format": "gptq"},
        {"method": "awq", "bits": 8, "format": "gptq", "sym": False},
        {"method": "int8", "format": "gptq"},
    ],
    ids=str,
)
def test_auto_gptq_reads_gptq(source, tmp_path, recipe):
    linear_type = package_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear

    def make_linear(plain, settings):
        sizes = plain.in_features, plain.out_features, plain.bias is not None
        linear = linear_type(settings["bits"], settings["group_size"], *sizes, weight_dtype=torch.float32)
        linear.autogptq_cuda_available = False
        return linear

    run(source, out := tmp_path / "out", **recipe)
    assert_same_logits(out, logits_with(out, make_linear), 1e-4)


@pytest.mark.parametrize(
    "recipe", [{"method": "awq"}, {"method": "best", "format": "awq", "sym": True, "group_size": 32}], ids=str
)
def test_autoawq_reads_awq(source, tmp_path, recipe):
    dequantize = package_file("awq", "utils/packing_utils.py").dequantize_gemm

    class Linear(torch.nn.Module):
        def __init__(self, plain, settings):
            super().__init__()
            self.bias, self.size = plain.bias, settings["group_size"]
            n, k = plain.weight.shape
            self.register_buffer("qweight", torch.empty(k, n // 8, dtype=torch.int32))
            self.register_buffer("qzeros", torch.empty(k // self.size, n // 8, dtype=torch.int32))
            self.register_buffer("scales", torch.empty(k // self.size, n))

        def forward(self, x):
            weight = dequantize(self.qweight, self.qzeros, self.scales, 4, self.size)
            return torch.nn.functional.linear(x, weight.T, self.bias)

    run(source, out := tmp_path / "out", **recipe)
    assert_same_logits(out, logits_with(out, Linear), 1e-4)
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert transformers.AwqConfig.from_dict(settings).group_size == settings["group_size"]


def load_whole(folder):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    [
        ({"method": "best"}, 1e-4),
        ({"method": "best", "max_shard_size": 30_000}, 1e-4),
        ({"method": "gptq", "sym": True, "format": "compressed-tensors"}, 1e-4),
        ({"method": "rtn", "bits": 3, "format": "compressed-tensors"}, 1e-4),
        ({"method": "rtn", "group_size": -1}, 1e-4),
        ({"method": "rtn", "head_bits": 8}, 1e-4),
        ({"method": "rtn", "target_size": 480_000}, 1e-4),
        ({"method": "int8"}, 1e-4),
        ({"method": "fp8"}, 1e-4),
        ({"method": "fp8", "head_bits": 8}, 1e-4),
        ({"method": "w8a8"}, 0.04),  # it rounds activations, and the reference back end does not
    ],
    ids=str,
)
def test_transformers_loads_compressed_tensors(source, tmp_path, recipe, tolerance):
    pytest.importorskip("compressed_tensors", reason="`make oracles` installs it")
    run(source, out := tmp_path / "out", **recipe)
    assert_same_logits(out, logits_of(load_whole(out)), tolerance)


def test_transformers_loads_a_tied_bfloat16_model(tmp_path):
    pytest.importorskip("compressed_tensors", reason="`make oracles` installs it")
    source = write_tiny(tmp_path / "source", "phi3", dtype=torch.bfloat16, tie_word_embeddings=True, **WIDE)
    run(source, out := tmp_path / "out")
    assert_same_logits(out, logits_of(load_whole(out)), 1e-4)
    assert_same_logits(out, logits_of(transformers.AutoModelForCausalLM.from_pretrained(out)), 0.04)


@pytest.mark.parametrize(
    "recipe",
    [{"method": "nf4"}, {"method": "nf4", "max_shard_size": 30_000}, {"method": "int8", "format": "bitsandbytes"}],
    ids=str,
)
def test_transformers_loads_bitsandbytes(source, tmp_path, recipe):
    pytest.importorskip("accelerate", reason="transformers needs it for bitsandbytes; `make oracles` installs it")
    run(source, out := tmp_path / "out", **recipe)
    # Its CPU kernels compute in bfloat16, or round activations to INT8.
    assert_same_logits(out, logits_of(load_whole(out)), 0.04)
