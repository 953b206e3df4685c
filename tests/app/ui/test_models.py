"""What is on disk, what fits, and downloads."""

import asyncio
import json
import re
import shutil
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
import transformers
from huggingface_hub import constants

from nybble import LLM, CheckpointError
from nybble.app.hosting.download import download_model
from nybble.app.hosting.library import Library
from nybble.app.ui.models import sizes_worker, view
from nybble.app.ui.models.downloads import Downloads
from nybble.app.ui.models.sizes import AUTOMATIC, Fit, SizeQuery
from nybble.app.ui.models.suggestions import SHAPE, SUGGESTIONS, Suggestion
from nybble.engine.machine import Memory
from nybble.engine.options import EngineOptions
from nybble.errors import RequestError
from nybble.models.checkpoint.hub_cache import CachedRepo, hub_name_in
from tests.models.configs import CONFIGS, write_family
from tests.quant.test_adapter import write_adapter
from tests.quant.test_hub import COMMIT, hub  # noqa: F401
from tests.tiny import EXACT, copy_of, edit_json, load_oracle, write_tiny

OPTIONS = EngineOptions(**EXACT)
QUANTIZED = {"quantization_config": {"quant_method": "gptq"}}


def estimated(*queries):
    answers = []
    sizes_worker.run(queries, 0, answers.append)
    return answers


def cached_copy(model):
    repo = CachedRepo("org/model")
    snapshot = copy_of(model, repo.snapshot(COMMIT))
    repo.record("main", COMMIT)
    return snapshot


def downloaded(name):
    events = []
    download_model(name, False, events.append)
    return events


def test_the_size_estimator_says_what_loading_then_gives(tiny):
    options = {**EXACT, "num_blocks": 5}
    [estimate] = estimated(SizeQuery(str(tiny), EngineOptions(**options)))
    assert estimate.num_weights == sum(weight.numel() for weight in load_oracle(tiny).parameters() if weight.ndim == 2)
    for precision, quantization in (("stored", None), ("int4", "int4")):
        stats, fit = LLM(tiny, quantization=quantization, **options).stats(), estimate.fits[precision]
        assert (fit.weight_bytes, fit.context) == (stats["weight_bytes"], 80)


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_the_size_estimator_sizes_every_family(tmp_path, family):
    [estimate] = estimated(SizeQuery(str(write_family(tmp_path, family)), OPTIONS))
    assert estimate.num_weights == pytest.approx(load_oracle(tmp_path).num_parameters(), rel=0.05)
    stats = LLM(tmp_path, quantization="int4", **EXACT).stats()
    assert estimate.fits["int4"] == Fit(stats["weight_bytes"], stats["max_model_len"])


def test_a_context_that_is_cut_short_is_not_called_the_full_one(tmp_path):
    [estimate] = estimated(SizeQuery(str(write_family(tmp_path, "qwen4", indexer_budget=64)), OPTIONS))
    row = str(view.suggested_row(SUGGESTIONS[0], estimate, AUTOMATIC, is_best=False))
    assert "a context of 67 tokens. Beyond 67 tokens this model needs sparse attention" in row


def test_the_size_estimator_counts_a_draft_model_with_any_target(tiny, tmp_path):
    drafting, recurrent = EngineOptions(**EXACT, speculative_model=str(tiny)), write_family(tmp_path, "qwen3.5")
    cases = (tiny, OPTIONS), (tiny, drafting), (recurrent, drafting)
    alone, both, hybrid = estimated(*(SizeQuery(str(folder), options) for folder, options in cases))
    assert both.fits["int4"].weight_bytes == 2 * alone.fits["int4"].weight_bytes
    assert hybrid.fits["int4"].weight_bytes > alone.fits["int4"].weight_bytes and not hybrid.problem


@pytest.mark.parametrize(("family", "is_tied"), [("llama", True), ("qwen3", False)])
def test_an_outline_is_sized_like_the_checkpoint(tmp_path, family, is_tied):
    write_tiny(tmp_path, family, dtype=torch.bfloat16, tokenizer=False, head_dim=32, tie_word_embeddings=is_tied)
    config = json.loads((tmp_path / "config.json").read_text())
    suggestion = Suggestion("org/model", "", 0, config, tuple(config[key] for key in SHAPE))
    real, outlined = estimated(SizeQuery(str(tmp_path), OPTIONS), SizeQuery("org/model", OPTIONS, suggestion))
    assert real.fits and outlined.fits == real.fits


@pytest.mark.parametrize("suggestion", SUGGESTIONS, ids=lambda suggestion: suggestion.name)
def test_a_suggestion_has_as_many_weights_as_its_name_says(suggestion):
    """What its files have beyond that is a vision tower and a draft head."""
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**suggestion.config)
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    number, unit = re.search(r"-([\d.]+)([MB])", suggestion.name).groups()
    assert count == pytest.approx(float(number) * {"M": 1e6, "B": 1e9}[unit], rel=0.065)
    assert 0.999 * count < suggestion.num_weights < min(1.25 * count, count + 1.4e9)


@pytest.mark.parametrize(
    ("free_gb", "precision", "verdict", "best"),
    [(8, "int8", "Fits as 8-bit", 1), (3, "int4", "Fits as 4-bit", 1), (1, "int4", "Too large as 4-bit", 0)],
)
def test_less_memory_means_fewer_bits_or_a_smaller_model(monkeypatch, free_gb, precision, verdict, best):
    monkeypatch.setattr(sizes_worker, "device_memory", lambda _: Memory(10**11, int(free_gb * 1e9)))
    pair, options = SUGGESTIONS[0:3:2], EngineOptions(backend="reference", threads=1)
    estimate = estimated(*(SizeQuery(suggestion.name, options, suggestion) for suggestion in pair))
    assert estimate[1].precision_for(AUTOMATIC) == precision
    assert verdict in view.suggested_row(pair[1], estimate[1], AUTOMATIC, is_best=False)
    assert (
        view.best_of([(suggestion.name, known) for suggestion, known in zip(pair, estimate, strict=True)])
        == pair[best].name
    )


def test_a_download_reports_its_bytes_and_then_loads_with_no_network(home, hub, folder, tiny):  # noqa: F811
    (folder / "model.safetensors").unlink()
    load_oracle(tiny).save_pretrained(folder, max_shard_size="200KB")
    total, events = sum(file.stat().st_size for file in folder.glob("*.safetensors")), downloaded("org/tiny")
    arrived = [num_bytes for num_bytes, _ in events]
    assert arrived == sorted(arrived) and len(set(arrived)) > 2
    assert events[0] == (0, total) and arrived[-1] == total
    hub.seen.clear()
    assert LLM(home.library.find("org/tiny").entry.source, **EXACT).generate("Hi") and not hub.seen

    assert [model.name for model in Library(home.catalog, shows_hub_cache=False).models()] == ["unquantized"]
    next(home.library.find("org/tiny").folder.glob("*.safetensors")).unlink()
    assert [model.name for model in home.library.models()] == ["unquantized"]


def test_a_download_brings_an_adapter_that_lies_beside_the_model(home, hub, folder, tiny):  # noqa: F811
    write_adapter(folder)
    events = downloaded("org/tiny")
    files = ("model.safetensors", "adapter_model.safetensors", "adapter_config.json")
    total = sum((folder / name).stat().st_size for name in files)
    assert events[-1] == (total, total)
    hub.seen.clear()
    logits = LLM(home.library.find("org/tiny").entry.source, **EXACT).logits([5, 6])
    assert not hub.seen
    assert torch.equal(logits, LLM(folder, **EXACT).logits([5, 6]))
    assert not torch.allclose(logits, LLM(tiny, **EXACT).logits([5, 6]))


@pytest.mark.parametrize("message", ["does not support", "whose disk has 1.0 kB free"])
def test_what_could_not_run_or_be_stored_is_refused_before_its_weights(home, hub, folder, monkeypatch, message):  # noqa: F811
    if "support" in message:
        edit_json(folder / "config.json", model_type="mamba")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(CheckpointError, match=message):
        downloaded("org/tiny")
    assert ("GET", "model.safetensors", None) not in hub.seen
    assert [model.name for model in home.library.models()] == ["unquantized"]


def test_no_typed_name_becomes_a_path(home, tiny, tmp_path, monkeypatch):
    outside = copy_of(tiny, tmp_path / "elsewhere" / "model")
    monkeypatch.chdir(tmp_path)

    async def start(name):
        Downloads(OPTIONS, None).start(name)

    for name in (str(outside), "elsewhere/model", "../elsewhere/model", "a/b/c", "~", "", None):
        with pytest.raises(RequestError, match=r"There is no model|Choose a model"):
            home.library.find(name)
        with pytest.raises(RequestError, match="name on Hugging Face"):
            asyncio.run(start(name))
    assert hub_name_in(f" {constants.ENDPOINT}/org/model/tree/main ") == "org/model"


@pytest.mark.parametrize(
    ("config", "is_listed"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, True),
        ({"architectures": ["Gemma3ForConditionalGeneration"]}, True),
        ({"architectures": None}, True),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, False),
        ({"architectures": ["BertModel"]}, False),
    ],
)
def test_the_hub_cache_lists_what_writes_text(home, tiny, config, is_listed):
    edit_json(cached_copy(tiny) / "config.json", **config)
    assert len(home.library.models()) == 1 + is_listed


def test_a_cached_model_is_listed_once_all_that_loads_it_is_there(home, tiny):
    snapshot = cached_copy(tiny)
    (snapshot / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert len(home.library.models()) == 2
    (snapshot / "adapter_config.json").write_text("{}")
    assert len(home.library.models()) == 1
    (snapshot / "adapter_model.safetensors").touch()
    assert len(home.library.models()) == 2
    for path in list(snapshot.glob("model.*")):
        path.unlink()
    assert home.library.find("org/model").stored.base == ""  # what is left is an adapter


@pytest.mark.parametrize(("first", "other"), [("vllm", "vllm"), ("auto", "auto"), ("a/folder", "auto")])
def test_another_model_does_not_get_the_first_ones_generation_config(home, first, other):
    home.catalog.first = replace(home.catalog.first, options=replace(OPTIONS, generation_config=first))
    assert home.catalog.entry("b", "b").options.generation_config == other


def test_a_model_with_no_chat_template_says_so(home):
    def row():
        [estimate] = estimated(SizeQuery(str(home.folder / "unquantized"), OPTIONS))
        return view.local_row(home.library.find("unquantized"), estimate, AUTOMATIC, view.Standing())

    assert "cannot chat" not in row()
    (home.folder / "unquantized" / "chat_template.jinja").unlink()
    assert "cannot chat" in row()
    (home.folder / "unquantized" / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    assert "cannot chat" not in row()


@pytest.mark.parametrize("level", [QUANTIZED, {"text_config": QUANTIZED}])
def test_a_quantized_model_is_not_quantized_again(home, level):
    edit_json(home.folder / "unquantized" / "config.json", **level)
    with pytest.raises(RequestError, match="already quantized"):
        home.library.find("unquantized").at("int4")
