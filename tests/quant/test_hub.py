"""Loading by name, from a make-believe hub on this machine."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import pytest
import torch
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from nybble import LLM, CheckpointError
from nybble.app.inspection import inspect_model
from nybble.display import watching_load
from nybble.engine.options import EngineOptions
from nybble.models.checkpoint.hub import HubSource
from nybble.models.checkpoint.source import open_source
from tests.quant.test_adapter import write_adapter
from tests.tiny import EXACT, edit_json, oracle_logits, relative_error

COMMIT = "c0ffee" + "0" * 34
REFUSALS = {"gated": (401, "GatedRepo"), "flaky": (418, "")}
CHAT = [{"role": "user", "content": "Hi"}]


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as org/tiny and org/tiny-GGUF. `server.interfere` may give a status to answer with.

    `server.revisions` gives more branches a commit and a folder. A connection breaks after `server.max_bytes`.
    """

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        is_listing = path.startswith("/api/")
        repository, file_name = (path.split("/")[4], "listing") if is_listing else path.split("/", 5)[2::3]
        self.server.seen.append((self.command, file_name, self.headers["Range"]))
        revision = path.split("/")[6 if is_listing else 4]
        revisions = dict.fromkeys(("main", COMMIT), (COMMIT, self.server.folder)) | self.server.revisions
        revisions |= {commit: (commit, folder) for commit, folder in self.server.revisions.values()}
        commit, folder = revisions.get(revision, (COMMIT, None))
        headers, data = {"X-Repo-Commit": commit}, b""
        if status := getattr(self.server, "interfere", lambda *_: None)(self.command, file_name):
            headers = {}
        elif not repository.startswith("tiny"):
            status, headers["X-Error-Code"] = REFUSALS.get(repository, (404, "RepoNotFound"))
        elif folder is None:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif is_listing:
            files = {str(file.relative_to(folder)): file for file in folder.rglob("*.*")}
            entries = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": "0" * 40}
                for name, file in files.items()
            ]
            status, data = 200, json.dumps(entries).encode()
        elif not (folder / file_name).exists():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, data = 200, (folder / file_name).read_bytes()
            headers["ETag"] = hashlib.sha1(data).hexdigest()
            if self.headers["Range"]:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                status, data = 206, data[first : last + 1]
        self.send_response(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data[: self.server.max_bytes] if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.seen, url = folder, [], f"http://127.0.0.1:{server.server_port}"
    server.revisions, server.max_bytes = {}, None
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_model_downloads_once_and_then_needs_no_network(tiny, hub, tmp_path):
    LLM("org/tiny", **EXACT)
    assert ("GET", "model.safetensors", None) in hub.seen
    hub.seen.clear()
    llm = LLM("org/tiny", **EXACT)
    assert not hub.seen
    assert relative_error(llm.logits([5, 6]), oracle_logits(tiny, [5, 6])) < 1e-5
    assert llm.chat([{"role": "user", "content": "Hi"}])[0].outputs[0].token_ids


def test_a_download_at_start_up_says_how_far_it_is(hub, monkeypatch):
    monkeypatch.setattr("nybble.models.checkpoint.hub.ANNOUNCED_BYTES", 10**5)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**15)
    with watching_load((told := []).append):
        LLM("org/tiny", **EXACT)
    fractions = [fraction for activity, fraction in told if activity == "Downloading model.safetensors"]
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1]) == (0, 1) and len(fractions) > 4


def cache_by_name(folder, without=(), absent=()):
    """As transformers fills a cache, and as nybble 0.1 did: with no list of the files."""
    for file in folder.iterdir():
        if file.name not in without:
            hf_hub_download("org/tiny", file.name)
    for name in absent:
        with pytest.raises(RemoteEntryNotFoundError):
            hf_hub_download("org/tiny", name)


def stop(hub):
    hub.shutdown()
    hub.server_close()


def answer(model):
    return LLM(model, **EXACT, seed=0).chat(CHAT)


def test_a_model_that_another_program_cached_starts_with_the_hub_gone(hub, folder):
    cache_by_name(folder)
    stop(hub)
    assert answer("org/tiny") == answer(folder)
    with pytest.raises(CheckpointError, match="not in the cache, and the hub cannot be reached"):
        LLM("org/other", **EXACT)


def test_files_that_the_hub_said_are_absent_are_not_missed_offline(hub, folder):
    absent = ["chat_template.jinja", "generation_config.json"]
    for name in absent:
        (folder / name).unlink()
    cache_by_name(folder, absent=absent)
    stop(hub)
    assert LLM("org/tiny", **EXACT).generate("Hi")[0].outputs[0].token_ids


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "generation_config.json"])
def test_a_half_cached_model_is_completed_or_refused(hub, folder, monkeypatch, name, is_listed):
    cache_by_name(folder, without=[name])
    if is_listed:
        (open_source("org/tiny").folder / name).resolve().unlink()
    hub.interfere = lambda *_: 503
    with pytest.raises(CheckpointError, match=f"{name} .*not in the cache"):
        LLM("org/tiny", **EXACT)
    monkeypatch.setattr("nybble.models.checkpoint.hub.CONFIRMATION_TIMEOUT_S", 0.001)
    hub.interfere = lambda *_: time.sleep(0.01)
    assert (open_source("org/tiny").folder / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("download_weights", [False, True])
@pytest.mark.long
def test_every_request_may_be_turned_away_twice(hub, tiny, status, download_weights):
    def interfere(method, name):
        is_retried = status == 429 or method == "HEAD" or name == "listing"
        return status if is_retried and hub.seen.count(hub.seen[-1]) <= 2 else None

    hub.interfere = interfere
    source = open_source("org/tiny", download_weights)
    assert source.read_bytes("model.safetensors", 8, 50) == (tiny / "model.safetensors").read_bytes()[8:58]
    assert answer("org/tiny") == answer(tiny)


def test_every_tokenizer_and_template_file_arrives_and_nothing_else(hub, folder):
    wanted = ["chat_template.json", "tekken.json", "tokenizer.4.0.json", "additional_chat_templates/tool_use.jinja"]
    cache_by_name(folder)
    for name in [*wanted, "original/tokenizer.model", "trainer_state.json"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))
    hub.seen.clear()
    snapshot = open_source("org/tiny").folder
    assert all((snapshot / name).read_text() == (folder / name).read_text() for name in wanted)
    assert {name for method, name, _ in hub.seen if method == "GET"} == {*wanted, "listing"}


def test_code_and_spare_vocabularies_that_were_left_out_are_not_needed_offline(hub, tiny, folder):
    cache_by_name(folder)
    for name in ("modeling_tiny.py", "tokenizer.model"):
        (folder / name).write_text(name)
    snapshot_download("org/tiny", allow_patterns="*.safetensors", revision=COMMIT)
    stop(hub)
    assert answer("org/tiny") == answer(tiny)


def test_an_adapter_that_another_program_did_not_cache_is_found(hub, folder):
    cache_by_name(folder)
    write_adapter(folder)
    assert torch.equal(LLM("org/tiny", **EXACT).logits([5, 6]), LLM(folder, **EXACT).logits([5, 6]))


def test_a_mirror_that_lists_nothing_is_asked_by_name_once(hub, tiny):
    hub.interfere = lambda _, name: 404 if name == "listing" else None
    assert answer("org/tiny") == answer(tiny)
    hub.seen.clear()
    assert answer("org/tiny") == answer(tiny) and not hub.seen


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, lambda data: data[: len(data) // 2]) for name in ("model.safetensors", "config.json")),
        *((name, lambda data: data[: len(data) // 2]) for name in ("tokenizer.json", "chat_template.jinja")),
        ("model.safetensors", lambda data: bytes(len(data))),
    ],
)
@pytest.mark.long
def test_a_damaged_file_in_the_cache_is_fetched_again(hub, folder, name, damage):
    cache_by_name(folder)
    path = Path(hf_hub_download("org/tiny", name))
    path.write_bytes(damage(path.read_bytes()))
    assert answer("org/tiny") == answer(folder)
    assert path.read_bytes() == (folder / name).read_bytes()


def test_weights_cut_short_count_as_still_to_download(hub, folder):
    path = open_source("org/tiny").path("model.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    source = HubSource("org/tiny", download_weights=False, on_download=lambda *_: None)
    assert not source.is_cached("model.safetensors")
    hub.interfere = lambda *_: 503
    with pytest.raises(CheckpointError, match="damaged in the cache, and downloading it failed"):
        source.path("model.safetensors")
    hub.interfere = lambda *_: None
    assert source.path("model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_an_edit_in_the_cache_is_kept(hub):
    snapshot = open_source("org/tiny").folder
    edit_json(snapshot / "config.json", max_position_embeddings=99)
    (snapshot / "chat_template.jinja").write_text("{{ messages[0].content }}")
    source = open_source("org/tiny")
    assert source.read_json("config.json")["max_position_embeddings"] == 99
    assert source.read_text("chat_template.jinja") == "{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "is gated.*hf auth login"), ("missing", "org/missing was not found"), ("flaky", "cannot be reached")],
)
def test_a_refusal_says_what_to_do(hub, name, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(f"org/{name}")


def test_a_repository_with_no_model_says_what_it_holds(hub, folder):
    (folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no config\.json\. It holds: .*tokenizer\.json"):
        LLM("org/tiny")


def test_inspecting_reads_only_the_headers(hub):
    assert inspect_model("org/tiny", EngineOptions(**EXACT))["num_weights"] == 2 * 288 * 64 + 2 * 64 * (192 + 288)
    ranges = [span for method, name, span in hub.seen if (method, name) == ("GET", "model.safetensors")]
    assert ranges and all(int(span.rpartition("-")[2]) < 5000 for span in ranges)
