"""Models in Ollama's store."""

import errno
import json
import os

import pytest
import torch

from nybble import LLM, CheckpointError
from nybble.app.hosting.fingerprint import content_digest, file_stamps
from nybble.app.hosting.inventory import list_models
from nybble.models.checkpoint import ollama
from nybble.models.checkpoint.ollama import Modelfile
from nybble.models.checkpoint.source import open_source
from tests.stores import LAYER, add_blob, add_manifest, state_of, write_model
from tests.tiny import EXACT

TINY = "registry.ollama.ai/library/tiny/latest"


def blob_of(store, manifest, index):
    return store / "blobs" / json.loads(manifest.read_text())["layers"][index]["digest"].replace(":", "-")


def edit_layer(manifest, index, **changes):
    content = json.loads(manifest.read_text())
    content["layers"][index] |= changes
    manifest.write_text(json.dumps(content))


def test_a_model_runs_in_place_and_the_store_stays_as_it_was(store, tmp_path, model_file):
    write_model(tmp_path / "split.gguf", split_max_tensors=6)
    add_manifest(store, TINY, [model_file], projector=b"GGUF", license="Free.")
    add_manifest(store, "registry.ollama.ai/library/tiny/split", sorted(tmp_path.glob("split-*")))
    before, expected = state_of(store), LLM(model_file, **EXACT).logits([5, 6])
    for name in ("tiny", "tiny:split"):
        assert torch.equal(LLM(name, **EXACT).logits([5, 6]), expected)
    assert state_of(store) == before and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((typed, "tiny:latest") for typed in ("tiny", "TINY:Latest", "library/tiny", "ollama.com/library/tiny")),
        ("https://registry.ollama.ai/library/tiny:latest", "tiny:latest"),
        ("tiny:1.5b-q4_k_m", "tiny:1.5b-q4_K_M"),
        ("someone/tiny", "someone/tiny:latest"),
        ("hf.co/org/tiny-gguf:q8_0", "hf.co/org/tiny-GGUF:Q8_0"),
        ("box.lan:5000/team/tiny:v1", "box.lan:5000/team/tiny:v1"),
    ],
)
def test_names_are_matched_as_ollama_matches_them(store, model_file, typed, name):
    places = (TINY, "registry.ollama.ai/library/tiny/1.5b-q4_K_M", "registry.ollama.ai/someone/tiny/latest")
    for place in (*places, "hf.co/org/tiny-GGUF/Q8_0", "box.lan:5000/team/tiny/v1"):
        add_manifest(store, place, [model_file], system=place)
    source = open_source(typed)
    assert source.name == name and source.modelfile.system.endswith(name.replace(":", "/").rpartition("5000")[2])


def test_the_other_layers_are_the_modelfile(store, model_file):
    parameters, messages = {"stop": ["</s>"], "temperature": 0.5}, [{"role": "user", "content": "Grüß dich"}]
    layers = {"template": "{{ .Prompt }}", "system": "Sei höflich.", "license": "Free."}
    add_manifest(store, TINY, [model_file], {"renderer": "qwen3"}, params=parameters, messages=messages, **layers)
    expected = Modelfile(renderer="qwen3", parameters=parameters, messages=messages, **layers)
    assert open_source("tiny").modelfile == expected
    add_manifest(store, TINY, [model_file])
    assert open_source("tiny").modelfile == Modelfile()
    assert open_source(model_file).modelfile is None


def test_the_newer_layout_comes_first_and_its_gguf_manifest_is_chosen(store, model_file):
    add_manifest(store, TINY, [model_file], system="old")
    path = add_manifest(store, "ollama.com/library/tiny/latest", [model_file], top="manifests-v2", system="new")
    assert open_source("tiny").modelfile.system == "new"
    absent = {"digest": "sha256:" + "0" * 64}
    children = [
        absent | {"runner": "mlx", "format": "safetensors"},
        absent | {"runner": "llamacpp", "format": "gguf"},
        add_blob(store, path.read_bytes(), "manifest") | {"runner": "ggml", "format": "gguf"},
    ]
    path.write_text(json.dumps({"manifests": children}))
    assert open_source("tiny").modelfile.system == "new"
    assert [model.name for model in list_models(None)] == ["tiny:latest"]


def test_without_the_variable_both_default_stores_are_read(tmp_path, model_file, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "DEFAULT_STORES", (ollama.DEFAULT_STORES[0], str(tmp_path / "service")))
    add_manifest(tmp_path / ".ollama" / "models", TINY, [model_file], system="mine")
    for place in (TINY, "registry.ollama.ai/library/other/latest"):
        add_manifest(tmp_path / "service", place, [model_file], system="the service's")
    assert [open_source(name).modelfile.system for name in ("tiny", "other")] == ["mine", "the service's"]


def test_a_name_that_was_served_from_the_hub_stays_the_hubs(store, hub, model_file):
    open_source("org/tiny")
    add_manifest(store, "registry.ollama.ai/org/tiny/latest", [model_file])
    assert open_source("org/tiny").gguf_name is None and open_source("org/tiny:latest").modelfile


@pytest.mark.parametrize("name", ["tiny:7b", "tiny", "other", "someone/other:7b"])
def test_an_unknown_name_says_what_the_store_has(store, model_file, name):
    add_manifest(store, "registry.ollama.ai/library/tiny/1b", [model_file])
    with pytest.raises(CheckpointError, match=r"Ollama's store has tiny:1b\.$"):
        open_source(name)


def test_with_no_store_the_error_says_where_it_looked(store):
    with pytest.raises(CheckpointError, match=f"ollama pull.*no models in {store}. OLLAMA_MODELS"):
        open_source("tiny:1b")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda store, path: path.write_text(path.read_text()[:50]), "manifest is not valid JSON"),
        (lambda store, path: path.write_text("[" * 100_000), "manifest is not valid JSON"),
        (lambda store, path: path.write_text("[1]"), "manifest is not a JSON object"),
        (lambda store, path: path.write_text('{"layers": [1]}'), "does not list layers"),
        (lambda store, path: path.write_text("{}"), "names no weights"),
        (lambda store, path: os.truncate(path, 2**25), "the limit is"),
        (lambda store, path: blob_of(store, path, 0).unlink(), "its weights, .*sha256-.* is missing"),
        (lambda store, path: os.truncate(blob_of(store, path, 0), 99), "has only 99 of"),
        (lambda store, path: blob_of(store, path, 1).unlink(), "its params, .* is missing"),
        (lambda store, path: blob_of(store, path, 1).write_text("x" * 99), "params is not valid JSON"),
        (lambda store, path: edit_layer(path, 0, digest="sha256:../../model.gguf"), "as the digest of its weights"),
        (lambda store, path: edit_layer(path, 1, digest=None), "as the digest of its params"),
        (lambda store, path: [edit_layer(path, at, mediaType=LAYER + "adapter") for at in (0, 1)], "several LoRA"),
        (lambda store, path: edit_layer(path, 0, mediaType=LAYER + "tensor"), "stored as safetensors"),
        (lambda store, path: edit_layer(path, 1, mediaType=LAYER + "steering"), "unknown type 'steering'"),
        (lambda store, path: add_manifest(store, TINY, [], {"remote_host": "https://ollama.com"}), "a cloud model"),
    ],
)
def test_what_cannot_be_served_is_refused_and_left_out_of_the_list(store, model_file, damage, message):
    damage(store, add_manifest(store, TINY, [model_file], params={"top_k": 1}))
    with pytest.raises(CheckpointError, match=f"Ollama's tiny:latest .*{message}") as refusal:
        open_source("tiny")
    skipped = []
    assert not list_models(None, on_skipped=skipped.append) and skipped == [str(refusal.value)]


@pytest.mark.parametrize(("function", "place"), [("os.scandir", "manifests"), ("io.open", "blobs")])
def test_a_store_that_may_not_be_read_says_how_to_get_access(store, model_file, monkeypatch, function, place):
    add_manifest(store, TINY, [model_file])
    module, name = function.split(".")
    real = getattr(__import__(module), name)

    def guarded(path, *arguments, **keywords):  # file modes do not stop root
        if str(path).startswith(str(store / place)):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path, *arguments, **keywords)

    monkeypatch.setattr(function, guarded)
    with pytest.raises(CheckpointError, match=f"Cannot read {store / place}.*Permission denied.*group ollama"):
        open_source("tiny:latest")


def test_a_fingerprint_changes_with_the_modelfile(store, model_file):
    add_manifest(store, TINY, [model_file], system="Be brief.")
    stamps, digest = file_stamps("tiny"), content_digest("tiny")
    assert content_digest("tiny:latest") == digest
    add_manifest(store, TINY, [model_file], system="Be thorough.")
    assert file_stamps("tiny") != stamps and content_digest("tiny") != digest
