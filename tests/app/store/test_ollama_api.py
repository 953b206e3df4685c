"""Ollama's routes that list, switch, pull and delete models."""

import asyncio
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import ollama
import pytest
from huggingface_hub import constants

from nybble import RequestError
from nybble.app.api.errors import ApiError
from nybble.app.api.ollama.cards import show_card, tag_card
from nybble.app.api.ollama.models import OllamaModels
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.engine.options import EngineOptions
from tests.app.serving import running_server, wait_for
from tests.gguf_files import write_gguf
from tests.stores import add_manifest, state_of, write_model

LIBRARY = "registry.ollama.ai/library"
GREEDY = {"temperature": 0, "num_predict": 4}


@pytest.fixture(autouse=True)
def _stored_models(store, model_file, tmp_path):
    add_manifest(store, f"{LIBRARY}/first/latest", [model_file])
    parameters = {"stop": ['"A"', "B"], "temperature": 0.2}
    add_manifest(store, f"{LIBRARY}/poet/1b", [model_file], {"model_type": "1.2B"}, system="Rhyme.", params=parameters)
    add_manifest(store, f"{LIBRARY}/embedder/latest", [write_gguf(tmp_path / "bert.gguf", {}, architecture="neo-bert")])
    write_model(tmp_path / "models" / "own.gguf")


def models_of(tmp_path, may_manage):
    """Its manager has nothing to load or unload with."""
    catalog = Catalog(ModelEntry("first", "first", EngineOptions(), aliases=("alias",)), tmp_path / "models")
    manager = SimpleNamespace(catalog=catalog, entry=catalog.first, entry_named=catalog.find, loaded=list)
    manager.families = lambda: asyncio.sleep(0, {"llama"})
    return OllamaModels(manager, may_manage)


def test_with_no_key_on_the_network_only_the_catalog_is_there_and_nothing_changes(tmp_path):
    models, before = models_of(tmp_path, may_manage=False), state_of(tmp_path)
    assert [model.name for model in asyncio.run(models.listed())] == ["first:latest", "alias:latest", "own.gguf:latest"]
    for work, status in [
        (models.entry_named("poet:1b"), 404),
        (models.start_pull("org/tiny"), 403),
        (models.delete("own.gguf"), 403),
    ]:
        with pytest.raises(RequestError) as refusal:
            asyncio.run(work)
        assert ApiError.of(refusal.value).status == status
    assert asyncio.run(models.entry_in_store("poet:1b")) is None and state_of(tmp_path) == before


def test_a_listed_name_is_never_taken_for_a_short_name_of_another_model(store, model_file, tmp_path):
    add_manifest(store, f"{LIBRARY}/own/latest", [model_file])
    write_model(tmp_path / "models" / "org" / "spare.gguf")
    models, before = models_of(tmp_path, may_manage=True), state_of(tmp_path)
    for name, meant in {"own:latest": "own:latest", "own.gguf": "own.gguf", "spare": "org/spare.gguf"}.items():
        assert asyncio.run(models.entry_named(name)).name == meant
    for name, words in {
        "own:latest": "only reads",
        "own": "only reads",
        "spare": "not found",
        "org": "not found",
    }.items():
        with pytest.raises(RequestError, match=words):
            asyncio.run(models.delete(name))
    assert state_of(tmp_path) == before


def test_a_model_that_ollama_has_removed_is_gone(store, tmp_path):
    models = models_of(tmp_path, may_manage=True)
    assert asyncio.run(models.entry_named("poet:1b")) == asyncio.run(models.entry_in_store("poet:1b"))
    (store / "manifests" / LIBRARY / "poet" / "1b").unlink()
    with pytest.raises(RequestError, match=r"This server has (?!.*poet)"):
        asyncio.run(models.entry_named("poet:1b"))


def test_a_stored_model_is_shown_with_its_modelfile(tmp_path):
    models = models_of(tmp_path, may_manage=True)
    assert [model.name for model in asyncio.run(models.listed())][2:] == ["own.gguf:latest", "poet:1b"]
    poet = asyncio.run(models.find("registry.ollama.ai/library/Poet:1B"))
    details = ollama.ListResponse(models=[tag_card(poet)]).models[0].details
    assert (details.format, details.parameter_size, details.quantization_level) == ("gguf", "1.2B", "F16")
    card = show_card(poet, None, is_verbose=False)
    shown = ollama.ShowResponse(**card)
    assert shown.parameters.split() == ["stop", '"\\"A\\""', "stop", '"B"', "temperature", "0.2"]
    assert (card["system"], shown.modelinfo["llama.context_length"]) == ("Rhyme.", 128)
    tokens = show_card(poet, None, is_verbose=True)["model_info"]["tokenizer.ggml.tokens"]
    assert shown.modelinfo["general.parameter_count"] == 64 * (len(tokens) + 7 * 64 + 3)
    assert shown.modelinfo["tokenizer.ggml.tokens"] == []


@pytest.mark.long
def test_models_are_pulled_switched_unloaded_and_deleted(store, repository, tmp_path, monkeypatch):
    for name, value in {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    name, before = "hf.co/org/tiny-GGUF:Q8_0", state_of(store)
    with (
        running_server("own.gguf", tmp_path, "--no-ui") as server,
        ollama.Client(server.url, trust_env=False) as client,
    ):

        def loaded():
            return [model.model for model in client.ps().models]

        *_, arrived, last = client.pull(name, stream=True)
        assert arrived.completed == arrived.total == (repository / "tiny-Q8_0.gguf").stat().st_size
        assert last.status == "success"
        assert [model.model for model in client.list().models] == ["own.gguf:latest", name, "first:latest", "poet:1b"]
        assert client.show("poet:1b").modelinfo and loaded() == ["own.gguf:latest"]

        assert client.generate("poet:1b", keep_alive=0).done_reason == "unload" and loaded() == ["own.gguf:latest"]
        assert client.generate("own.gguf", "Hi", options=GREEDY, keep_alive="1h").done
        assert timedelta(minutes=30) < client.ps().models[0].expires_at - datetime.now(UTC) <= timedelta(hours=1)
        assert client.generate("own.gguf", keep_alive=0).done_reason == "unload" and loaded() == []

        body = {"model": "poet:1b", "prompt": "Hi"}
        count = server.http.post("/tokenize", json=body).json()["count"]
        completion = server.http.post("/v1/completions", json=body | {"temperature": 0}).json()
        assert (completion["model"], completion["usage"]["prompt_tokens"]) == ("poet:1b", count)
        context = client.generate("poet:1b", "Hi", options=GREEDY).context
        assert server.http.post("/detokenize", json={"tokens": context}).json()["prompt"].startswith("Rhyme.Hi")
        assert client.ps().models[0].expires_at > datetime.now(UTC) + timedelta(days=1)
        assert client.chat("poet:1b", [{"role": "user", "content": "Hi"}], options=GREEDY, keep_alive=0).done
        wait_for(lambda: not loaded())

        assert client.generate("org/tiny-GGUF:q8_0").done_reason == "load" and loaded() == [name]
        for kept, words in (("own.gguf", "was started with"), ("poet:1b", "only reads")):
            with pytest.raises(ollama.ResponseError, match=words):
                client.delete(kept)
        assert client.delete(name).status == "success" and loaded() == []
        assert {model.model for model in client.list().models} == {"own.gguf:latest", "first:latest", "poet:1b"}
        assert not list((tmp_path / "cache").rglob("*.gguf"))
    assert state_of(store) == before
