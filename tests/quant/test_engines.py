"""`--for`, and the defaults without it. tests/oracles holds the same claims against the engines' own code."""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from nybble import LLM, OptionError
from nybble.app.quantize import checked_options
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.methods.mxfp4 import Mxfp4Spec, round_to_mxfp4
from nybble.quant.pipeline.checkpoint_plan import CheckpointPlan
from nybble.quant.pipeline.engines import ENGINES
from nybble.quant.pipeline.formats import open_format
from tests.quant.methods.test_methods import UNSEEN
from tests.quant.quantizing import run, same_tensors, tensors_of, write_case
from tests.quant.test_pipeline import ROOT, interrupt
from tests.quant.unpacking import from_mxfp4
from tests.tiny import EXACT, mean_kl, oracle_logits

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
MODELS = {
    "dense": ("llama", SIZES),
    "MoE": ("mixtral", SIZES),
    "Gemma 4 MoE": ("gemma4", SIZES | {"moe_intermediate_size": 128, "hidden_size_per_layer_input": 0}),
    "gpt-oss": ("gpt-oss", SIZES),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True}),
    "narrow": ("llama", {"hidden_size": 192, "intermediate_size": 128, "head_dim": 48}),
    "GPT-2": ("gpt2", {"hidden_size": 128, "n_inner": 128}),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return cache(lambda kind: write_case(tmp_path_factory.mktemp("source"), MODELS[kind][0], **MODELS[kind][1]))


@pytest.fixture(scope="module")
def plan_of(sources):
    model_of = cache(lambda kind: LayerwiseModel(SourceModel(sources(kind)), torch.device("cpu"), torch.float32))
    return lambda kind, **options: open_format(checked_options("model", "out", **options), model_of(kind), None)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"for_engine": "sglang", "bits": 3}, "only at 4 and 8 bits. Use --bits 4, or use --for nybble or vllm or tr"),
        ({"for": "vLLM", "format": "gptq", "sym": False}, "only without zero points. Leave --format out"),
        ({"for_engine": "vllm", "format": "gptq", "bits": 2}, "only at 4 and 8 bits. Leave --format out"),
        ({"for_engine": "vllm", "method": "nf4"}, "no loader for bitsandbytes built in. Use --method best"),
        ({"for_engine": "vllm", "format": "trellis"}, "does not load the trellis format. Leave --format out"),
        ({"for_engine": "ollama"}, r"ends in \.gguf"),
        ({"for_engine": "vllm", "out": "model.gguf"}, "only through a plugin. Give a folder as the output, or use"),
        ({"for_engine": "tgi"}, "--for must be one of nybble, llama.cpp, ollama, vllm, sglang, transformers"),
        ({"format": "mxfp4", "bits": 8}, "has 4 bits in groups of 32"),
    ],
    ids=str,
)
def test_options_that_no_model_can_meet_are_refused_before_one_is_opened(options, message):
    with pytest.raises(OptionError, match=message):
        checked_options(**{"model": "no/such-model", "out": "out"} | options)


def test_the_quick_check_imports_no_torch():
    script = "import sys, nybble.app.quantize as q; q.checked_options('m', 'o', for_engine='vllm'); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("MoE", {"for_engine": "transformers", "sym": False}, "only without zero points. Leave --asym out"),
        ("MoE", {"for_engine": "sglang", "method": "w8a8"}, "no W8A8 kernel for INT8 experts. Use --method int8"),
        ("tied", {"for_engine": "vllm", "head_bits": 8}, "also the head. Leave --head-bits out, or use --for nybble"),
        ("gpt-oss", {"for_engine": "vllm", "method": "gptq"}, "only as MXFP4. Use --method best"),
        ("GPT-2", {"for_engine": "transformers", "format": "awq"}, "Conv1D .* Leave --format out"),
        ("MoE", {"format": "mxfp4"}, "only for gpt-oss"),
    ],
    ids=str,
)
def test_what_a_model_rules_out_is_refused_without_its_weights(sources, tmp_path, kind, options, message):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text((sources(kind) / "config.json").read_text())
    with pytest.raises(OptionError, match=message):
        run(model, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("kind", "options", "format", "symmetric"),
    [
        ("dense", {}, "compressed-tensors", False),
        ("dense", {"method": "gptq"}, "gptq", True),
        ("dense", {"method": "gptq", "sym": False}, "gptq", False),
        ("dense", {"method": "gptq", "bits": 3}, "compressed-tensors", False),
        ("dense", {"method": "gptq", "for_engine": "vllm"}, "compressed-tensors", False),
        ("dense", {"bits": 3}, "compressed-tensors", False),
        ("dense", {"for_engine": "nybble"}, "trellis", True),
        ("dense", {"for_engine": "nybble", "bits": 3, "group_size": 64}, "compressed-tensors", False),
        ("narrow", {"for_engine": "sglang"}, "awq", False),
        ("MoE", {}, "compressed-tensors", True),
        ("MoE", {"for_engine": "vllm"}, "compressed-tensors", False),
        ("Gemma 4 MoE", {}, "compressed-tensors", False),
        ("gpt-oss", {"for_engine": "sglang"}, "mxfp4", True),
    ],
    ids=str,
)
def test_the_most_accurate_of_what_loads_is_chosen(plan_of, kind, options, format, symmetric):
    plan = plan_of(kind, **options)
    assert plan.format == format
    assert {plan.describe(spec)["symmetric"] for spec in plan.default_specs().values()} == {symmetric}


def test_a_target_size_keeps_to_the_engines_bits_and_ties_its_experts(plan_of):
    plan = plan_of("MoE", for_engine="sglang", target_size=10**6)
    assert {spec.bits for choice in plan.choices() for spec in choice.values()} == {4, 8}
    for engine, num_keys in (("transformers", 1), ("vllm", 2)):
        plan = plan_of("MoE", for_engine=engine, target_size=10**6)
        assert len({plan.tie(unit) for unit in plan.units if unit.endswith(".experts")}) == num_keys


def test_the_docs_table_is_what_the_plans_say(plan_of):
    page = (Path(ROOT) / "docs" / "quantizing.md").read_text()
    header, _, *rows = re.search(r"^\| Model \| Options .*?\n\n", page, re.MULTILINE | re.DOTALL)[0].split("\n")[:-2]
    names = ["vllm", "sglang", "transformers"]
    assert header.split(" | ")[3:] == [*(ENGINES[name].title for name in names[:2]), f"{ENGINES[names[2]].title} |"]
    assert len(rows) > 10
    for row in rows:
        kind, flags, format, *marks = row.strip("| ").split(" | ")
        words = {"--asym": "--sym False", "--for": "--for_engine"}
        pairs = re.findall(r"--(\S+) ([^\s`]+)", re.sub("--asym|--for(?= )", lambda found: words[found[0]], flags))  # noqa: B023
        options = {key.replace("-", "_"): int(value) if value.isdigit() else value for key, value in pairs}
        plan = plan_of(kind, **options | ({"sym": False} if "sym" in options else {}))
        objections = plan.objections(plan.default_specs())
        assert [plan.format, *("no" if objections[name] else "yes" for name in names)] == [format, *marks], row


def test_fp8_experts_get_fp8_activations_and_the_report_measures_them(sources, tmp_path):
    reports = {
        engine: run(sources("MoE"), tmp_path / str(engine), method="fp8", for_engine=engine, samples=1)
        for engine in (None, "nybble")
    }
    for engine, inputs in ((None, {"type": "float", "strategy": "token", "dynamic": True}), ("nybble", {})):
        settings = json.loads((tmp_path / str(engine) / "config.json").read_text())["quantization_config"]
        [group] = settings["config_groups"].values()
        assert {key: value for key, value in (group["input_activations"] or {}).items() if key in inputs} == inputs
        assert bool(group["input_activations"]) == bool(inputs)
    assert reports[None].layers[0].own > 1.1 * reports["nybble"].layers[0].own


def test_a_run_that_saved_no_defaults_goes_on_with_those_of_the_first_release(sources, tmp_path, monkeypatch):
    """It gave experts zero points, and wrote 3 bits as GPTQ."""
    options = {"method": "rtn", "bits": 3, "samples": 1}
    run(sources("MoE"), tmp_path / "whole", format="gptq", sym=False, **options)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointPlan, "resume", lambda plan, _: plan._adopt(type(plan.defaults)("gptq")))
        interrupt(sources("MoE"), out := tmp_path / "out", "Quantizing layer 2", **options)
    assert run(sources("MoE"), out, **options).format == "gptq" and same_tensors(out, tmp_path / "whole")


@pytest.mark.long
def test_mxfp4_is_laid_out_as_published_and_best_beats_rtn(sources, tmp_path):
    source, kls = sources("gpt-oss"), {}
    before, tokens = tensors_of(source), transformers.AutoTokenizer.from_pretrained(source).encode(UNSEEN)
    for method in ("rtn", "best"):
        run(source, out := tmp_path / method, for_engine="vllm", method=method)
        kls[method] = mean_kl(oracle_logits(source, tokens), LLM(out, **EXACT).logits(tokens))
    after = tensors_of(tmp_path / "rtn")
    for name, tensor in before.items():
        if name.endswith("_proj"):
            values = from_mxfp4(after[f"{name}_blocks"], after[f"{name}_scales"]).mT
            assert 0.08 < (values - tensor).norm() / tensor.norm() < 0.125
        else:
            assert torch.equal(after[name], tensor), name
    assert kls["best"] < kls["rtn"]


def test_values_that_are_mxfp4_are_rounded_to_themselves():
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (64, 4, 16), generator=generator, dtype=torch.uint8)
    blocks[:16] &= 0x33  # groups that do not reach the top
    blocks[0] = 0
    values = from_mxfp4(blocks, torch.randint(110, 135, (64, 4), generator=generator, dtype=torch.uint8))
    assert torch.equal(round_to_mxfp4(values, Mxfp4Spec()).dequantize(), values)


@pytest.mark.long
def test_experts_that_transformers_cannot_read_quantized_stay_as_they_were(sources, tmp_path, caplog):
    source = sources("Gemma 4 MoE")
    report = run(source, out := tmp_path / "out", for_engine="transformers", samples=2, seq_len=64)
    before, after = tensors_of(source), tensors_of(out)
    stacks = [name for name in before if ".experts." in name]
    assert stacks and all(torch.equal(before[name], after[name]) for name in stacks)
    assert "experts stay unquantized" in caplog.text and "experts stay unquantized" in str(report.notes)
    assert "model.layers.0.self_attn.q_proj.weight_packed" in after and not report.engines["transformers"]
