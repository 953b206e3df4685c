"""The families that are not shaped like Llama, against transformers on weights that the tests unpack themselves."""

import json
import re
import subprocess
import sys
from functools import cache

import pytest
import torch
import transformers

from nybble import LLM, CheckpointError
from nybble.app.quantize.evaluation import evaluate
from nybble.engine.options import EngineOptions
from nybble.models.families import FAMILIES
from nybble.quant.methods import gptq
from tests.models.configs import CONFIGS, VARIANTS, write_family
from tests.models.test_families import SIZES, TOWERS
from tests.quant.methods.test_methods import UNSEEN
from tests.quant.quantizing import CASES, TEXT, run, same_tensors, tensors_of
from tests.quant.test_pipeline import ROOT, activities, interrupt
from tests.quant.unpacking import names_it, unpacked
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    load_oracle,
    mean_kl,
    randomize,
    relative_error,
    write_tiny,
    write_tokenizer,
)

# Widths that every format can group.
GROUPABLE = {
    "gemma3": {"head_dim": 32},
    "muse-glimmer": {"head_dim": 32},
    "gemma4": {"hidden_size_per_layer_input": 32, "head_dim": 32, "global_head_dim": 64},
    "qwen3.5": {"linear_key_head_dim": 16},
    "qwen3.5-moe": {"linear_key_head_dim": 16},
    "qwen3-next": {"linear_key_head_dim": 16},
    "nemotron-h": {"mamba_num_heads": 32, "mamba_head_dim": 4},
    "deepseek-v3": {"qk_rope_head_dim": 32},
    "gpt2": {"n_inner": 96},
    "opt": {"ffn_dim": 96},
}
RECIPES = {
    "best": {},
    "gptq": {"method": "gptq"},
    "awq": {"method": "awq"},
    # A few large steps on one batch would only learn that batch.
    "autoround": {"method": "autoround", "tuning_steps": 50, "samples": 24},
    "3 bits": {"method": "rtn", "bits": 3, "max_shard_size": 30_000},
    "int8": {"method": "int8", "format": "bitsandbytes"},
    "w8a8": {"method": "w8a8"},
    "fp8": {"method": "fp8"},
    "nf4": {"method": "nf4"},
    "head": {"method": "rtn", "head_bits": 8},
}
CALIBRATED = ("best", "gptq", "awq", "autoround")
QUICK = {("gemma3", "gptq"), ("gemma4", "head"), ("mixtral", "awq"), ("qwen3-moe", "best"), ("gpt-oss", "nf4")}
QUICK |= {("qwen3.5", "w8a8"), ("qwen3.5-moe", "gptq"), ("gpt2", "gptq"), ("opt", "fp8")}


def cases(names, recipes, quick=()):
    """The default method runs on every family in CI."""

    def marks(name, recipe):
        return () if (name, recipe) in quick else pytest.mark.long if recipe == "best" else pytest.mark.slow

    return [pytest.param(name, recipe, marks=marks(name, recipe)) for name in names for recipe in recipes]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return cache(lambda name: write_family(tmp_path_factory.mktemp("source"), name, **GROUPABLE.get(name, {})))


@pytest.fixture(scope="module")
def tokens(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny).encode(UNSEEN)


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def checked_logits(out, tokens, **how):
    expected = logits_of(unpacked(out, out.with_name(f"{out.name}-plain"), **how), tokens)
    assert relative_error(LLM(out, **EXACT).logits(tokens), expected) < 1e-4
    return expected


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(("name", "recipe"), [*cases(CONFIGS, RECIPES, QUICK), *cases(VARIANTS, ["best"])])
def test_the_result_is_what_its_files_say_and_calibration_helps(sources, tokens, tmp_path, name, recipe):
    report = run(source := sources(name), out := tmp_path / "out", **RECIPES[recipe])
    exact = logits_of(load_oracle(source), tokens)
    if recipe == "w8a8":  # the engine may round its inputs, which transformers does not
        logits = LLM(out, **EXACT).logits(tokens)
        assert mean_kl(logits_of(unpacked(out, tmp_path / "plain"), tokens), logits) < 0.02
    else:
        logits = checked_logits(out, tokens)
    kl = mean_kl(exact, logits)
    assert report.base_size.bits_per_weight == pytest.approx(32, rel=0.05)
    if recipe in CALIBRATED:
        plain = run(source, tmp_path / "rtn", method="rtn", format=report.format, samples=1)
        assert kl < mean_kl(exact, LLM(tmp_path / "rtn", **EXACT).logits(tokens))
        assert report.size == plain.size
    else:
        assert 0 < kl < (0.03 if recipe in ("int8", "w8a8") else 1.5)


@pytest.mark.parametrize(
    "name", ["gemma4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "gpt-oss"))]
)
def test_the_report_measures_what_transformers_does(sources, tokens, tmp_path, name):
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": tokens[:128]}))
    report = run(sources(name), out := tmp_path / "out", text, method="rtn", samples=1)
    exact, rough = (
        logits_of(model, tokens[:128]) for model in (load_oracle(sources(name)), unpacked(out, tmp_path / "plain"))
    )
    assert report.divergence.kl.mean == pytest.approx(mean_kl(exact, rough), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "format"),
    cases(CONFIGS, ["compressed-tensors", "gptq"], {("qwen3.5-moe", "gptq"), ("mixtral", "compressed-tensors")}),
)
def test_a_target_size_gives_a_layers_experts_one_type(sources, tokens, tmp_path, name, format):
    edit_tensors(source := copy_of(sources(name), tmp_path / "source"), fade_last_layer)
    target = run(source, tmp_path / "uniform", method="rtn", format=format, samples=1).size.num_bytes + 8000
    report = run(source, out := tmp_path / "out", method="rtn", format=format, target_size=target, samples=4)
    assert report.size.num_bytes <= target and len({grid["bits"] for grid in report.grids.values()}) > 1
    assert all(name.endswith(".experts") for name in report.grids if ".experts" in name)
    assert all(row[-1] for row in report.layer_table()[1])
    checked_logits(out, tokens)


def fade_last_layer(tensors):
    last = max(found[1] for name in tensors if (found := re.search(r"\.(?:layers|h)\.(\d)\.", name)))
    endings = r"(o_proj|out_proj|c_proj|fc2|down_proj|w2)(\.weight)?$|\.post_(feedforward_layer|operator_|ffn_)norm\."
    for name, tensor in tensors.items():
        if re.search(rf"\.(layers|h)\.{last}\.", name) and re.search(endings, name):
            tensor *= 0.03


@pytest.mark.parametrize(
    "method", ["autoround", *(pytest.param(name, marks=pytest.mark.slow) for name in (*CALIBRATED[:3], "w8a8"))]
)
def test_an_expert_with_too_few_tokens_is_rounded_and_the_report_says_so(sources, tmp_path, method):
    def shun(tensors):
        tensors["model.layers.0.mlp.router.bias"][2] = -100

    edit_tensors(source := copy_of(sources("gpt-oss"), tmp_path / "source"), shun)
    report = run(source, out := tmp_path / "out", method=method, samples=4)
    run(source, tmp_path / "rtn", method="rtn", format=report.format, samples=1, bits=8 if method == "w8a8" else 4)
    written, name = json.loads((out / "quantization_report.json").read_text()), "model.layers.0.mlp.experts"
    counts = written["experts"][name]["num_tokens"]
    assert counts[2] == 0 and sum(counts) == 2 * report.calibration["num_tokens"]
    assert written["fallbacks"][f"{name}.2"].startswith("RTN, because it saw 0 calibration tokens")
    num_rounded = sum(count < 32 for moe in written["experts"].values() for count in moe["num_tokens"])
    assert dict(report.rows())["Experts"].startswith(f"{8 - num_rounded} calibrated, {num_rounded} rounded")
    assert report.layer_table()[1][0][-1] == str(sum(count < 32 for count in counts))
    assert "fell back to RTN" in (out / "README.md").read_text()
    if method != "w8a8":
        ours, plain = tensors_of(out), tensors_of(tmp_path / "rtn")
        for index in (2, counts.index(max(counts))):
            assert all(torch.equal(ours[key], plain[key]) for key in ours if f"{name}.{index}." in key) == (index == 2)


def test_each_expert_is_calibrated_on_the_tokens_routed_to_it(sources, tokens, tmp_path, monkeypatch):
    def spy(task, group, inputs):
        seen[group.name] = torch.cat([x.flatten(0, 1) for x in inputs])
        gptq.round_group(task, group)

    seen = {}
    monkeypatch.setattr(gptq, "round_group_by_gptq", spy)
    monkeypatch.setattr("nybble.quant.pipeline.quantizer.matmul_dtype", lambda device: torch.float32)
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": tokens}))
    with pytest.warns(UserWarning, match="thin"):
        run(sources("mixtral"), out := tmp_path / "out", text, samples=1, method="gptq", sym=False)
    model, routed = unpacked(out, tmp_path / "plain"), []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, inputs: routed.extend(inputs))
    logits_of(model, tokens[:128])
    for index in range(4):
        expected = routed[0][(routed[1] == index).any(1)]
        assert relative_error(seen[f"model.layers.1.block_sparse_moe.experts.{index}.gate_up_proj"], expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "recipe"), cases(["gemma4", "qwen3.5-moe"], ["best", "autoround", "gptq"], {("gemma4", "gptq")})
)
def test_a_resumed_run_gives_the_same_tensors_and_report(sources, tmp_path, name, recipe):
    options = RECIPES[recipe] | {"samples": 4}
    whole = run(sources(name), tmp_path / "whole", **options)
    interrupt(sources(name), out := tmp_path / "out", last := f"Quantizing layer {len(whole.layers)}", **options)
    assert activities(sources(name), out, **options)[0].startswith(last) and same_tensors(out, tmp_path / "whole")
    assert json.loads((out / "quantization_report.json").read_text())["experts"] == whole.as_json()["experts"] != {}


def write_with_tower(folder, family):
    text, vision = TOWERS[family]
    text = SIZES | text | GROUPABLE.get({"qwen3_5": "qwen3.5", "qwen3_5_moe": "qwen3.5-moe"}.get(family, family), {})
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    randomize(model := transformers.AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    (folder / "preprocessor_config.json").write_text("{}")
    write_tokenizer(folder)
    if family.startswith("qwen3_5"):
        edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.randn(64, 128)}))
    return model


def is_left_alone(name, settings):
    """By the rule of each format's readers."""
    if settings["quant_method"] == "compressed-tensors":
        return any(names_it(target, name) for target in settings["ignore"])
    if settings["quant_method"] == "gptq":
        return name.endswith("lm_head") or any(re.match(key[2:], name) for key in settings["dynamic"] if key[0] == "-")
    listed = settings.get("modules_to_not_convert") or settings["llm_int8_skip_modules"]
    return any(part in name for part in listed)


FORMATS = {"compressed-tensors": "best", "gptq": "rtn", "awq": "rtn", "bitsandbytes": "int8"}


@pytest.mark.parametrize(
    ("family", "format"),
    cases(TOWERS, FORMATS, {("qwen3_5_moe", "gptq"), ("gemma3", "awq")}),
)
def test_a_tower_is_copied_and_listed_as_not_quantized(tokens, tmp_path, family, format):
    model = write_with_tower(source := tmp_path / "source", family)
    report = run(source, out := tmp_path / "out", method=FORMATS[format], format=format, samples=4)
    logits = checked_logits(out, tokens, loader=transformers.AutoModelForImageTextToText)
    assert relative_error(logits, logits_of(model, tokens)) < 0.7 and (out / "preprocessor_config.json").is_file()
    assert report.base_size.bits_per_weight == pytest.approx(32, rel=0.05)
    before, after, settings = tensors_of(source), tensors_of(out), settings_of(out)
    foreign = [name for name in before if re.search(r"visual|vision|multi_modal|mtp", name)]
    assert foreign and all(torch.equal(before[name], after[name]) for name in foreign)
    for name, tensor in after.items():
        module, _, last = name.rpartition(".")
        if last in ("qweight", "weight_packed", "SCB"):
            assert not is_left_alone(module, settings)
        elif last == "weight" and tensor.ndim == 2 and tensor.is_floating_point() and "embed_tokens" not in name:
            assert is_left_alone(module, settings), module


def test_routers_and_gates_stay_as_they_were_and_experts_have_their_usual_names(sources, tmp_path):
    run(sources("qwen3.5-moe"), out := tmp_path / "qwen", method="rtn", samples=1)
    left = ["mlp.gate", "mlp.shared_expert_gate"]
    left = [f"model.layers.{at}.{name}" for at in "01" for name in left]
    left += [f"model.layers.0.linear_attn.in_proj_{part}" for part in "ab"]
    before, after = tensors_of(sources("qwen3.5-moe")), tensors_of(out)
    assert sorted(settings_of(out)["ignore"]) == sorted(["lm_head", *left])
    assert all(torch.equal(before[f"{name}.weight"], after[f"{name}.weight"]) for name in left)
    assert "model.layers.1.mlp.experts.5.up_proj.weight_packed" in after


def fuse(tensors):
    for whole, parts in (("self_attn.qkv", ("q", "k", "v")), ("mlp.gate_up", ("gate", "up"))):
        for layer, kind in [(layer, kind) for layer in "01" for kind in ("weight", "bias")]:
            names = [f"model.layers.{layer}.{whole.split('.')[0]}.{part}_proj.{kind}" for part in parts]
            tensors[f"model.layers.{layer}.{whole}_proj.{kind}"] = torch.cat([*map(tensors.pop, names)])


def part(tensors):
    for layer in "01":
        whole = tensors.pop(f"model.layers.{layer}.self_attn.qkv_proj.weight")
        for letter, rows in zip("qkv", whole.split([64, 32, 32]), strict=True):
            tensors[f"model.layers.{layer}.self_attn.{letter}_proj.weight"] = rows.clone()


def as_published(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("transformer.")] = tensors.pop(name)
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()


def as_modules(tensors):
    for layer in (f"model.layers.{at}" for at in "01"):
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{layer}.block_sparse_moe.experts.{index}.{matrix}.weight") for index in range(4)]
            )
            for matrix in ("w1", "w3", "w2")
        )
        tensors[f"{layer}.mlp.gate.weight"] = tensors.pop(f"{layer}.block_sparse_moe.gate.weight")
        tensors[f"{layer}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        tensors[f"{layer}.mlp.experts.down_proj"] = down


def with_unused_keys(tensors):
    tensors["model.layers.2.self_attn.k_proj.weight"], tensors["model.layers.2.self_attn.k_proj.bias"] = (
        torch.ones(64, 64),
        torch.ones(64),
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [("llama", fuse), ("phi3", part), ("gpt2", as_published), ("mixtral", as_modules), ("gemma4", with_unused_keys)],
)
def test_how_the_source_stores_its_weights_does_not_matter(sources, tmp_path, name, change):
    usual = (
        sources(name) if name in CONFIGS else write_tiny(tmp_path / "usual", name, attention_bias=True, mlp_bias=True)
    )
    edit_tensors(other := copy_of(usual, tmp_path / "other"), change)
    for source in (usual, other):
        run(source, tmp_path / f"of-{source.name}", method="awq" if name == "llama" else "rtn", samples=2)
    assert same_tensors(tmp_path / f"of-{usual.name}", tmp_path / "of-other")


@pytest.mark.parametrize(("name", "conversion"), cases(CONFIGS, ["int4"], {("gemma4", "int4")}))
def test_eval_gives_the_error_of_each_layer(sources, name, conversion):
    options = EngineOptions(**EXACT, quantization=conversion)
    report = evaluate(str(sources(name)), str(sources(name)), TEXT, options, samples=2, seq_len=32)
    assert report.layers and all(0 < error.own < 0.6 for error in report.layers) and not report.notes


def test_every_family_that_the_engine_serves_has_a_case():
    tested = {family for family, _ in CASES.values()} | {f"{family}_text" for family in TOWERS}
    assert tested >= FAMILIES.keys()


@pytest.mark.parametrize(
    ("name", "recipe", "warning"),
    [
        ("mixtral", {"sym": False}, "only without zero points"),
        ("mixtral", {"method": "nf4"}, "experts only from compressed-tensors"),
        ("gpt-oss", {"sym": True}, "one by one"),
        ("gpt2", {}, "Conv1D"),
    ],
)
def test_what_other_engines_cannot_load_is_told_before_the_work(sources, tmp_path, caplog, name, recipe, warning):
    interrupt(sources(name), tmp_path / "out", "", **recipe)
    assert warning in caplog.text


def test_a_config_that_describes_no_model_is_refused(sources, tmp_path):
    edit_json(copy_of(sources("gemma4"), tmp_path / "source") / "config.json", num_experts=None)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        run(tmp_path / "source", tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_model_writes_its_own_text(sources, tmp_path, name):
    report = run(sources(name), tmp_path / "out", calibration=None, samples=8, seq_len=64, method="gptq")
    assert report.calibration["text"] == "text that the model wrote"


@pytest.mark.slow
def test_peak_memory_grows_by_little_more_than_the_stored_experts(tmp_path):
    """An expert has 0.4 MB in bfloat16. With its float32 weights, Hessians and covariances it would have 3.4 MB."""
    script = (
        "import sys; from tests.quant.quantizing import run; run(*sys.argv[1:], samples=16, seq_len=256); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    peaks, sizes = [], {"hidden_size": 512, "moe_intermediate_size": 128, "num_hidden_layers": 1, "mlp_only_layers": []}
    for count in (8, 256):
        model = write_family(tmp_path / f"{count}", "qwen3-moe", dtype=torch.bfloat16, num_experts=count, **sizes)
        command = [sys.executable, "-c", script, model, tmp_path / f"out-{count}"]
        peaks.append(json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout))
    print(f"Peak memory: {peaks} kB")
    assert peaks[1] - peaks[0] < 248 * 1000
