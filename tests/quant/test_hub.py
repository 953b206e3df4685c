"""Loading by name, from a make-believe hub on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from nybble import LLM, CheckpointError
from nybble.app.inspection import inspect_model
from nybble.engine.options import EngineOptions
from tests.tiny import EXACT, oracle_logits, relative_error

COMMIT = "c0ffee" + "0" * 34
REFUSALS = {"gated": (401, "GatedRepo"), "missing": (404, "RepoNotFound"), "flaky": (418, "")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        _, _, repository, _, _, file_name = self.path.split("/", 5)
        self.server.seen.append((self.command, file_name, self.headers["Range"]))
        path, headers, data = self.server.folder / file_name, {"X-Repo-Commit": COMMIT}, b""
        if repository in REFUSALS or not path.exists():
            status, headers["X-Error-Code"] = REFUSALS.get(repository, (404, "EntryNotFound"))
        else:
            status, data = 200, path.read_bytes()
            headers["ETag"] = hashlib.sha1(data).hexdigest()
            if self.headers["Range"]:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                status, data = 206, data[first : last + 1]
        self.send_response(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.seen, url = folder, [], f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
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


def test_a_model_that_another_program_cached_starts_with_the_hub_gone(hub, tmp_path):
    LLM("org/tiny", **EXACT)
    for marker in (tmp_path / "cache").glob("*/.no_exist/*/*"):
        marker.unlink()
    hub.shutdown()
    hub.server_close()
    assert LLM("org/tiny", **EXACT).generate("Hi")[0].outputs[0].token_ids
    with pytest.raises(CheckpointError, match="not in the cache, and the hub cannot be reached"):
        LLM("org/other", **EXACT)


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "is gated.*hf auth login"), ("missing", "org/missing was not found"), ("flaky", "cannot be reached")],
)
def test_a_refusal_says_what_to_do(hub, name, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(f"org/{name}")


def test_a_gguf_repository_says_what_to_download(hub, folder):
    (folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match=r"GGUF.* safetensors instead"):
        LLM("org/tiny-GGUF")


def test_inspecting_reads_only_the_headers(hub):
    assert inspect_model("org/tiny", EngineOptions(**EXACT))["num_weights"] == 2 * 288 * 64 + 2 * 64 * (192 + 288)
    ranges = [span for method, name, span in hub.seen if (method, name) == ("GET", "model.safetensors")]
    assert ranges and all(int(span.rpartition("-")[2]) < 5000 for span in ranges)
