"""What the web UI refuses, asked with no browser and no model."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from nybble.app.ui.web_ui import mount_web_ui
from tests.app.ui.events import Session

VISITOR = {"secret": "s" * 32}
MANAGING = [
    *(
        ("act_on_model", ["stored"], action)
        for action in ("load", "unload", "ask", "remove", "download", "cancel", "dismiss")
    ),
    *(("act_on_job", [], action) for action in ("cancel", "resume", "discard", "serve", "dismiss")),
    ("download", ["not a name"], None),
    ("estimate_again", [], None),
    ("start_job", ["", "unquantized", "rtn"], None),
    ("run_both", ["Hi", 4, "unquantized", "stored", "unquantized", "int4"], None),
]


@contextmanager
def web_ui_of(home, may_manage):
    """Its manager has nothing to load or unload with."""
    mount_web_ui(app := FastAPI(), SimpleNamespace(catalog=home.catalog, loaded=list), may_manage)
    with TestClient(app) as http:
        yield http


def test_with_no_key_on_the_network_every_managing_action_is_refused(home):
    before = set(home.folder.rglob("*"))
    with web_ui_of(home, may_manage=False) as http:
        session = Session(http)
        for handler, values, action in MANAGING:
            session.join(handler, *values, **{"action": action, "name": "unquantized"} if action else {})
            assert "--api-key" in session.output()["error"], (handler, action)
        assert http.post("/attach/calibration?name=a.txt", content=b"text").status_code == 403
    assert set(home.folder.rglob("*")) == before


def test_no_file_goes_in_or_out(home, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_ALLOWED_PATHS", str(tmp_path))
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    file = home.folder / "unquantized" / "config.json"
    with web_ui_of(home, may_manage=True) as http:
        assert "img-src 'self' data: blob:;" in http.get("/").headers["content-security-policy"]
        for path in (
            f"/gradio_api/file={file}",
            "/gradio_api/deep_link?session_hash=a",
            "/?deep_link=a",
            "/monitoring",
        ):
            assert http.get(path).status_code == 404
        for folder in ("static", "assets", "svelte"):
            assert http.get(f"/{folder}/{'..%2F' * 20}{str(file)[1:]}").status_code in (403, 404)
        assert http.post("/gradio_api/upload", files={"files": ("a.txt", b"a")}).status_code == 404
        data = [{"path": str(file), "meta": {"_type": "gradio.FileData"}}]
        assert http.post("/gradio_api/queue/join", json={"fn_index": 1, "data": data}).status_code == 400
    assert not list((tmp_path / "gradio").rglob("*"))


@pytest.mark.parametrize(
    ("handler", "values", "message"),
    [
        ("arrive", [{"secret": ""}], "reload"),
        ("start_job", ["", "unquantized", "best", "target", "<big>"], "such as 512MB or 2GiB, not &#x27;&lt;big&gt;"),
        ("start_job", ["", "unquantized", "rtn", "3", "", "sglang"], "only at 4 and 8 bits. Use “Size: 4 bits”"),
        ("start_job", ["a.gguf", "unquantized", "rtn"], "must not end in .gguf"),
        (
            "start_job",
            ["", "unquantized", *["rtn", "4", "", "vllm", "", "", "32", 0, 0], "My own file"],
            "Choose a calib",
        ),
        ("run_both", ["Hi", 4, "../unquantized"], "There is no model"),
    ],
)
def test_bad_input_is_named_and_nothing_is_stored(home, handler, values, message):
    with web_ui_of(home, may_manage=True) as http:
        assert message in Session(http).call(handler, *values)["error"]
    assert not (home.folder / ".nybble").exists()


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (" ", [], "Type a message"),
        ("a" * 10**6, ["b"], "1,000,000 characters"),
        ("Hi", ["", 0], "Longest answer must be"),
        ("Hi", ["", 9, True, -1], "temperature must be"),
    ],
    ids=["empty", "long", "length", "sampling"],
)
def test_a_bad_message_is_refused_and_not_stored(home, text, settings, message):
    with web_ui_of(home, may_manage=True) as http:
        (session := Session(http)).say(text, VISITOR, *settings)
        assert message in session.output()["data"][0]["refusal"]
    assert not (home.folder / ".nybble").exists()


@pytest.mark.long
def test_the_first_screen_is_served_without_the_libraries_that_are_slow_to_import():
    script = (
        "import sys, nybble.app.server, nybble.app.api.routes, nybble.app.api.web_server, nybble.app.ui.page\n"
        "sys.exit(' '.join({'torch', 'transformers', 'gradio', 'pandas'} & sys.modules.keys()) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_the_web_ui_is_built_without_torch():
    script = (
        "import sys, fastapi; from unittest.mock import MagicMock; from nybble.app.ui.web_ui import mount_web_ui\n"
        "mount_web_ui(fastapi.FastAPI(), MagicMock(), True); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
