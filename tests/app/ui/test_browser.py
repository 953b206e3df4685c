"""The tabs beside Chat, on one real server. Its first model comes by name from the hub cache."""

import hashlib
import json
import os
import re
import shutil
import string
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from playwright.sync_api import expect

from nybble.models.checkpoint.hub_cache import CachedRepo
from nybble.quant.cache_folders import folder_for
from tests import pooling
from tests.adapters import write_lora
from tests.app.serving import KEY, nybble_after, running_server
from tests.app.ui.events import Session
from tests.app.ui.talker import CONTEXT, CUE, RECITED
from tests.quant.test_hub import COMMIT, Hub
from tests.stores import add_manifest, state_of, write_model
from tests.tiny import copy_of, edit_json, edit_tensors

pytestmark = pytest.mark.long

NAME, ENDLESS = "org/talker", 50000
ODD_NAME = "<img src=x onerror=ran=1>${ran=1}"


@pytest.fixture(scope="module")
def hub(tiny):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.seen, server.revisions, server.max_bytes = tiny, [], {}, None
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(talker, tiny, hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    cached = home / "cache" / "models--org--talker"
    copy_of(talker, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    edit_tensors(copy_of(talker, home / "models" / ODD_NAME), lambda tensors: tensors.pop("model.norm.weight"))
    copy_of(tiny, home / "models" / "unquantized")
    write_lora(home / "models" / "tuned", home / "models" / "unquantized")
    pooling.write_modules(pooling.write_model(home / "models" / "embedder"), ("Pooling", {"pooling_mode": "mean"}))
    (home / "models" / "notes").mkdir()
    add_manifest(home / "ollama", "registry.ollama.ai/library/poet/1b", [write_model(home / "poet.gguf")])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(home / "ollama"))
        patch.setenv("XDG_CACHE_HOME", str(home / "xdg"))
        patch.setenv("HF_HUB_ETAG_TIMEOUT", "2")
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        patch.setenv("HF_HUB_CACHE", str(home / "cache"))
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        # At its low priority, a job would starve beside other tests.
        program = nybble_after("import os; os.setpriority = lambda *_: None")
        with running_server(NAME, home, "--api-key", KEY, program=program) as running:
            yield running
            assert "Traceback" not in running.log.read_text()


@pytest.fixture
def person(regular):
    yield regular
    assert not regular.foreign and not regular.errors


@pytest.fixture
def home(server):
    return server.log.parent


def download(person, name):
    person.go_to("Models")
    person.page.get_by_label("Download by name").fill(name)
    person.page.get_by_label("Download by name").press("Enter")
    return person.page.locator(f".ny-downloads .ny-row[data-row='{name}']")


def listed(person, name):
    return person.page.locator(f"#models :not(.ny-downloads) > section .ny-row[data-row='{name}']")


def check_every_look(person):
    """Of the tab as it now is: a dark phone, and a light desktop."""
    page = person.page
    for scheme, width in (("dark", 375), ("light", 1280)):
        person.look_at({"width": width, "height": 800}, scheme)
        page.wait_for_function("document.documentElement.scrollWidth <= innerWidth")
        assert not person.accessibility_faults()


def test_the_monitor_draws_the_blocks_of_running_requests(person, server):
    person.go_to("Monitor")
    body = {"prompt": [7] * 40, "max_tokens": ENDLESS // 2, "n": 2, "temperature": 2, "seed": 0, "ignore_eos": True}
    with server.send_without_waiting(body):
        expect(person.tile("Running")).to_have_text("1")
        expect(person.page.locator(".ny-legend")).to_contain_text(re.compile(r"^2 shared"))
        expect(person.page.locator(".ny-blocks .shared").first).to_be_visible()
        expect(person.page.locator(".ny-blocks .used").first).to_be_visible()
        expect(person.tile("Throughput")).to_have_text(re.compile("[1-9]"))
        expect(person.row(NAME)).to_contain_text(re.compile("Serving.*1 running.*Speed[1-9]"))
    server.wait_until_idle()  # only then is the count final
    for count in ("0 used", f"{server.stats()['num_cached_blocks']:,} cached"):
        whole_number = re.compile(rf"[^\d,]{count}")  # "70 used" contains "0 used"
        expect(person.page.locator(".ny-legend")).to_contain_text(whole_number)
    check_every_look(person)


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl on the PATH")
def test_the_api_lines_work_as_they_are_copied(person, server):
    def copied(client):
        person.page.get_by_label(client, exact=True).check()
        expect(person.page.get_by_label(f"Lines for {client}")).to_be_visible()
        person.page.locator("#api button").press("Enter")
        expect(person.page.locator("#api button")).to_have_text("Copied")
        lines = person.page.evaluate("navigator.clipboard.readText()")
        expect(person.page.locator("#api button")).to_have_text("Copy")
        return lines.replace("Why is the sky blue?", CUE)  # to anything else, this model answers for ever

    person.go_to("API")
    reply = json.loads(subprocess.check_output(copied("curl"), shell=True, env={"PATH": os.environ["PATH"]}))
    assert reply["model"] == NAME and RECITED in reply["choices"][0]["message"]["content"]
    check_every_look(person)
    assert RECITED in subprocess.check_output([sys.executable, "-c", copied("OpenAI SDK")], env={}, text=True)
    assert f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={CONTEXT}" in copied("Claude Code")
    # As behind a proxy that adds the key for visitors who lack it.
    assert KEY not in json.dumps(Session(server.http).call("draw_lines", "curl")) + server.http.get("/config").text


def test_all_that_is_on_the_machine_is_listed_and_sized_offline(person, hub, home):
    hub.seen.clear()
    person.go_to("Models")
    expected = {
        NAME: f"Serving as stored.*32-bit.*Fits as stored.*{home}/cache/models--org--talker",
        "tuned": "LoRA adapter of unquantized.*Fits as",
        "embedder": "Embeddings.*Fits as stored",
        "poet:1b": "16-bit GGUF F16.*Ollama's store",
        "notes": "Not a model.*no config.json",
        ODD_NAME: "Damaged.*lacks the tensor model.norm.weight",
        "Qwen/Qwen3.8-27B": "27.8 billion weights.*(Fits|Too large) as",
    }
    for name, pattern in expected.items():
        expect(person.row(name)).to_contain_text(re.compile(pattern))
    buttons = {ODD_NAME: ["Remove"], "poet:1b": ["Load"], "notes": [], "tuned": ["Remove", "Load"]}
    for name, labels in buttons.items():
        expect(person.row(name).get_by_role("button")).to_have_text(labels)
    assert not hub.seen and person.page.evaluate("window.ran") is None
    check_every_look(person)


def test_a_model_that_does_not_fit_says_so_and_the_last_one_goes_on_serving(person, server, home, tiny):
    """Its weights file is sparse, and takes 2 TB."""
    folder, header, size = copy_of(tiny, home / "models" / "huge"), {}, 0
    edit_json(folder / "config.json", vocab_size=2**25, hidden_size=2**15, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        header[name] = {
            "dtype": "BF16",
            "shape": weight.shape,
            "data_offsets": [size, size := size + 2 * weight.numel()],
        }
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    person.go_to("Models")
    expect(person.row("huge")).to_contain_text("Too large as")
    person.press("Load huge")
    expect(person.page.locator("#models .ny-note")).to_contain_text(re.compile(f"GB.*{NAME} is still being served"))
    assert server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).json()["model"] == NAME
    person.press("Dismiss message")
    shutil.rmtree(folder)


def test_a_gated_model_a_mistyped_name_and_a_hub_that_hangs_are_explained(person, hub, monkeypatch):
    expect(download(person, "org/gated")).to_contain_text(re.compile("is gated.*HF_TOKEN"))
    expect(download(person, "org/tyni")).to_contain_text("org/tyni was not found")
    expect(person.page.get_by_label("Download by name")).to_have_value("org/tyni")
    is_over = threading.Event()
    monkeypatch.setattr(hub, "interfere", lambda *_: is_over.wait() and 503, raising=False)
    try:
        expect(download(person, "org/tiny")).to_contain_text(re.compile("Failed.*hub cannot be reached"))
        person.press("Try again org/tiny")
        person.press("Cancel org/tiny")
        for name in ("org/gated", "org/tyni"):
            person.press(f"Dismiss {name}")
        expect(person.page.locator(".ny-downloads .ny-row")).to_have_count(0)
    finally:
        is_over.set()


def test_a_download_outlasts_a_full_disk_is_repaired_and_is_removed_by_keyboard(person, home, tiny, monkeypatch):
    def answer_with_a_range(handler, serve=Hub.do_GET):  # or the file is first truncated, which a device cannot be
        if handler.path.endswith(".safetensors") and not handler.headers["Range"]:
            handler.headers["Range"] = f"bytes=0-{len(weights) - 1}"
        serve(handler)

    monkeypatch.setattr(Hub, "do_GET", answer_with_a_range)
    repo, weights = CachedRepo("org/tiny", home / "cache"), (tiny / "model.safetensors").read_bytes()
    blob = repo.blobs / hashlib.sha1(weights).hexdigest()
    repo.blobs.mkdir(parents=True, exist_ok=True)
    (unfinished := repo.unfinished_path("model.safetensors", blob.name)).symlink_to("/dev/full")
    expect(row := download(person, "org/tiny")).to_contain_text("No space left on device")
    expect(listed(person, "org/tiny")).to_contain_text("Incomplete")
    unfinished.unlink()
    blob.write_bytes(weights[:-100])  # as another program may leave it
    (repo.snapshot(COMMIT) / "model.safetensors").symlink_to(blob)
    expect(listed(person, "org/tiny")).to_contain_text("Damaged")
    expect(listed(person, "org/tiny").get_by_role("button")).to_have_text(["Remove", "Repair"])
    person.press("Repair org/tiny")
    expect(row).to_contain_text("Downloaded")
    assert blob.read_bytes() == weights

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home / "xdg"))
        (converted := folder_for("org/tiny", "int4")).mkdir(parents=True)
    (converted / "lm_head.weight").write_bytes(bytes(300_000))
    size = sum(path.lstat().st_size for path in repo.folder.rglob("*") if not path.is_dir()) + 300_000
    before, dialog, keyboard = state_of(repo.folder), person.page.get_by_role("dialog"), person.page.keyboard
    person.page.get_by_role("button", name="Remove org/tiny", exact=True).press("Enter")
    expect(dialog).to_contain_text(re.compile(f"frees {size / 1000:.0f} kB.*{repo.folder}.*{converted}"))
    check_every_look(person)
    keyboard.press("Escape")
    expect(dialog).to_be_hidden()
    assert state_of(repo.folder) == before
    keyboard.press("Enter")
    expect(dialog.get_by_role("button", name="Cancel")).to_be_focused()
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(person.page.locator("#models .ny-note")).to_contain_text(
        f"Removed org/tiny, which freed {size / 1000:.0f} kB"
    )
    expect(person.row("org/tiny")).to_have_count(0)
    assert not repo.folder.exists() and not converted.exists()
    person.press(f"Remove {NAME}")
    person.close_warning("The server was started with")


def test_a_gguf_repository_lists_its_files_and_fetches_only_the_chosen_one(person, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "folder", tmp_path)
    write_model(tmp_path / "tiny-F16.gguf", split_max_tensors=6)
    chosen = write_model(tmp_path / "tiny-Q8_0.gguf", weight_type="Q8_0")
    write_model(tmp_path / "tiny-Q4_0.gguf", weight_type="Q4_0")
    hub.seen.clear()
    expect(download(person, "org/tiny-GGUF")).to_contain_text("3 GGUF models")
    expect(person.row("Q8_0")).to_contain_text(f"{chosen.stat().st_size / 1000:.0f} kBBest for this machine")
    for tag in ("F16", "Q4_0"):
        expect(person.row(tag)).to_contain_text(re.compile(r"kBFits as stored .* context of 128 tokens"))
    check_every_look(person)
    person.press("Download org/tiny-GGUF:Q8_0")
    expect(person.row("Q8_0")).to_contain_text("Downloaded")
    assert {name for verb, name, part in hub.seen if verb == "GET" and not part} == {"listing", chosen.name}


def test_a_job_that_nybble_0_1_stored_keeps_its_model_and_resumes(person, home):
    (folder := home / "models" / ".nybble" / "quantize").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).parent / "fixtures" / "job-1.json", folder / "small.json")
    person.go_to("Models")
    person.press("Remove unquantized")
    person.close_warning("The job small is made from it")
    person.go_to("Quantize")
    expect(person.row("small")).to_contain_text("Paused")
    person.press("Resume small")
    person.press("Report small")
    expect(person.page.locator("#report")).to_contain_text("by the method gptq, in the compressed-tensors format")
    assert sum(path.stat().st_size for path in home.glob("models/small/*.safetensors")) <= 250_000
    person.go_to("Models")
    expect(person.row("small")).to_contain_text(re.compile(r"[\d.]+-bit compressed-tensors"))


def test_impossible_settings_make_no_job_and_a_gguf_result_is_served_and_compared(person, server, home):
    page, result = person.page, "unquantized-best-Q4_K_M.gguf"
    person.go_to("Compare")
    expect(page.get_by_label("Model A")).to_have_value(NAME)
    person.go_to("Quantize")
    person.choose("Model to quantize", "unquantized")
    page.get_by_label("llama.cpp and Ollama").check()
    expect(page.get_by_label("4 bits (Q4_K_M)")).to_be_checked()
    page.get_by_label("My own file").check()
    records = "\n".join(json.dumps({"text": f"Line {n}: {string.printable[n:] * 2}"}) for n in range(40))
    page.get_by_label("Calibration file").set_input_files(
        {"name": "mine.jsonl", "mimeType": "", "buffer": records.encode()}
    )
    page.get_by_role("button", name="More options").click()
    page.get_by_label("Samples of text").fill("4")
    page.get_by_label("Tokens in a sample").fill("9999")
    person.press("Start quantizing")
    expect(page.locator("#jobs .ny-note.bad")).to_contain_text("did not start. “Tokens in a sample” must be from 2 to")
    assert not [path for path in home.glob("models/.nybble/quantize/**/*") if path.is_file()]
    page.get_by_label("Tokens in a sample").fill("64")
    page.get_by_role("button", name="Start quantizing").press("Enter")
    person.press(f"Report {result}")
    expect(page.locator("#report")).to_contain_text("tokens of mine.jsonl, held back")
    expect(person.row(result)).to_contain_text(re.compile("Loads in .*llama.cpp, Ollama"))
    check_every_look(person)

    person.press(f"Serve {result}")
    expect(person.status).to_contain_text(re.compile(rf"{result}\s*[\d.]+-bit GGUF"))
    person.go_to("Compare")
    expect(page.get_by_label("Model A")).to_have_value("unquantized")
    expect(page.get_by_label("Model B")).to_have_value(result)
    person.press("Run both")
    expect(person.tile("KL divergence of B")).to_have_text(re.compile(r"0\.\d*[1-9]"))
    check_every_look(person)
    person.go_to("Models")
    person.press(f"Remove {result}")
    person.press(f"Yes, remove {result}")
    expect(person.status).to_contain_text(NAME)
    expect(person.row(result)).to_have_count(0)
    assert not list(home.glob("models/unquantized-*"))


@pytest.mark.slow
def test_the_web_ui_comes_back_to_its_tab_after_a_broken_connection(person):
    person.go_to("Monitor")
    expect(person.tile("Running")).to_be_visible()
    with person.page.expect_event("load"):
        person.page.route("**/run/predict*", lambda route: route.abort(), times=1)
    expect(person.tile("Running")).to_be_visible()


@pytest.mark.slow
def test_a_model_is_downloaded_quantized_on_load_and_unloaded(person, server):
    download(person, "org/tiny")
    person.page.get_by_label("4-bit").check()
    expect(listed(person, "org/tiny")).to_contain_text("Fits as 4-bit")
    person.press("Load now org/tiny")
    expect(person.status).to_contain_text(re.compile("org/tiny.*4-bit"))
    assert server.http.post("/v1/completions", json={"prompt": "Hi", "model": "org/tiny"}).is_success
    person.press("Unload org/tiny")
    expect(person.status).to_contain_text("Not loaded")
