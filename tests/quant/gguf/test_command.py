"""The options, the files around the result, and what can be done with it."""

import json
from types import SimpleNamespace

import pytest

from nybble import LLM, LoRARequest, OptionError, quantize
from tests.adapters import logits_by, write_lora
from tests.app.test_commands import invoke
from tests.models.gguf.converting import PROMPT
from tests.quant.gguf.cases import write_case, write_file
from tests.quant.quantizing import TEXT, run
from tests.quant.test_pipeline import activities, interrupt
from tests.tiny import EXACT, edit_json, edit_tensors, relative_error, write_tiny


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    run(tiny, path := tmp_path_factory.mktemp("made") / "m.gguf", gguf_type="Q8_0")
    return path


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("m.gguf", {"bits": 4}, "settles --bits"),
        ("m.gguf", {"group_size": 32}, "settles --group-size"),
        ("m.gguf", {"sym": False}, "settles --asym"),
        ("m.gguf", {"head_bits": 8}, "settles --head-bits"),
        ("m.gguf", {"max_shard_size": "1GB"}, "llama-gguf-split"),
        ("m.gguf", {"method": "fp8"}, "Use best or rtn"),
        ("m.gguf", {"method": "Q4_K_M"}, "give it to --gguf-type"),
        ("m.gguf", {"format": "gptq"}, "writes a folder"),
        ("m.gguf", {"gguf_type": "IQ2_M"}, "must be one of .*Q4_K_M"),
        ("m.gguf", {"gguf_type": "q4_0", "target_size": "1GB"}, "either it or --gguf-type"),
        ("m.gguf", {"gguf_type": "F16", "method": "rtn"}, "quantizes nothing"),
        ("m.gguf", {"for_engine": "vllm"}, "vLLM"),
        ("m", {"format": "gguf"}, "ends in .gguf"),
        ("m", {"gguf_type": "Q4_0"}, "ends in .gguf"),
        ("m-00001-of-00002.gguf", {}, "part of a split model"),
        ("m\nSYSTEM x.gguf", {}, "A Modelfile cannot name"),
    ],
)
def test_what_makes_no_sense_is_refused_before_the_model_is_opened(tmp_path, out, options, cause):
    with pytest.raises(OptionError, match=cause):
        quantize(tmp_path / "absent", tmp_path / out, **options)
    assert not list(tmp_path.iterdir())


def test_the_command_leaves_the_file_and_its_companions(tiny, tmp_path):
    (tmp_path / "Modelfile").write_text("mine")
    flags = ["--method", "rtn", "--gguf-type", "q4_0", "--samples", 1, "--threads", 1, "--json"]
    report = json.loads(invoke("quantize", tiny, tmp_path / "m.gguf", *flags))
    assert {path.name for path in tmp_path.iterdir()} == {
        "Modelfile",
        "m.gguf",
        "m.Modelfile",
        "m.quantization_report.json",
    }
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert report == json.loads((tmp_path / "m.quantization_report.json").read_text())
    assert (report["format"], report["recipe"]["gguf_type"]) == ("gguf", "Q4_0")
    assert report["size"]["num_bytes"] == (tmp_path / "m.gguf").stat().st_size
    assert report["size"]["bits_per_weight"] == 4.5


@pytest.mark.parametrize("name", ["m.gguf", "m.quantization_report.json"])
def test_nothing_is_overwritten_and_no_work_is_lost(tiny, tmp_path, name):
    def appear(progress):
        (tmp_path / name).write_text("mine")

    with pytest.raises(OptionError, match="has appeared meanwhile"):
        run(tiny, tmp_path / "m.gguf", method="rtn", samples=1, on_progress=appear)
    with pytest.raises(OptionError, match="already exists"):
        run(tiny, tmp_path / "m.gguf", method="rtn", samples=1, on_progress=pytest.fail)
    assert (tmp_path / name).read_text() == "mine"
    (tmp_path / name).unlink()
    assert activities(tiny, tmp_path / "m.gguf", method="rtn", samples=1) == ["Measuring the result"]


def test_one_refusal_names_all_that_an_earlier_run_left(tiny, made):
    with pytest.raises(OptionError, match=r"has m\.gguf, m\.quantization_report\.json, m\.calibration_hashes\.json"):
        run(tiny, made)


def test_a_file_of_floats_needs_no_more_disk_than_its_size(tiny, tmp_path, monkeypatch):
    free = 1.5 * (tiny / "model.safetensors").stat().st_size
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    report = run(tiny, tmp_path / "m.gguf", gguf_type="F32", samples=1, seq_len=32)
    assert report.size.num_bytes < free < 2 * report.size.num_bytes


def test_an_adapter_as_the_model_is_merged_into_the_file(tiny, tmp_path, caplog):
    caplog.set_level("INFO", "nybble")
    expected = logits_by(write_lora(adapter := tmp_path / "my adapter", tiny), PROMPT)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tiny))
    (tmp_path / "Modelfile").touch()
    path, _ = write_file(adapter, "my model.gguf", gguf_type="F32")
    assert relative_error(LLM(path, **EXACT).logits(PROMPT), expected) < 1e-4
    assert "F32 needs no calibration" in caplog.text and f"-f '{tmp_path}/my model.Modelfile'" in caplog.text


@pytest.mark.long
def test_an_interrupted_run_gives_the_same_bytes(tiny, made, tmp_path):
    for activity in ("Quantizing layer 2", "Quantizing the head", "Writing", "Measuring the result"):
        interrupt(tiny, tmp_path / "m.gguf", activity, gguf_type="Q8_0")
    assert activities(tiny, tmp_path / "m.gguf", gguf_type="Q8_0") == ["Measuring the result"]
    assert (tmp_path / "m.gguf").read_bytes() == made.read_bytes()


def test_another_type_does_not_reuse_a_runs_layers(tiny, tmp_path):
    interrupt(tiny, tmp_path / "m.gguf", "Writing", method="rtn", samples=1)
    assert activities(tiny, tmp_path / "m.gguf", method="rtn", samples=1, gguf_type="Q4_0")[0].startswith(
        "Quantizing layer 1"
    )


@pytest.mark.long
def test_eval_leaves_out_the_calibration_text(tiny, made):
    flags = ["--against", tiny, "--text", TEXT, "--samples", 12, "--seq-len", 256, "--backend", "reference", "--json"]
    report = json.loads(invoke("eval", made, *flags))
    assert report["divergence"]["kl"]["mean"] < 0.01 and len(report["layers"]) == 2
    assert "were in the calibration text" in report["notes"][0]


def test_an_adapter_of_the_original_fits_the_file_alone(tiny, made, tmp_path):
    expected = logits_by(write_lora(tmp_path / "adapter", tiny), PROMPT)
    (alone := tmp_path / "alone.gguf").write_bytes(made.read_bytes())
    request = LoRARequest("a", 1, tmp_path / "adapter")
    assert relative_error(LLM(alone, **EXACT, enable_lora=True).logits(PROMPT, lora_request=request), expected) < 0.06


@pytest.mark.long
def test_a_tower_and_an_mtp_layer_are_said_to_be_left_out(tmp_path):
    folder = write_case(tmp_path / "model", "qwen3-vl-moe")
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.norm.weight": next(iter(tensors.values())).clone()}))
    _, report = write_file(folder, method="rtn")
    assert "mmproj" in report.notes[0] and "MTP" in report.notes[1]


def test_a_model_without_a_tokenizer_takes_token_ids(tmp_path):
    folder = write_tiny(tmp_path / "model", tokenizer=False, num_hidden_layers=1)
    path, report = write_file(folder, method="rtn", calibration=None)
    assert "only token ids" in report.notes[0] and LLM(path, **EXACT).logits(PROMPT).isfinite().all()
