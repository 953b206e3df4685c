"""`--format trellis` from end to end, against transformers on weights that are decoded as docs/trellis.md says."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

from nybble import LLM, CheckpointError, LoRARequest, OptionError
from nybble.app.cli.main import app
from nybble.app.quantize.evaluation import evaluate
from nybble.engine.options import EngineOptions
from nybble.kernels.cpu import library
from nybble.kernels.weights import can_stack
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.pipeline.formats import open_format
from nybble.quant.pipeline.options import QuantizeOptions
from tests.adapters import EVERYTHING, logits_by, write_lora
from tests.models.configs import write_family
from tests.quant import trellis_page
from tests.quant.methods.test_methods import UNSEEN
from tests.quant.quantizing import run, same_tensors, tensors_of, weight_of
from tests.quant.test_families import fade_last_layer
from tests.quant.test_pipeline import interrupt
from tests.quant.unpacking import unpacked
from tests.tiny import (
    EXACT,
    copy_of,
    edit_json,
    edit_tensors,
    mean_kl,
    oracle_logits,
    random_tokens,
    relative_error,
    write_tiny,
)

PROMPT = random_tokens(48)
FITTING = {"intermediate_size": 128, "head_dim": 32}
EXPERTS = FITTING | {"moe_intermediate_size": 64}
FIXTURE = Path(__file__).parent / "fixtures" / "trellis-1"
DOWN = "model.layers.0.mlp.down_proj"
# Each with the suffixes of the matrices that the code cannot hold.
FAMILIES = {
    "qwen3-moe": (EXPERTS, ()),
    "gpt-oss": (FITTING, ()),
    "gpt2": ({"n_inner": 128}, ()),
    "mixtral": (FITTING, ()),
    "qwen3.5": (FITTING | {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}, ()),
    "qwen3-next": (EXPERTS | {"shared_expert_intermediate_size": 64}, ("in_proj_qkvz", "out_proj", "qkv_proj")),
    "gemma4": (
        EXPERTS | {"global_head_dim": 64, "hidden_size_per_layer_input": 32},
        ("per_layer_input_gate", "per_layer_projection"),
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("source"), **FITTING)


@pytest.fixture(scope="module")
def coded(source, tmp_path_factory):
    run(source, out := tmp_path_factory.mktemp("coded") / "out", format="trellis", bits=3)
    return out


def checked_logits(out):
    with torch.no_grad():
        expected = unpacked(out, out.with_name(f"{out.name}-plain"))(torch.tensor([PROMPT]), use_cache=False).logits[0]
    assert relative_error(LLM(out, **EXACT).logits(PROMPT), expected) < 1e-4
    return expected


def integer_units(report):
    return {name.rpartition(".")[2] for name, grid in report.grids.items() if grid.get("type") != "trellis"}


def test_the_example_on_the_page():
    found = re.search(r"bytes `(.*)` starts with the codes (.*) and the levels\s(.*)\.", trellis_page.PAGE)
    codes = trellis_page.codes_of(bytes.fromhex(found[1]) + bytes(3), 3)
    assert [codes[:8], trellis_page.levels_of(codes, 3)[:8]] == [[*map(int, found[i].split())] for i in (2, 3)]


def test_the_result_is_what_the_page_says_and_beats_integers_of_as_many_bits(source, coded, tmp_path):
    exact, logits = oracle_logits(source, PROMPT), checked_logits(coded)
    run(source, tmp_path / "integers", bits=3)
    assert mean_kl(exact, logits) < mean_kl(exact, LLM(tmp_path / "integers", **EXACT).logits(PROMPT))
    assert "3 bits, trellis-coded" in (coded / "README.md").read_text()


def test_projections_of_one_input_run_as_one(coded):
    keys, values = (weight_of(coded, f"model.layers.1.self_attn.{name}_proj", (64, 64)) for name in "kv")
    assert can_stack(keys, values)


def test_the_cpu_kernels_run_it(coded):
    logits = LLM(coded, backend="cpu", threads=1, kv_cache_dtype="float16").logits(PROMPT)
    assert relative_error(logits, LLM(coded, **EXACT).logits(PROMPT)) < 0.05


def test_it_loads_on_the_transformers_path(coded):
    logits = LLM(coded, **EXACT, model_impl="transformers").logits(PROMPT)
    assert relative_error(logits, LLM(coded, **EXACT).logits(PROMPT)) < 1e-4


def test_inspect_and_eval_know_it(source, coded):
    assert "3-bit trellis" in CliRunner().invoke(app, ["inspect", str(coded)]).output
    (text := coded.with_name("text.jsonl")).write_text(f'{{"input_ids": {PROMPT}}}')
    report = evaluate(str(coded), str(source), text, EngineOptions(**EXACT))
    expected = mean_kl(oracle_logits(source, PROMPT), LLM(coded, **EXACT).logits(PROMPT))
    assert report.divergence.kl.mean == pytest.approx(expected, rel=1e-2)


def test_an_adapter_gives_what_merging_it_into_the_decoded_weights_does(coded, tmp_path):
    unadapted = logits_by(unpacked(coded, tmp_path / "plain"), PROMPT)
    expected = logits_by(write_lora(tmp_path / "adapter", tmp_path / "plain", targets=EVERYTHING), PROMPT)
    assert relative_error(unadapted, expected) > 0.2
    for options, bound in [(EXACT, 1e-4), ({"backend": "cpu", "threads": 1, "kv_cache_dtype": "float16"}, 0.05)]:
        llm = LLM(coded, **options, enable_lora=True)
        assert (
            relative_error(llm.logits(PROMPT, lora_request=LoRARequest("a", 1, tmp_path / "adapter")), expected) < bound
        )


@pytest.mark.long
def test_an_adapter_of_the_original_fits_where_integers_have_folded_their_scales(tmp_path):
    base = write_tiny(tmp_path / "base", **FITTING | {"intermediate_size": 96})
    expected = logits_by(write_lora(tmp_path / "adapter", base, targets=EVERYTHING), PROMPT)
    run(base, out := tmp_path / "out", format="trellis", samples=4)
    llm = LLM(out, **EXACT, enable_lora=True)
    adapted = llm.logits(PROMPT, lora_request=LoRARequest("a", 1, tmp_path / "adapter"))
    assert relative_error(adapted, expected) < 0.5 * relative_error(llm.logits(PROMPT), expected)


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.long)])
def test_the_head_and_what_does_not_fit_get_integers(tmp_path, caplog, is_tied):
    base = write_tiny(tmp_path / "base", head_dim=32, intermediate_size=96, tie_word_embeddings=is_tied)
    report = run(base, out := tmp_path / "out", format="trellis", method="rtn", bits=2, head_bits=8, samples=1)
    assert integer_units(report) == {"gate_up_proj", "down_proj", "embed_tokens" if is_tied else "lm_head"}
    note = "4-bit integers stand in for the trellis code in model.layers.0.mlp.gate_up_proj and 3 more"
    assert note in caplog.text and note in (out / "README.md").read_text()
    checked_logits(out)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3-moe" else pytest.mark.long) for name in FAMILIES]
)
def test_other_families(tmp_path, name):
    sizes, unfit = FAMILIES[name]
    report = run(base := write_family(tmp_path / "base", name, **sizes), out := tmp_path / "out", format="trellis")
    assert integer_units(report) == set(unfit)
    run(base, tmp_path / "rtn", method="rtn", samples=1)
    checked_logits(out)
    tokens = AutoTokenizer.from_pretrained(base).encode(UNSEEN)  # calibration helps only on text like its own
    exact = oracle_logits(base, tokens)
    ours, plain = (mean_kl(exact, LLM(folder, **EXACT).logits(tokens)) for folder in (out, tmp_path / "rtn"))
    assert ours < plain


def test_a_target_size_gives_the_bits_to_the_layer_that_matters(source, coded, tmp_path):
    edit_tensors(faded := copy_of(source, tmp_path / "source"), fade_last_layer)
    target = (coded / "model.safetensors").stat().st_size + 100
    report = run(faded, out := tmp_path / "out", format="trellis", target_size=target, samples=4)
    first, last = ({grid["bits"] for name, grid in report.grids.items() if f".{i}." in name} for i in range(2))
    assert report.size.num_bytes <= target and (first, last) == ({4}, {2})
    checked_logits(out)


@pytest.mark.long
def test_an_interrupted_run_gives_the_same_tensors(source, coded, tmp_path):
    options = {"format": "trellis", "bits": 3}
    interrupt(source, tmp_path / "out", "Quantizing layer 2", **options)
    run(source, tmp_path / "out", **options)
    assert same_tensors(tmp_path / "out", coded)


@pytest.mark.parametrize(
    ("options", "is_trellis"),
    [
        ({"bits": 3}, True),
        pytest.param({"target_size": 260_000}, False, marks=pytest.mark.long),
        pytest.param({"bits": 3, "group_size": 32}, False, marks=pytest.mark.long),
    ],
)
def test_for_nybble_chooses_it_where_nothing_speaks_against_it(source, tmp_path, options, is_trellis):
    report = run(source, tmp_path / "out", for_engine="nybble", samples=2, **options)
    assert (report.format == "trellis") == is_trellis


@pytest.mark.parametrize(("bits", "is_trellis"), [(3, True), (4.2, True), (6, False)])
def test_for_nybble_goes_by_what_a_target_size_leaves_the_projections(tmp_path, bits, is_trellis):
    """Beside a vision tower, and an embedding that --head-bits leaves in float32."""
    base = write_family(tmp_path / "base", "muse-glimmer", **FITTING)
    tensors = tensors_of(base)
    coded = {name for name in tensors if re.search(r"language_model.layers.*proj.weight", name)}
    kept = sum(
        tensor.nbytes // (4 if "lm_head" in name else 1) for name, tensor in tensors.items() if name not in coded
    )
    target = kept + 150 * len(tensors) + int(sum(tensors[name].numel() for name in coded) * bits / 8)
    options = QuantizeOptions(model=str(base), out="out", for_engine="nybble", target_size=target, head_bits=8)
    plan, _ = open_format(options, LayerwiseModel(SourceModel(base), torch.device("cpu"), torch.float32), None)
    assert (plan.format == "trellis") == is_trellis


@pytest.mark.parametrize(
    ("options", "is_warned"), [({"format": "trellis", "method": "rtn"}, True), ({}, True), ({"method": "gptq"}, False)]
)
def test_a_run_without_the_c_library_says_so_before_any_work(source, tmp_path, monkeypatch, caplog, options, is_warned):
    monkeypatch.setattr(library, "load_library", lambda: library.open_library(tmp_path / "absent.so"))
    interrupt(source, tmp_path / "out", "", **options)
    assert bool(re.search("Rounding runs in torch.*Install a C compiler", caplog.text)) == is_warned


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 8}, "has 2, 3 or 4 bits"),
        ({"method": "gptq"}, "best or rtn, not by gptq"),
        ({"group_size": 64}, "Leave --group-size out"),
        ({"sym": False}, "Leave --asym out"),
        ({"for_engine": "vllm"}, "vLLM does not load the trellis format"),
        ({"target_size": 1000}, "with the fewest bits"),
    ],
)
def test_options_that_cannot_be_met_are_refused(source, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        run(source, tmp_path / "out", format="trellis", **options)
    assert not any(tmp_path.iterdir())


def test_a_model_that_does_not_fit_at_all_is_refused(tmp_path):
    narrow = write_tiny(tmp_path / "narrow", hidden_size=32)
    with pytest.raises(OptionError, match="multiples of 64, and this model's are 16, 32, 96"):
        run(narrow, tmp_path / "out", format="trellis")


def test_a_checkpoint_of_version_1_gives_the_logits_that_it_gave(tmp_path):
    """It has each width, integers of 4 bits, and a tied embedding of 8."""
    saved = load_file(FIXTURE.with_suffix(".safetensors"))
    prompt = saved["prompt"].tolist()
    assert relative_error(LLM(FIXTURE, **EXACT).logits(prompt), saved["logits"]) < 1e-4
    with torch.no_grad():
        by_the_page = unpacked(FIXTURE, tmp_path / "plain")(torch.tensor([prompt])).logits[0]
    assert relative_error(by_the_page, saved["logits"]) < 1e-4


@pytest.mark.parametrize(
    ("version", "message"),
    [(2, "version 2 of the trellis format.*Upgrade"), (None, "malformed.*version"), ("1", "malformed.*version")],
)
def test_an_unknown_version_is_refused(coded, tmp_path, version, message):
    settings = {"quant_method": "trellis", "version": version}
    edit_json(copy_of(coded, tmp_path) / "config.json", quantization_config=settings)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path, **EXACT)


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("weight_packed", lambda tensor: tensor[:, :-1]),
        ("weight_packed", lambda tensor: tensor.view(torch.int8)),
        ("weight_packed", None),
        ("weight_row_scale", None),
        ("weight_input_scale", lambda tensor: tensor[:64]),
        ("weight_output_scale", lambda tensor: tensor / 0),
    ],
)
def test_a_damaged_tensor_is_named(coded, tmp_path, suffix, damage):
    tensors, name = tensors_of(coded), f"{DOWN}.{suffix}"
    whole = tensors.pop(name)
    save_file(tensors | ({name: damage(whole).contiguous()} if damage else {}), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((coded / "config.json").read_bytes())
    with pytest.raises(CheckpointError, match=name):
        LLM(tmp_path, **EXACT)


def test_a_coded_embedding_is_refused(tmp_path):
    def code_the_embedding(tensors):
        for name in [name for name in tensors if "embed_tokens" in name]:
            del tensors[name]
        for suffix in ("packed", "row_scale", "output_scale", "input_scale"):
            coded = tensors[f"model.layers.0.self_attn.k_proj.weight_{suffix}"]
            tensors[f"model.embed_tokens.weight_{suffix}"] = coded.clone()

    edit_tensors(copy_of(FIXTURE, tmp_path), code_the_embedding)
    with pytest.raises(CheckpointError, match=r"the trellis code for .*, whose rows are needed one by one"):
        LLM(tmp_path, **EXACT)
