"""GGUF, MXFP4 and FP8 as the source, and an MTP layer in a file of its own."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from nybble import OptionError
from nybble.models.checkpoint.source import open_source
from nybble.models.tokenization.tokenizer import load_tokenizer
from tests.models.gguf.cases import CASES, write_case
from tests.models.gguf.converting import PROMPT, convert, logits_of
from tests.models.gguf_vocabularies import AWKWARD, byte_level, from_sentencepiece, trained_sentencepiece
from tests.quant import quantizing
from tests.quant.gguf.test_tokenizer import metadata_of
from tests.quant.quantizing import run, tensors_of, write_jsonl
from tests.quant.test_hub import hub  # noqa: F401
from tests.quant.unpacking import unpacked
from tests.stores import add_manifest, write_model
from tests.tiny import copy_of, edit_json, edit_tensors, mean_kl, random_tokens, relative_error, write_tiny

INT8 = {"method": "rtn", "bits": 8, "samples": 1, "seq_len": 32}


@pytest.fixture(scope="module")
def token_ids(tmp_path_factory):
    """Calibration text for a file that has no tokenizer."""
    return write_jsonl(tmp_path_factory.mktemp("text") / "ids.jsonl", [{"input_ids": random_tokens(2048)}])


def in_blocks(converted, type_name):
    """With every matrix that can be rounded by the `gguf` package, and the relative error of the projections."""
    kind, tensors, errors = gguf.GGMLQuantizationType[type_name], {}, []
    for name, values in converted.tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and name.endswith(".weight") and "conv" not in name:
            tensors[name] = gguf.quantize(np.ascontiguousarray(values), kind), type_name
            errors.append(np.linalg.norm(gguf.dequantize(tensors[name][0], kind) - values) / np.linalg.norm(values))
    return converted.changed(tensors=tensors), np.mean(errors)


QUICK = ("llama", "qwen3-next")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in CASES]
)
def test_each_familys_gguf_file_becomes_a_folder_that_computes_the_same(tmp_path, token_ids, name):
    converted, _ = in_blocks(convert(write_case(tmp_path / "original", name))[0], "Q4_0")
    path, out = converted.write(tmp_path / "model.gguf"), tmp_path / "out"
    report = run(path, out, token_ids, **INT8)
    assert mean_kl(logits_of(path), logits_of(out)) < 0.02 and report.divergence.kl.mean < 0.02
    config = json.loads((out / "config.json").read_text())
    assert "gguf" not in json.dumps(config) and config["dtype"] == "bfloat16"
    if report.engines["vllm"] and "tower" in report.engines["vllm"]:
        return
    with torch.no_grad():
        model = unpacked(out, tmp_path / "plain")
        assert relative_error(model(torch.tensor([PROMPT]), use_cache=False).logits[0], logits_of(out)) < 1e-3
    assert config["architectures"] == [type(model).__name__]


@pytest.mark.long
@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss", "muse-glimmer", "qwen3-next"])
def test_a_gguf_file_of_floats_holds_just_the_sources_values(tmp_path, token_ids, name):
    converted, _ = in_blocks(
        convert(write_case(tmp_path / "original", name, attention_bias=name == "gpt-oss"))[0], "Q4_0"
    )
    path, out = converted.write(tmp_path / "model.gguf"), tmp_path / "out.gguf"
    run(path, out, token_ids, gguf_type="F32", samples=1, seq_len=32)
    assert relative_error(logits_of(out), logits_of(path)) < 1e-4


@pytest.mark.parametrize("type_name", ["Q4_0", "Q8_0", "MXFP4"])
def test_what_was_lost_is_said_at_the_start_in_the_report_and_on_the_card(tmp_path, token_ids, caplog, type_name):
    converted, error = in_blocks(convert(write_case(tmp_path / "original", "mistral"))[0], type_name)
    at_start = []
    path, out = converted.write(tmp_path / "model.gguf"), tmp_path / "out"
    report = run(path, out, token_ids, on_progress=lambda _: at_start.append(caplog.text), **INT8)
    loss = report.source_loss
    assert f"in {type_name}" in loss and all(loss in text for text in (at_start[0], (out / "README.md").read_text()))
    assert float(re.search(r"about ([\d.]+)%", loss)[1]) / 100 == pytest.approx(error, rel=0.2)
    assert ("no more accurate" in at_start[0]) == (report.size.num_bytes > path.stat().st_size)


@pytest.mark.long
def test_best_on_a_gguf_file_beats_rtn_in_either_kind_of_output(tmp_path, token_ids):
    converted, _ = in_blocks(convert(write_case(tmp_path / "original", "mistral"))[0], "Q8_0")
    path = converted.write(tmp_path / "model.gguf")
    for ending in ("", ".gguf"):
        best, rtn = (run(path, tmp_path / f"{method}{ending}", token_ids, method=method) for method in ("best", "rtn"))
        assert best.divergence.kl.mean < rtn.divergence.kl.mean and "Q8_0" in best.source_loss


@pytest.mark.parametrize("vocabulary", ["bytes", "sentencepiece"])
def test_the_tokenizer_of_a_gguf_file_is_saved(tmp_path, vocabulary):
    metadata = byte_level(add_bos_token=True) if vocabulary == "bytes" else from_sentencepiece(trained_sentencepiece())
    size = len(metadata["tokenizer.ggml.tokens"])
    converted = convert(write_case(tmp_path / "original", "mistral", vocab_size=size))[0]
    general = metadata | {"general.license": "apache-2.0", "general.sampling.temp": 0.5}
    report = run(path := converted.write(tmp_path / "model.gguf", general), out := tmp_path / "out", **INT8)
    theirs, source = transformers.AutoTokenizer.from_pretrained(out), load_tokenizer(open_source(path), False)
    for text in (*AWKWARD, "a<s>b</s> c"):
        assert theirs.encode(text) == load_tokenizer(open_source(out), False).encode(text) == source.encode(text)
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert generation.temperature == 0.5 and generation.do_sample and theirs.eos_token_id in generation.eos_token_id
    assert report.source_loss is None and "license: apache-2.0" in (out / "README.md").read_text()


def test_a_tokenizer_that_transformers_would_replace_is_refused(tmp_path):
    metadata = from_sentencepiece(trained_sentencepiece())
    converted = convert(write_case(tmp_path / "original", "qwen2", vocab_size=len(metadata["tokenizer.ggml.tokens"])))[
        0
    ]
    with pytest.raises(OptionError, match=r"not the usual one of qwen2 .* ends in \.gguf"):
        run(converted.write(tmp_path / "model.gguf", metadata), tmp_path / "out", **INT8)


def test_a_model_of_ollamas_brings_its_modelfile(tmp_path, monkeypatch):
    system = "Say {{ 'hi' }} %} and \\n \"é\" 🦙\n"
    layers = {"system": system, "messages": [{"role": "user", "content": "Once"}], "license": "Terms"}
    layers["params"] = {"temperature": 0.25, "stop": ["END"], "presence_penalty": 1.5}
    files = [write_model(tmp_path / "model.gguf")]
    add_manifest(tmp_path, "registry.ollama.ai/library/tiny/v1", files, {"parser": "qwen3-coder"}, **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    report = run("tiny:v1", out := tmp_path / "out", **INT8)
    render = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template
    question = {"role": "user", "content": "?"}
    assert render([question], tokenize=False) == f"{system}Once?"
    assert render([{"role": "system", "content": "Own"}, question], tokenize=False) == "OwnOnce?"
    generation = json.loads((out / "generation_config.json").read_text())
    assert (generation["temperature"], generation["stop_strings"]) == (0.25, ["END"])
    assert report.base == "tiny:v1" and (out / "LICENSE").read_text() == "Terms"
    assert any("left out: presence_penalty" in note for note in report.notes)
    assert tensors_of(out)["model.embed_tokens.weight"].dtype == torch.float16
    report = run("tiny:v1", tmp_path / "new" / "out.gguf", method="rtn", samples=1, seq_len=32)
    assert any("Only the Modelfile has the source's SYSTEM, MESSAGE" in note for note in report.notes)
    [modelfile] = (tmp_path / "new").glob("*Modelfile*")
    lines = f'SYSTEM """{system}"""', 'MESSAGE user "Once"', "temperature 0.25", "presence_penalty 1.5", 'stop "END"'
    assert all(line in modelfile.read_text() for line in (*lines, 'PARSER "qwen3-coder"'))


def test_llama_3s_rope_scaling_keeps_its_form(tmp_path, token_ids):
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    settings = {"rope_parameters": dict(rope), "max_position_embeddings": 16384, "num_hidden_layers": 1}
    converted = convert(write_tiny(tmp_path / "original", tokenizer=False, **settings))[0]
    run(path := converted.write(tmp_path / "model.gguf"), out := tmp_path / "out", token_ids, **INT8)
    assert json.loads((out / "config.json").read_text())["rope_parameters"] == rope
    run(path, tmp_path / "out.gguf", token_ids, gguf_type="F16", samples=1, seq_len=32)
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    assert np.allclose(written["rope_freqs.weight"], converted.tensors["rope_freqs.weight"], rtol=1e-5)


def test_a_gguf_sources_own_keys_are_kept_and_an_mmproj_file_of_anothers_is_no_obstacle(tmp_path):
    own = {"general.name": "Tiny Coder", "general.sampling.penalty_last_n": 32, "tokenizer.ggml.fim_pre_token_id": 7}
    vocabulary = byte_level()
    original = write_case(tmp_path / "original", "mistral", vocab_size=len(vocabulary["tokenizer.ggml.tokens"]))
    path = convert(original)[0].write(tmp_path / "coder-F32.gguf", vocabulary | own)
    for name in ("other-Q8_0.gguf", "mmproj-F16.gguf"):
        (tmp_path / name).touch()
    report = run(path, out := tmp_path / "out.GGUF", method="rtn", samples=1, seq_len=32)
    assert own.items() <= metadata_of(out).items() and any("only text" in note for note in report.notes)


@pytest.mark.long
def test_a_repositorys_gguf_file_is_downloaded_only_after_the_checks(hub, tmp_path):  # noqa: F811
    def downloads():
        return {name for method, name, span in hub.seen if (method, span) == ("GET", None) and name != "listing"}

    hub.folder = tmp_path / "repository"
    hub.folder.mkdir()
    write_model(hub.folder / "tiny-Q8_0.gguf", weight_type="Q8_0", split_max_tensors=6)
    write_model(hub.folder / "tiny-Q4_0.gguf", weight_type="Q4_0")
    name, out = "org/tiny-GGUF:q8_0", tmp_path / "my out"
    with pytest.raises(OptionError, match="loads no quantized embedding"):
        run(name, out, for_engine="vllm", head_bits=8)
    assert not downloads()
    report = run(name, out, calibration=None, samples=8, seq_len=32, for_engine="vllm")
    assert downloads() == {f"tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)}
    assert report.base == "org/tiny-GGUF:Q8_0" and "Q8_0" in report.source_loss and "model wrote" in report.text
    assert "base_model: org/tiny-GGUF\n" in (out / "README.md").read_text()
    hub.seen.clear()
    assert run(name, tmp_path / "out.gguf", method="rtn", samples=1, seq_len=32).divergence.kl.mean < 0.05
    assert not hub.seen


@pytest.mark.long
def test_gpt_oss_in_mxfp4_is_a_source(tmp_path):
    original = quantizing.write_case(tmp_path / "original", "gpt-oss")
    run(original, source := tmp_path / "source", format="mxfp4", method="rtn", samples=1)
    report = run(source, out := tmp_path / "out", bits=8, samples=2)
    assert mean_kl(logits_of(source), logits_of(out)) < 0.02 and "experts are MXFP4" in report.source_loss
    assert run(source, tmp_path / "out.gguf", method="rtn", samples=1).source_loss == report.source_loss
    with pytest.raises(OptionError, match=r"MXFP4 already.* Serve it as it is"):
        run(source, tmp_path / "copy", for_engine="vllm")


@pytest.mark.long
def test_an_fp8_source_and_its_mtp_layer_are_read_as_floats(folder, tmp_path):
    def to_fp8(tensors):
        tensors["mtp.fc.weight"] = fusing.clone()
        for name in [name for name in tensors if name.endswith(("_proj.weight", "fc.weight"))]:
            scale = tensors[name].abs().max() / 448
            tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scale).to(torch.float8_e4m3fn), scale

    fusing = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    edit_tensors(folder, to_fp8)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    best, rtn = (run(folder, tmp_path / method, method=method) for method in ("best", "rtn"))
    assert best.divergence.kl.mean < rtn.divergence.kl.mean and re.search(r"FP8.* about 2\.\d%", best.source_loss)
    mtp = {name: tensor for name, tensor in tensors_of(tmp_path / "best").items() if name.startswith("mtp.")}
    assert mtp.keys() == {"mtp.fc.weight"} and relative_error(mtp["mtp.fc.weight"].float(), fusing) < 0.04


@pytest.mark.parametrize("file_name", ["mtp.safetensors", "model_mtp.safetensors"])
def test_an_mtp_layer_in_a_file_of_its_own_reaches_the_output(tiny, tmp_path, file_name):
    source, mtp = copy_of(tiny, tmp_path / "source"), {"mtp.fc.weight": torch.ones(64, 128)}
    save_file(mtp, source / file_name)
    run(source, out := tmp_path / "out", method="rtn", samples=1, max_shard_size=50_000)
    assert torch.equal(tensors_of(out)["mtp.fc.weight"], mtp["mtp.fc.weight"])
    assert "mtp.fc.weight" in json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert "mtp" in str(json.loads((out / "config.json").read_text())["quantization_config"]["ignore"])
