"""An output loads where its report and its model card say that it does, by the engines' own code."""

from functools import cache

import pytest
import torch
import transformers

from nybble import LLM
from tests.models.configs import CONFIGS
from tests.oracles import servers
from tests.quant.quantizing import CASES, run, write_case
from tests.quant.test_families import GROUPABLE, fade_last_layer
from tests.tiny import EXACT, auto_class, edit_tensors, random_tokens, relative_error

pytest.importorskip("compressed_tensors", reason="`make oracles` installs it")

TOKENS = random_tokens(24)
TOLERANCE = 2e-3  # transformers multiplies experts by their scales in float16
# Sizes that Marlin's tiles divide.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
EXPERT_SIZES = ("moe_intermediate_size", "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
OWN_SIZES = {
    "gemma4": {"hidden_size_per_layer_input": 128},
    "qwen3.5-moe": {"linear_value_head_dim": 32},
    "deepseek-v3": {"q_lora_rank": 128, "v_head_dim": 32, "kv_lora_rank": 96},
    "lfm2-moe": {"intermediate_size": 256},
    "opt": {"ffn_dim": 128},
    "gpt2": {"n_inner": 128},
}
MIXED = {"target_size": "that of 4 bits, and a little more"}
EVERYWHERE = {"vllm", "sglang", "transformers"}
SERVERS = {"vllm", "sglang"}
OUTPUTS = [
    ("llama", {}, EVERYWHERE),
    ("llama", {"method": "gptq"}, EVERYWHERE),
    ("llama", {"method": "awq"}, EVERYWHERE),
    ("llama", {"bits": 3}, {"vllm", "transformers"}),
    ("llama", {"method": "gptq", "bits": 2}, {"vllm", "transformers"}),
    ("llama", {"bits": 8, "head_bits": 8}, EVERYWHERE),
    ("llama", {"format": "gptq", "head_bits": 8}, SERVERS),
    ("llama", {"format": "gptq", "sym": False}, {"transformers"}),
    ("llama", {"format": "gptq", "bits": 3}, {"transformers"}),
    ("llama", {"format": "gptq", "group_size": 16}, {"transformers"}),
    ("mixtral", {}, EVERYWHERE),
    ("mixtral", {"method": "fp8"}, EVERYWHERE),
    ("mixtral", {"method": "fp8", "for_engine": "transformers"}, {"transformers"}),
    ("mixtral", {"method": "w8a8"}, {"vllm"}),
    ("mixtral", {"sym": False}, SERVERS),
    ("mixtral", MIXED | {"for_engine": "sglang"}, SERVERS),
    ("qwen3.5-moe", {}, EVERYWHERE),
    ("qwen3.5-moe", {"format": "gptq"}, SERVERS),
    ("qwen3.5-moe", {"format": "awq"}, SERVERS),
    ("qwen3.5-moe", MIXED | {"for_engine": "transformers"}, None),
    ("deepseek-v3", MIXED | {"for_engine": "sglang"}, None),
    ("lfm2-moe", MIXED | {"for_engine": "sglang"}, None),
    ("opt", MIXED | {"for_engine": "sglang"}, EVERYWHERE),
    ("gemma4", {}, SERVERS),
    ("gemma4", {"format": "gptq"}, SERVERS),
    ("gemma4", MIXED | {"for_engine": "sglang"}, SERVERS),
    ("gemma4", {"for_engine": "transformers"}, EVERYWHERE),
    ("gpt-oss", {"for_engine": "transformers"}, EVERYWHERE),
    ("gpt-oss", {"for_engine": "transformers", "bits": 8}, EVERYWHERE),
    ("gpt2", {"for_engine": "transformers", "method": "int8"}, {"transformers"}),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def write(name):
        sizes = SIZES | {key: 128 for key in EXPERT_SIZES if key in CASES[name][1]}
        sizes |= GROUPABLE.get(name, {}) | OWN_SIZES.get(name, {})
        folder = write_case(tmp_path_factory.mktemp("source"), name, **sizes)
        edit_tensors(folder, fade_last_layer)
        return folder

    return cache(write)


@pytest.fixture(scope="module")
def outputs(sources, tmp_path_factory):
    def write(index):
        name, recipe, _ = OUTPUTS[index]
        options, out = {"method": "rtn", "samples": 1, "seq_len": 64} | recipe, tmp_path_factory.mktemp("out")
        if "target_size" in recipe:
            uniform = run(sources(name), out / "uniform", **options | {"target_size": None})
            options["target_size"] = uniform.size.num_bytes + 50_000
        report = run(sources(name), out / "model", **options)
        assert "target_size" not in recipe or len({grid["bits"] for grid in report.grids.values()}) > 1
        return out / "model", report

    return cache(write)


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def server(request):
    with getattr(servers, request.param)() as opened:
        yield request.param, opened


each_output = pytest.mark.parametrize("index", range(len(OUTPUTS)), ids=[f"{case[0]} {case[1]}" for case in OUTPUTS])
pytestmark = pytest.mark.filterwarnings("ignore:The calibration text is thin")


@each_output
def test_the_report_and_the_card_name_the_engines(outputs, index):
    (_, recipe, expected), (folder, report) = OUTPUTS[index], outputs(index)
    loading = {name for name, objection in report.engines.items() if objection is None}
    assert recipe.get("for_engine", "nybble") in loading and (expected is None or loading == {"nybble", *expected})
    [row] = [line for line in (folder / "README.md").read_text().lower().splitlines() if line.startswith("| loads in")]
    assert {name for name in report.engines if name in row} == loading


@each_output
def test_a_servers_parser_and_matcher_agree_with_the_report(outputs, server, index):
    (folder, report), (name, opened) = outputs(index), server
    if report.format in ("mxfp4", "bitsandbytes"):
        pytest.skip("its config names no modules' settings")
    if report.engines[name] is None:
        assert opened.misread(folder) == []
    else:
        with pytest.raises((ValueError, RuntimeError, ImportError, AttributeError)):
            opened.misread(folder)


def transformers_error(folder):
    """Against nybble's logits."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.quantization_config["quant_method"] == "mxfp4":
        config.quantization_config["dequantize"] = True  # or it downloads a GPU kernel
    loader = auto_class(config.model_type)
    model, loading = loader.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    with torch.no_grad():
        logits = model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].float()
    return relative_error(logits, LLM(folder, **EXACT).logits(TOKENS))


@each_output
def test_transformers_agrees_with_the_report(outputs, index):
    folder, report = outputs(index)
    if report.format in ("gptq", "awq"):
        pytest.skip("transformers needs GPTQModel for this format: test_writers.py has its own package read it")
    if report.engines["transformers"] is None:
        rounds_inputs = report.format == "bitsandbytes" or any("rounded to FP8" in note for note in report.notes)
        assert transformers_error(folder) < (0.2 if rounds_inputs else TOLERANCE)
    else:
        with pytest.raises((AssertionError, RuntimeError)):
            assert transformers_error(folder) < 0.2


@pytest.mark.parametrize("name", ["qwen3-vl-moe", *(name for name in CONFIGS if name != "gpt2")])
def test_transformers_loads_every_family_that_is_made_for_it(tmp_path, name):
    source = write_case(tmp_path / "source", name, **GROUPABLE.get(name, {}))
    run(source, tmp_path / "out", method="rtn", for_engine="transformers", samples=1, seq_len=16)
    assert transformers_error(tmp_path / "out") < TOLERANCE
