"""A model's own MTP layer drafts unless told not to, and never keeps the model from loading or fitting."""

import logging

import pytest
import torch

from nybble import LLM, CheckpointError, OptionError
from nybble.app.inspection import inspect_model
from nybble.engine import loading
from nybble.engine.options import EngineOptions
from tests.heads.test_heads import HOT, PROMPTS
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
def test_it_is_left_out_if_a_profile_run_finds_no_room_for_it(with_mtp, monkeypatch, caplog):
    def peak_bytes(prepare, work, device):
        work(runner := prepare())
        return 2**50 if len(runner.forwards) > 1 else 2**20

    monkeypatch.setattr(loading, "is_profiled", lambda device: True)
    monkeypatch.setattr(loading, "peak_bytes", peak_bytes)
    assert drafts_of(with_mtp(NAME)[0]) == "none" and "Starting again without" in caplog.text
