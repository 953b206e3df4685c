"""A model's own MTP layer drafts unless told not to, and never keeps the model from loading or fitting."""

import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble import LLM, CheckpointError, OptionError
from nybble.app.hosting.download import download_model
from nybble.app.inspection import inspect_model
from nybble.app.ui.models import sizes_worker
from nybble.app.ui.models.sizes import SizeQuery
from nybble.engine import loading
from nybble.engine.options import EngineOptions
from tests.app.serving import running_server
from tests.heads.test_heads import HOT, PROMPTS
from tests.quant.test_hub import hub, stop  # noqa: F401
from tests.tiny import EXACT, copy_of, edit_tensors, tokens_of

NAME = "glm4-moe-lite"


def drafts_of(folder, **options):
    return LLM(folder, **EXACT | options).stats()["speculative_model"]


def test_it_is_on_by_default_and_none_turns_it_off(with_mtp, tiny):
    folder, _ = with_mtp(NAME)
    default, plain = LLM(folder, **EXACT), LLM(folder, **EXACT, speculative_model="None")
    assert tokens_of(default.generate(PROMPTS, HOT)) == tokens_of(plain.generate(PROMPTS, HOT))
    assert default.stats()["num_accepted_tokens"] > 0 == plain.stats()["num_draft_tokens"]
    facts = inspect_model(str(folder), EngineOptions(**EXACT))
    assert facts["weight_bytes"] == default.stats()["weight_bytes"] > plain.stats()["weight_bytes"]
    assert (facts["speculative_model"], drafts_of(tiny), drafts_of(folder, speculative_model=folder)) == (
        "mtp",
        "none",
        "mtp",
    )
    with pytest.raises(OptionError, match="needs --speculative-model"):
        LLM(folder, speculative_model="none", num_speculative_tokens=2)


def test_it_gives_way_to_the_context(with_mtp, caplog):
    folder, _ = with_mtp(NAME)
    one_context = (
        256 * inspect_model(str(folder), EngineOptions(**EXACT, speculative_model="none"))["kv_cache_bytes_per_token"]
    )
    with caplog.at_level(logging.INFO):
        stats = LLM(folder, **EXACT, kv_cache_memory=one_context).stats()
    assert (stats["speculative_model"], stats["max_model_len"]) == ("none", 256)
    assert "MTP layer is left out" in caplog.text
    assert drafts_of(folder, kv_cache_memory=one_context, max_model_len=128) == "mtp"
    assert drafts_of(folder, kv_cache_memory=one_context // 16) == "none"  # one block, and none with the head


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: tensors.pop("model.layers.2.eh_proj.weight"),  # seen in the headers
        lambda tensors: tensors["model.layers.2.enorm.weight"].fill_(torch.nan),  # seen only when it is read
    ],
)
def test_a_damaged_one_is_left_out_unless_it_was_asked_for(with_mtp, tmp_path, caplog, damage):
    edit_tensors(folder := copy_of(with_mtp(NAME)[0], tmp_path), damage)
    assert drafts_of(folder) == "none" and "MTP layer" in caplog.text and "model.layers.2." in caplog.text
    with pytest.raises(CheckpointError, match=r"model\.layers\.2\."):
        LLM(folder, **EXACT, speculative_model="mtp")


@pytest.mark.long
@pytest.mark.parametrize("file_name", ["model_mtp.safetensors", "model_extra_tensors.safetensors"])
def test_it_may_be_in_a_file_beside_the_model(with_mtp, tmp_path, hub, drafts, caplog, file_name):  # noqa: F811
    whole, oracle = with_mtp("qwen3.5")
    folder, tensors = copy_of(whole, tmp_path / "with-file"), load_file(whole / "model.safetensors")
    save_file({name: value for name, value in tensors.items() if "mtp." not in name}, folder / "model.safetensors")
    assert drafts_of(folder) == "none"
    save_file({name: value for name, value in tensors.items() if "mtp." in name}, folder / file_name)
    hub.folder = folder
    download_model("org/tiny", False, lambda progress: None)
    stop(hub)
    LLM("org/tiny", **EXACT).generate(PROMPTS, HOT)
    drafts.check(oracle)
    (folder / file_name).write_bytes((folder / file_name).read_bytes()[:-9])
    assert drafts_of(folder) == "none" and f"{file_name} of {folder} is truncated" in caplog.text
    with pytest.raises(CheckpointError, match="is truncated"):
        LLM(folder, **EXACT, speculative_model="mtp")


@pytest.mark.long
def test_a_server_drafts_with_it(with_mtp, tmp_path):
    folder, _ = with_mtp("qwen3.5")
    [expected] = LLM(folder, **EXACT, speculative_model="none").generate(PROMPTS[1], HOT)
    body = {"prompt": PROMPTS[1], "temperature": 4, "seed": 1, "max_tokens": 14, "ignore_eos": True}
    with running_server(folder, tmp_path) as server:
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
        assert (choice["text"], server.stats()["speculative_model"]) == (expected.outputs[0].text, "mtp")


def test_the_web_ui_counts_it_in_a_models_size(with_mtp):
    folder, estimates = with_mtp(NAME)[0], []
    sizes_worker.run([SizeQuery(str(folder), EngineOptions(**EXACT))], 0, estimates.append)
    for method in (None, "int4"):
        stats = LLM(folder, **EXACT, quantization=method).stats()
        fit = estimates[0].fits[method or sizes_worker.STORED]
        assert (stats["speculative_model"], stats["weight_bytes"]) == ("mtp", fit.weight_bytes)


@pytest.mark.long
def test_it_is_left_out_if_a_profile_run_finds_no_room_for_it(with_mtp, monkeypatch, caplog):
    def peak_bytes(prepare, work, device):
        work(runner := prepare())
        return 2**50 if len(runner.forwards) > 1 else 2**20

    monkeypatch.setattr(loading, "is_profiled", lambda device: True)
    monkeypatch.setattr(loading, "peak_bytes", peak_bytes)
    assert drafts_of(with_mtp(NAME)[0]) == "none" and "Starting again without" in caplog.text
