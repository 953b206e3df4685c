"""What the Models tab lists beside whole models, what it may remove, and which GGUF file it marks."""

import asyncio
import shutil
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.download import download_model
from nybble.app.hosting.library import STORED, Library
from nybble.app.hosting.removal import plan_removal
from nybble.app.hosting.remover import Remover
from nybble.app.ui.models import gguf_files, sizes_worker
from nybble.app.ui.models.gguf_files import GgufFile, best_file
from nybble.app.ui.models.listing import read_listing
from nybble.app.ui.models.sizes import Fit, SizeEstimate, SizeQuery
from nybble.app.ui.quantize.jobs import QuantizeJobs
from nybble.app.ui.quantize.settings import JobSettings
from nybble.app.ui.stored import write_record
from nybble.engine.options import EngineOptions
from nybble.errors import RequestError
from nybble.models.checkpoint.hub_cache import CachedRepo
from tests import pooling
from tests.adapters import write_lora
from tests.app.chat.templates import OPENS_THOUGHT
from tests.quant.test_hub import COMMIT, Hub, hub  # noqa: F401
from tests.stores import add_manifest, state_of, write_model
from tests.tiny import EXACT, copy_of, edit_json


def listing_of(home, may_manage=True):
    return read_listing(home.catalog, Library(home.catalog, may_manage), may_manage)


def remove(home, name):
    manager = SimpleNamespace(catalog=home.catalog, withdrawing=lambda _: nullcontext())
    return asyncio.run(Remover(manager, Library(home.catalog, True)).remove(listing_of(home).find(name)))


def estimate_of(path):
    sizes_worker.run([SizeQuery(str(path), EngineOptions(**EXACT))], 0, (answers := []).append)
    return answers[0]


def test_what_is_no_whole_model_is_listed_with_the_reason(home, tiny):
    for name in ("notes", "org/stray", "job.partial", ".hidden"):
        (home.folder / name).mkdir(parents=True)
    (home.folder / "notes" / "todo.txt").touch()
    copy_of(tiny, home.folder / "org" / "whole")
    (home.folder / "page.gguf").write_text("<html>")
    found = {model.name: model for model in listing_of(home).unusable}
    assert {name: model.state for name, model in found.items()} == {
        "page.gguf": "Damaged",
        "notes": "Not a model",
        "org/stray": "Not a model",
    }
    assert "no config.json" in found["notes"].problem and "todo.txt" in found["notes"].problem
    assert not listing_of(home, may_manage=False).unusable
    with pytest.raises(RequestError, match="There is no model"):
        remove(home, "notes")
    assert remove(home, "page.gguf") == len("<html>")


@pytest.mark.parametrize("config", ["{}", '{"port": 80}', "[1]", "// with a comment\n{}"])
def test_a_folder_with_another_programs_config_is_no_model_and_is_not_removed(home, config):
    for name in ("blog", "work/shop"):
        (home.folder / name).mkdir(parents=True)
        (home.folder / name / "config.json").write_text(config)
        with pytest.raises(RequestError, match="There is no model"):
            plan_removal(name, home.folder)
    listing = listing_of(home)
    assert [model.name for model in listing.models] == ["unquantized"]
    assert [(model.name, model.is_model) for model in listing.unusable] == [("blog", False), ("work", False)]
    assert "has no weights" in listing.unusable[0].problem


def test_another_programs_download_with_an_empty_config_is_not_listed_or_removed(home):
    (repo := CachedRepo("org/voice")).record("main", COMMIT)
    repo.snapshot(COMMIT).mkdir(parents=True, exist_ok=True)
    for file_name in ("config.json", "voice.pt"):
        (repo.snapshot(COMMIT) / file_name).write_text("{}")
    listing = listing_of(home)
    assert [model.name for model in (*listing.models, *listing.unusable)] == ["unquantized"]
    with pytest.raises(RequestError, match="There is no model"):
        plan_removal("org/voice", home.folder)


@pytest.mark.parametrize("damage", ["cut", "blob", "config", "tokenizer"])
def test_a_damaged_download_is_seen_and_another_download_repairs_it(home, hub, damage):  # noqa: F811
    snapshot = download_model("org/tiny", False, lambda _: None).folder
    file_name = {"config": "config.json", "tokenizer": "tokenizer.json"}.get(damage, "model.safetensors")
    whole = (blob := (snapshot / file_name).resolve()).read_bytes()
    blob.unlink() if damage == "blob" else blob.write_bytes(whole[: len(whole) // 2])
    if damage == "blob":
        assert [(model.name, model.state) for model in listing_of(home).unusable] == [("org/tiny", "Incomplete")]
    else:
        estimate = estimate_of(listing_of(home).find("org/tiny").path)
        assert estimate.is_damaged, estimate.problem
    download_model("org/tiny", False, lambda _: None)
    assert (snapshot / file_name).read_bytes() == whole and not listing_of(home).unusable


def test_a_model_that_cannot_run_is_not_called_damaged(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "aqlm"})
    assert (estimate := estimate_of(folder)).problem and not estimate.is_damaged


def test_abilities_come_from_the_template_and_the_config(folder, tmp_path):
    assert estimate_of(folder).abilities == ()
    (folder / "chat_template.jinja").write_text(OPENS_THOUGHT)
    assert estimate_of(folder).abilities == ("Tools", "Reasoning")
    pooling.write_modules(pooling.write_model(tmp_path / "bert"), ("Pooling", {"pooling_mode_mean_tokens": True}))
    estimate = estimate_of(tmp_path / "bert")
    assert estimate.abilities == ("Embeddings",) and estimate.is_whole(STORED)


def test_adapters_are_listed_with_their_base_and_can_be_removed(home, tiny):
    base = copy_of(tiny, home.folder / "base")
    write_lora(home.folder / "tuned", base)
    (repo := CachedRepo("org/lora")).record("main", COMMIT)
    shutil.copytree(home.folder / "tuned", repo.snapshot(COMMIT), dirs_exist_ok=True)
    assert [home.library.find(name).stored.base for name in ("tuned", "org/lora")] == [str(base)] * 2
    assert not listing_of(home).missing_bases
    remove(home, "base")
    assert listing_of(home).missing_bases == {"tuned": str(base), "org/lora": str(base)}
    assert remove(home, "tuned") and remove(home, "org/lora")
    assert [model.name for model in listing_of(home).models] == ["unquantized"] and not repo.folder.exists()


def test_nothing_is_removed_outside_our_folders_or_in_ollamas_store(home, tiny, tmp_path, monkeypatch):
    outside, store = copy_of(tiny, tmp_path / "outside" / "model"), home.folder / "host" / "ollama"
    copy_of(tiny, store.parent)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    add_manifest(store, "registry.ollama.ai/library/poet/1b", [write_model(tmp_path / "outside" / "poet.gguf")])
    (home.folder / "linked").symlink_to(outside)
    (home.folder / "through").symlink_to(copy_of(tiny, tmp_path / "outside" / "org" / "model").parent)
    (home.folder / "blob.gguf").symlink_to(max(store.glob("blobs/*"), key=lambda blob: blob.stat().st_size))
    (copy_of(tiny, home.folder / "holder") / "more").symlink_to(outside)
    home.catalog.allow(home.catalog.entry("elsewhere", str(copy_of(tiny, tmp_path / "outside" / "named"))))
    before = state_of(tmp_path / "outside"), state_of(store)
    refusals = {
        "poet:1b": "only reads",
        "host": "only reads",
        "through/model": "a link",
        "elsewhere": "removes no other",
    }
    for name, words in refusals.items():
        with pytest.raises(RequestError, match=words):
            remove(home, name)
    for name in ("linked", "blob.gguf", "holder"):
        remove(home, name)
    assert {path.name for path in home.folder.iterdir()} == {"unquantized", "host", "through"}
    assert (state_of(tmp_path / "outside"), state_of(store)) == before


def test_a_name_in_two_places_removes_only_the_listed_one(home, tiny):
    (repo := CachedRepo("org/model")).record("main", COMMIT)
    copy_of(tiny, repo.snapshot(COMMIT))
    namesake = copy_of(tiny, home.folder / "org" / "model")
    home.catalog.allow(home.catalog.entry("org/model", "org/model"))
    remove(home, "org/model")
    assert namesake.exists() and not repo.folder.exists()


def test_what_the_server_or_a_job_needs_stays(home, tiny):
    for name in ("draft", "source"):
        copy_of(tiny, home.folder / name)
    write_model(home.folder / "unquantized" / "beside.gguf")
    options = replace(home.catalog.first.options, speculative_model=str(home.folder / "draft"))
    home.catalog = Catalog(ModelEntry("first", home.catalog.first.source, options), home.folder)
    home.catalog.claims.append((jobs := QuantizeJobs(home.folder, home.library)).claims)
    write_record(home.folder / ".nybble/quantize/small.json", 1, JobSettings(model="source", method="rtn").model_dump())
    before = state_of(home.folder)
    for name, words in {"first": "was started with", "draft": "was started with", "source": "The job small"}.items():
        with pytest.raises(RequestError, match=words):
            remove(home, name)
    assert state_of(home.folder) == before
    asyncio.run(jobs.discard("small"))
    assert remove(home, "source") and remove(home, "unquantized/beside.gguf")


def test_a_hub_that_serves_only_whole_files_is_not_asked_for_them(hub, tmp_path, monkeypatch):  # noqa: F811
    def ignore_range(handler):
        del handler.headers["Range"]
        serve(handler)

    serve, hub.folder = Hub.do_GET, write_model(tmp_path / "repository" / "tiny-Q8_0.gguf").parent
    monkeypatch.setattr(Hub, "do_GET", ignore_range)
    gguf_files.ask_hub("org/tiny-GGUF", None, (files := []).append)
    assert [(file.name, file.estimate.problem) for file in files] == [("org/tiny-GGUF:Q8_0", gguf_files.NO_HEADERS)]
    assert not list(CachedRepo("org/tiny-GGUF").folder.glob("blobs/*"))


@pytest.mark.parametrize(
    ("billions", "is_on_gpu", "free_gb", "best"),
    [
        (8, True, 24, "Q8_0"),
        (8, True, 7, "Q6_K"),
        (8, True, 4, "Q2_K"),
        (8, True, 2, "Q4_K_M"),  # all must be offloaded
        (8, False, 24, "Q4_K_M"),
        (1, False, 24, "Q8_0"),
        (8, False, 2, None),
    ],
)
def test_the_best_file_is_the_largest_that_fits_and_is_worth_its_size(billions, is_on_gpu, free_gb, best):
    files = []
    for name, bits in {"F16": 16, "Q8_0": 8.5, "Q6_K": 6.6, "Q4_K_M": 4.9, "Q2_K": 3.2}.items():
        size = int(billions * 1e9 * bits / 8)
        beyond = max(size - int(free_gb * 1e9), 0)
        fit = Fit(size, 0) if beyond and not is_on_gpu else Fit(size, 8192, offloaded_bytes=beyond)
        facts = {"num_weights": billions * 10**9, "stored_bytes": size, "context": 8192, "is_on_gpu": is_on_gpu}
        files.append(GgufFile(name, COMMIT, size, SizeEstimate(**facts, fits={STORED: fit})))
    assert getattr(best_file(files), "name", None) == best
    files[0].estimate = None
    assert best_file(files) is None
