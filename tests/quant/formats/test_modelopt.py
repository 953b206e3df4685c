"""What is particular to ModelOpt. test_readers.py has each of its algorithms."""

import json

import pytest
import torch

from nybble import LLM, CheckpointError
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from tests.models.configs import write_family
from tests.quant.formats import packing
from tests.quant.formats.test_readers import error_of, modelopt, write_case
from tests.quant.test_hub import answer, hub  # noqa: F401
from tests.tiny import EXACT, copy_of, edit_json, edit_tensors

PRODUCER = {"producer": {"name": "modelopt", "version": "0.49.0"}}
NVFP4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
NESTED = PRODUCER | {"quantization": NVFP4}
DOWN = "model.layers.1.mlp.down_proj"


def write_with_own_file(tiny, root, in_config=None, encoding="utf-8"):
    quantized, twin = write_case(tiny, root, "modelopt-nvfp4")
    edit_json(quantized / "config.json", quantization_config=in_config)
    (quantized / "hf_quant_config.json").write_bytes(json.dumps(NESTED, indent=4).encode(encoding))
    return quantized, twin


@pytest.mark.parametrize(
    ("in_config", "encoding"), [(None, "utf-8"), ({}, "utf-8-sig"), ({"quant_library": "modelopt"}, "utf-16")]
)
def test_settings_in_their_own_file(tiny, tmp_path, in_config, encoding):
    quantized, twin = write_with_own_file(tiny, tmp_path, in_config, encoding)
    facts = inspect_model(str(quantized), EngineOptions(**EXACT))
    assert (facts["format"], facts["tool"]) == ("ModelOpt (NVFP4)", "ModelOpt 0.49.0")
    assert error_of(quantized, twin) < 1e-4


@pytest.mark.parametrize(
    "settings", [NESTED, NESTED | {"quant_method": "modelopt"}, NVFP4, NVFP4 | {"quant_method": "modelopt_fp4"}]
)
def test_either_layout_in_the_config(tiny, tmp_path, settings):
    quantized, _ = write_case(tiny, tmp_path, "modelopt-nvfp4")
    edit_json(quantized / "config.json", quantization_config=settings)
    assert inspect_model(str(quantized), EngineOptions(**EXACT))["format"] == "ModelOpt (NVFP4)"


@pytest.mark.long
def test_the_settings_file_comes_from_the_hub_and_is_then_cached(tiny, tmp_path, hub):  # noqa: F811
    hub.folder, _ = write_with_own_file(tiny, tmp_path)
    expected = answer(hub.folder)
    assert answer("org/tiny") == expected
    hub.seen.clear()
    assert answer("org/tiny") == expected and not hub.seen


def test_mixed_precision_within_fused_projections_and_an_excluded_module(tiny, tmp_path):
    def write(name, n, k):
        scheme, writer = schemes.get(name.rpartition(".")[2], ({"quant_algo": "NVFP4"}, packing.modelopt_fp4))
        settings["quantized_layers"][name] = scheme
        return writer(n, k)

    schemes = {
        "q_proj": ({"quant_algo": "FP8"}, packing.fp8),
        "o_proj": ({"quant_algo": "FP8_PB_WO", "group_size": 16}, lambda n, k: packing.modelopt_fp8(n, k, 16)),
        "up_proj": ({"quant_algo": "W4A16_AWQ", "group_size": 32}, packing.modelopt_int4),
    }
    settings = modelopt("MIXED_PRECISION", quantized_layers={}, ignore=["model.layers.0.mlp*"])
    quantized, twin = packing.write_quantized(tiny, tmp_path, settings, write, lambda name: "0.mlp" in name)
    assert error_of(quantized, twin) < 1e-4
    layers = inspect_model(str(quantized), EngineOptions(**EXACT))["layers"]
    packed = {"FP8, per row, W8A8", "FP8, groups of 16", "INT4, groups of 32", "4-bit codebook, groups of 16"}
    assert {layer["type"] for layer in layers} == {*packed, "dense 32-bit"}


def test_a_gate_and_up_that_were_joined_keep_their_global_scales(tiny, tmp_path):
    def join(tensors):
        for name in [key for key in tensors if "gate_proj" in key]:
            both = [tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))]
            tensors[name.replace("gate_proj", "gate_up_proj")] = torch.cat(both) if both[0].ndim else torch.stack(both)

    quantized, twin = write_case(tiny, tmp_path, "modelopt-nvfp4")
    edit_tensors(quantized, join)
    assert error_of(quantized, twin) < 1e-4


def test_a_quantized_cache_alone_leaves_the_model_as_it_was(tiny, folder):
    stored = {"scale": torch.tensor(0.02), "bias": torch.ones(1, 2, 1, 16)}
    names = {f"model.layers.0.self_attn.{part}_proj.{part}_{kind}": kind for part in "kv" for kind in stored}
    edit_tensors(folder, lambda tensors: tensors.update({name: stored[kind].clone() for name, kind in names.items()}))
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": None, "kv_cache_quant_algo": "FP8"})
    assert error_of(folder, tiny) < 1e-4


@pytest.mark.parametrize(("algorithm", "write"), [("FP8", packing.fp8), ("NVFP4", packing.modelopt_fp4)])
def test_gpt_oss_keeps_its_experts_stacked_and_transposed_under_one_scale(tmp_path, algorithm, write):
    def quantize(tensors):
        for name in [key for key in tensors if key.endswith("_proj") and ".experts." in key]:
            count, k, n = tensors.pop(name).shape
            written, matrix = write(count * n, k)
            for suffix, tensor in written.items():
                stacked = tensor.view(count, n, -1).mT if tensor.ndim == 2 else tensor
                tensors[name if suffix == "weight" else f"{name}_{suffix}"] = stacked
            matrices[name] = matrix.view(count, n, k).mT

    quantized, matrices = write_family(tmp_path / "quantized", "gpt-oss", intermediate_size=64), {}  # square matrices
    twin = copy_of(quantized, tmp_path / "twin")
    edit_tensors(quantized, quantize)
    edit_tensors(twin, lambda tensors: tensors.update(matrices))
    edit_json(quantized / "config.json", quantization_config=modelopt(algorithm))
    assert error_of(quantized, twin) < 1e-4


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("pre_quant_scale", torch.full((96,), 2.0), f"AWQ .*{DOWN}.pre_quant_scale"),
        ("svdquant_lora_a", torch.ones(4, 96), "svdquant_lora_a .*no part"),
        ("weight", torch.ones(64, 96), "saved unquantized"),
        ("weight_scale", torch.ones(64, 6, dtype=torch.uint8), "weight_scale .* is uint8"),
        ("weight_scale_2", torch.tensor(3e38), "weight_scale_2 .* infinite"),
    ],
)
def test_a_tensor_that_would_change_the_answer_is_refused_by_name(tiny, tmp_path, suffix, tensor, message):
    quantized, _ = write_case(tiny, tmp_path, "modelopt-nvfp4")
    edit_tensors(quantized, lambda tensors: tensors.update({f"{DOWN}.{suffix}": tensor}))
    with pytest.raises(CheckpointError, match=message):
        LLM(quantized, **EXACT)
