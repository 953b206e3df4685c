"""The tabs beside Chat, on one real server. Its first model comes by name from the hub cache."""

import re
import threading
from http.server import ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.app.serving import KEY, running_server, wait_for
from tests.quant.test_hub import COMMIT, Hub
from tests.tiny import copy_of, edit_tensors

pytestmark = pytest.mark.long

NAME, ENDLESS = "org/talker", 50000
ODD_NAME = "<img src=x onerror=ran=1>${ran=1}"


@pytest.fixture(scope="module")
def hub(tiny):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.seen = tiny, []
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(talker, hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    cached = home / "cache" / "models--org--talker"
    copy_of(talker, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    edit_tensors(copy_of(talker, home / "models" / ODD_NAME), lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        patch.setenv("HF_HUB_CACHE", str(home / "cache"))
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        with running_server(NAME, home, "--api-key", KEY) as running:
            yield running
            assert "Traceback" not in running.log.read_text()


@pytest.fixture
def person(regular):
    yield regular
    assert not regular.foreign and not regular.errors


def test_the_monitor_draws_the_blocks_of_running_requests(person, server):
    person.go_to("Monitor")
    body = {"prompt": [7] * 40, "max_tokens": ENDLESS // 2, "n": 2, "temperature": 2, "seed": 0, "ignore_eos": True}
    with server.send_without_waiting(body):
        expect(person.tile("Running")).to_have_text("1")
        expect(person.page.locator(".ny-legend")).to_contain_text(re.compile(r"^2 shared"))
        expect(person.page.locator(".ny-blocks .shared").first).to_be_visible()
        expect(person.page.locator(".ny-blocks .used").first).to_be_visible()
        expect(person.tile("Throughput")).to_have_text(re.compile("[1-9]"))
    server.wait_until_idle()  # only then is the count final
    for count in ("0 used", f"{server.stats()['num_cached_blocks']:,} cached"):
        whole_number = re.compile(rf"[^\d,]{count}")  # "70 used" contains "0 used"
        expect(person.page.locator(".ny-legend")).to_contain_text(whole_number)


def test_models_are_sized_offline_and_a_failed_load_leaves_the_last_one_serving(person, server, hub):
    hub.seen.clear()
    person.go_to("Models")
    expect(person.row(NAME)).to_contain_text("Fits as stored")
    expect(person.row("Qwen/Qwen3-32B")).to_contain_text("32.8 billion weights")
    expect(person.row(ODD_NAME)).to_contain_text("lacks the tensor model.norm.weight")
    assert not hub.seen
    person.press(f"Load {ODD_NAME}")
    expect(person.page.get_by_role("alert")).to_contain_text(
        re.compile(f"lacks the tensor.*{NAME} is still being served")
    )
    assert server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).json()["model"] == NAME
    assert person.page.evaluate("window.ran") is None


@pytest.mark.slow
def test_the_web_ui_comes_back_to_its_tab_after_a_broken_connection(person):
    person.go_to("Monitor")
    expect(person.tile("Running")).to_be_visible()
    with person.page.expect_event("load"):
        person.page.route("**/run/predict*", lambda route: route.abort(), times=1)
    expect(person.tile("Running")).to_be_visible()


@pytest.mark.slow
def test_a_model_is_downloaded_quantized_on_load_and_unloaded(person, server):
    person.go_to("Models")
    for name in ("org/missing", "org/tiny"):
        person.page.get_by_label("Download by name").fill(name)
        person.press("Download")
        expect(person.row(name)).to_be_visible()
    expect(person.row("org/missing")).to_contain_text("org/missing was not found")
    person.page.get_by_label("4-bit").check()
    engine = server.engine()
    person.press(f"Load {ODD_NAME}")  # at a chosen precision the engine gets to try
    wait_for(lambda: server.engine() not in (engine, None))
    expect(person.page.get_by_role("alert")).to_contain_text(f"{NAME} is still being served")
    assert server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).json()["model"] == NAME
    expect(person.row("org/tiny")).to_contain_text("Fits as 4-bit")
    person.press("Load org/tiny")
    expect(person.status).to_contain_text(re.compile("org/tiny.*4-bit"))
    assert server.http.post("/v1/completions", json={"prompt": "Hi", "model": "org/tiny"}).is_success
    person.press("Unload org/tiny")
    expect(person.status).to_contain_text("Not loaded")
    assert server.engine() is None
