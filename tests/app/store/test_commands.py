"""`nybble pull`, `list` and `rm`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from huggingface_hub import constants, scan_cache_dir
from typer.testing import CliRunner

from nybble import LLM, CheckpointError, NybbleError
from nybble.app.cli.main import app, main
from nybble.app.cli.serve import models_folder, source_of
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.download import download_model
from nybble.app.hosting.library import Library
from nybble.app.ui.models import sizes_worker, view
from nybble.app.ui.models.sizes import AUTOMATIC, SizeQuery
from nybble.engine.options import EngineOptions
from nybble.errors import RequestError
from nybble.models.checkpoint.hub_cache import CachedRepo
from nybble.models.checkpoint.source import open_source
from nybble.quant.cache_folders import cache_root
from tests.quant.test_hub import COMMIT, stop
from tests.stores import add_manifest, state_of, write_model
from tests.tiny import EXACT, copy_of

Q4, Q8 = "org/tiny-GGUF:Q4_K_M", "org/tiny-GGUF:Q8_0"
TINY = "registry.ollama.ai/library/tiny/latest"
NEWER = "beef" + "0" * 36


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("nybble.models.checkpoint.hub_transfer.RETRY_PAUSE_S", 0)


def run(*arguments, answer=""):
    return CliRunner().invoke(app, list(map(str, arguments)), input=answer, catch_exceptions=False)


def listed(*options):
    return {model["name"]: model for model in json.loads(run("list", "--json", *options).stdout)}


def served_bytes(name, **options):
    source = open_source(name, **options)
    return source.path(source.gguf_name).read_bytes()


def bytes_under(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def test_a_pull_shows_progress_and_then_the_model_is_listed_and_needs_no_network(hub, repository, tmp_path):
    result = run("pull", "org/tiny-GGUF:bf16", "--download-dir", tmp_path / "other")
    assert "100%" in result.stderr and result.stdout.startswith(f"org/tiny-GGUF:BF16 is in {tmp_path / 'other'}")
    assert not listed() and not (tmp_path / "cache").exists()
    [model] = listed("--download-dir", tmp_path / "other").values()
    assert (model["name"], model["size_bytes"]) == ("org/tiny-GGUF:BF16", bytes_under(repository / "BF16"))
    hub.seen.clear()
    assert open_source(model["name"], download_dir=tmp_path / "other").gguf.tensors and not hub.seen
    stop(hub)
    assert run("pull", model["name"], "--download-dir", tmp_path / "other").exit_code == 0


def interrupt(hub, name):
    """The connection breaks after 50,000 bytes of the file, and the hub then refuses."""

    def refuse_from_now(progress):
        if progress[0]:
            hub.interfere = lambda *_: 418

    hub.max_bytes = 50_000
    with pytest.raises(CheckpointError, match="downloading it failed"):
        download_model(name, False, refuse_from_now)
    hub.interfere, hub.max_bytes = lambda *_: None, None
    hub.seen.clear()


@pytest.fixture
def small_header(monkeypatch):
    monkeypatch.setattr("nybble.models.checkpoint.gguf.header.FIRST_READ_BYTES", 2**15)


@pytest.mark.parametrize("by", ["pull", "start"])
def test_an_interrupted_download_goes_on_where_it_stopped(hub, repository, small_header, by):
    interrupt(hub, Q4)
    assert not listed()
    data, reports = (repository / "tiny-Q4_K_M.gguf").read_bytes(), []
    if by == "pull":
        download_model(Q4, False, reports.append)
        assert (reports[0], reports[-1]) == ((50_000, len(data)), (len(data), len(data)))
    assert served_bytes(Q4) == data
    spans = [span for method, name, span in hub.seen if (method, name) == ("GET", "tiny-Q4_K_M.gguf")]
    assert spans[-1] == f"bytes=50000-{len(data) - 1}" and None not in spans
    assert not list(CachedRepo("org/tiny-GGUF").blobs.glob("*.incomplete"))


def test_a_pull_outlasts_broken_connections_and_a_damaged_beginning(hub, repository, small_header):
    interrupt(hub, Q4)
    [unfinished] = CachedRepo("org/tiny-GGUF").blobs.iterdir()
    unfinished.write_bytes(bytes(50_000))
    hub.max_bytes = 35_000
    run("pull", Q4)
    assert served_bytes(Q4) == (repository / "tiny-Q4_K_M.gguf").read_bytes()


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9), lambda data: b""])
def test_a_pull_repairs_a_damaged_file_and_fetches_no_sound_one(hub, repository, damage):
    run("pull", Q4)
    hub.seen.clear()
    run("pull", Q4)
    assert all(method == "HEAD" for method, *_ in hub.seen)
    path = open_source(Q4).path("tiny-Q4_K_M.gguf")
    path.write_bytes(damage(path.read_bytes()))
    run("pull", Q4)
    assert path.read_bytes() == (repository / "tiny-Q4_K_M.gguf").read_bytes()


def test_a_pull_repairs_a_folder_and_keeps_an_edited_template(hub, folder):
    run("pull", "org/tiny")
    snapshot, names = open_source("org/tiny").folder, ("model.safetensors", "tokenizer.json", "config.json")
    for name in names:
        (snapshot / name).write_bytes((folder / name).read_bytes()[:-9] + bytes(9))
    (snapshot / "chat_template.jinja").write_text("{{ messages[0].content }}")
    run("pull", "org/tiny")
    assert all((snapshot / name).read_bytes() == (folder / name).read_bytes() for name in names)
    assert (snapshot / "chat_template.jinja").read_text() == "{{ messages[0].content }}"


def test_a_revision_is_kept_apart_from_the_main_branch(hub, repository, tmp_path):
    hub.revisions = {"v1": (NEWER, tmp_path / "v1")}
    old = write_model(tmp_path / "v1" / "tiny-Q4_K_M.gguf", seed=9).read_bytes()
    run("pull", Q4, "--revision", "v1")
    assert listed()[Q4]["revision"] == "v1" and f"{Q4} --revision v1" in run("list").stdout
    assert served_bytes(Q4, revision="v1") == served_bytes(Q4, revision=NEWER) == old != served_bytes(Q4)
    with pytest.raises(CheckpointError, match="has no revision 'v2'"):
        run("pull", Q4, "--revision", "v2")
    run("rm", Q4, "--revision", "v1", "--yes")
    assert [model["revision"] for model in json.loads(run("list", "--json").stdout)] == [None]


def test_an_update_replaces_the_model_only_when_it_is_whole_and_keeps_the_others(
    hub, repository, tmp_path, small_header
):
    for name in (Q4, Q8):
        run("pull", name)
    old, newer = served_bytes(Q4), shutil.copytree(repository, tmp_path / "newer")
    new = write_model(newer / "tiny-Q4_K_M.gguf", seed=9).read_bytes()
    hub.revisions = {"main": (NEWER, newer)}
    interrupt(hub, Q4)
    assert served_bytes(Q4) == old and not hub.seen
    run("pull", Q4)
    assert ("GET", "tiny-Q8_0.gguf", None) not in hub.seen
    hub.seen.clear()
    assert (served_bytes(Q4), served_bytes(Q8)) == (new, (repository / "tiny-Q8_0.gguf").read_bytes())
    revisions = [(model["name"], model["revision"]) for model in json.loads(run("list", "--json").stdout)]
    assert revisions == [(Q4, None), (Q8, None), (Q4, COMMIT)] and not hub.seen


def test_a_pull_leaves_ollamas_models_to_ollama(store, model_file):
    add_manifest(store, TINY, [model_file])
    assert "tiny:latest is in Ollama's store" in run("pull", "tiny").stdout
    with pytest.raises(CheckpointError, match=r"`ollama pull`.*store has tiny:latest"):
        run("pull", "tiny:7b")


@pytest.fixture
def machine(store, hub, repository, tiny, model_file):
    """With a model of each kind. Gives the models folder."""
    folder = models_folder(None)
    copy_of(tiny, folder / "org" / "plain")
    shutil.copy(model_file, folder / "one.gguf")
    write_model(folder / "lab" / "split" / "two-Q6_K.gguf", split_max_tensors=6)
    write_model(folder / "mmproj-one.gguf")
    for name in (Q4, Q8):
        served_bytes(name)
    add_manifest(store, TINY, [model_file], {"file_type": "Q4_0"})
    add_manifest(
        store, "registry.ollama.ai/library/embed/latest", [write_model(store / "x", architecture="jina-bert-v2")]
    )
    return folder


def test_the_list_has_every_kind_and_imports_no_torch(machine, model_file):
    models = listed()
    assert {name: (model["place"], model["format"], model["quantization"]) for name, model in models.items()} == {
        "lab/split/two-Q6_K-00001-of-00002.gguf": ("folder", "gguf", "Q6_K"),
        "one.gguf": ("folder", "gguf", "F16"),
        "org/plain": ("folder", "safetensors", "F32"),
        Q4: ("hub", "gguf", "Q4_K_M"),
        Q8: ("hub", "gguf", "Q8_0"),
        "tiny:latest": ("ollama", "gguf", "Q4_0"),
    }
    assert {model["family"] for model in models.values()} == {"llama"}
    assert models["tiny:latest"]["size_bytes"] == model_file.stat().st_size
    for name, model in models.items():
        source = open_source(source_of(name, machine))
        assert str(source.path(source.gguf_name) if source.gguf_name else source.folder) == model["path"]
    script = "import sys; sys.modules['torch'] = None; from nybble.app.cli.main import main; main()"
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
    table = subprocess.check_output([sys.executable, "-c", script, "list"], env=environment, text=True)
    rows = [(line.split()[0], line.split()[-1]) for line in table.splitlines()[1:]]
    assert rows == [(name, model["path"]) for name, model in models.items()]


def test_a_server_lists_and_sizes_every_kind(machine, store, model_file):
    options = EngineOptions(**EXACT)
    with suppress(OSError):  # some file systems take only UTF-8
        shutil.copy(model_file, machine / os.fsdecode(b"caf\xe9.gguf"))
    catalog = Catalog(ModelEntry("tiny", "tiny", options), machine, ["hf.co/org/tiny-GGUF"])
    in_folder = ["lab/split/two-Q6_K-00001-of-00002.gguf", "one.gguf", "org/plain"]
    allowed = ["hf.co/org/tiny-GGUF", "tiny", *in_folder]
    assert [model.name for model in Library(catalog, shows_hub_cache=False).models()] == allowed
    library = Library(catalog, shows_hub_cache=True)
    assert [model.name for model in library.models()] == [*allowed, Q8]
    assert [catalog.find(name).name for name in ("one", "lab/split", "Tiny:latest")] == [
        "one.gguf",
        in_folder[0],
        "tiny",
    ]
    assert source_of("lab/split", machine) == str(machine / "lab" / "split")
    estimates = []
    sizes_worker.run([SizeQuery("tiny", options)], 0, estimates.append)
    row = view.local_row(library.find("tiny"), estimates[0], AUTOMATIC, view.Standing())
    assert "Fits as" in row and "Ollama" in row and "cannot chat" not in row
    add_manifest(store, TINY, [model_file], template="{{ if }")
    sizes_worker.run([SizeQuery("tiny", options)], 0, estimates.append)
    assert estimates[1].fits and not estimates[1].has_chat_template


@pytest.mark.parametrize("answer", ["n\n", "\n", "yesterday\n", ""])
def test_nothing_is_removed_without_a_yes(machine, answer):
    result = CliRunner().invoke(app, ["rm", "one.gguf"], input=answer)
    assert result.exit_code == 1 and "That frees" in result.stdout and (machine / "one.gguf").exists()


@pytest.mark.parametrize("name", [Q4, "one.gguf", "lab/split/two-Q6_K-00001-of-00002.gguf", "org/plain"])
def test_removing_frees_what_it_says_and_leaves_the_others(machine, tmp_path, monkeypatch, name):
    monkeypatch.setattr("nybble.app.cli.models.format_bytes", lambda num_bytes: f"<{num_bytes}>")
    monkeypatch.setattr("nybble.quant.online.SMALLEST_KEPT_BYTES", 0)
    monkeypatch.setattr("nybble.quant.weights_cache.SPARE_DISK_BYTES", 0)
    LLM(source_of(name, machine), quantization="int8", num_blocks=2, **EXACT)
    (cache_root() / "another-int8-0123456789ab").mkdir()
    assert len(list(cache_root().iterdir())) == 2
    names, before = set(listed()), bytes_under(tmp_path)
    said = run("rm", name, answer="y\n").stdout
    assert f"That freed <{before - bytes_under(tmp_path)}>" in said
    assert set(listed()) == names - {name} and len(list(cache_root().iterdir())) == 1
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_a_repository_goes_with_its_last_model_and_with_unfinished_downloads(hub, repository, small_header):
    run("pull", Q8)
    interrupt(hub, Q4)
    with pytest.raises(RequestError, match=f"may mean {Q4}, {Q8}"):
        run("rm", "org/tiny-GGUF", "--yes")
    repo = CachedRepo("org/tiny-GGUF")
    run("rm", "hf.co/org/tiny-gguf:q4_k_m", "--yes")
    assert len(list(repo.blobs.iterdir())) == 1 and list(listed()) == [Q8]
    run("rm", "org/tiny-GGUF", "--yes")
    assert not repo.folder.exists()


def test_what_lies_beside_the_last_quantization_goes_only_by_the_repositorys_name(hub, repository):
    write_model(repository / "mmproj-F16.gguf", 2)
    run("pull", Q8)
    repo = CachedRepo("org/tiny-GGUF")
    projector = repo.snapshot(COMMIT) / "mmproj-F16.gguf"
    run("rm", Q8, "--yes")
    assert projector.exists() and not listed()
    run("rm", "org/tiny-GGUF", "--yes")
    assert not repo.folder.exists()


def test_the_gguf_files_in_a_checkpoints_folder_outlast_it(tiny, model_file):
    folder = copy_of(tiny, models_folder(None) / "plain")
    shutil.copy(model_file, folder / "mein Modell ü.GGUF")
    write_model(folder / "split.gguf" / "two.gguf", split_max_tensors=6)
    projector = shutil.copyfile(model_file, folder / "mmproj.gguf")
    others = {"plain/mein Modell ü.GGUF", "plain/split.gguf/two-00001-of-00002.gguf"}
    assert set(listed()) == {"plain", *others}
    run("rm", "plain", "--yes")
    assert set(listed()) == others and projector.exists() and not (folder / "config.json").exists()
    projector.unlink()
    for name in sorted(others):
        run("rm", name, "--yes")
    assert not folder.exists()


def test_a_files_name_in_an_error_cannot_disturb_a_terminal(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "\x1b[2J.gguf").touch()
    monkeypatch.setattr(sys, "argv", ["nybble", "rm", str(path)])
    monkeypatch.setattr("nybble.app.cli.main.set_up_console", lambda: None)
    with pytest.raises(SystemExit):
        main()
    assert r"/\x1b[2J.gguf is not a model" in capsys.readouterr().err


def test_a_blob_stays_while_another_model_needs_it(hub, repository):
    shutil.copy(repository / "tiny-Q4_K_M.gguf", repository / "tiny-Q8_0.gguf")
    [data] = {served_bytes(name) for name in (Q4, Q8, "org/tiny-copy:Q8_0")}
    shared = CachedRepo("org/tiny-GGUF").cache / "blobs" / "ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    for blob in list(shared.parents[2].glob("models--*/blobs/*")):  # as the library shares Xet's files
        blob.replace(shared)
        blob.symlink_to(f"../../blobs/ab/{shared.name}")
    stop(hub)
    for removed, left in ((Q4, Q8), (Q8, "org/tiny-copy:Q8_0")):
        run("rm", removed, "--yes")
        assert served_bytes(left) == data
    run("rm", "org/tiny-copy:Q8_0", "--yes")
    assert not shared.exists()


def test_nothing_outside_our_folders_is_removed(machine, store, tiny, model_file, tmp_path):
    outside = copy_of(tiny, tmp_path / "outside" / "model").parent
    shutil.copy(model_file, outside / "file.gguf")
    (machine / "linked").symlink_to(outside / "model")
    (machine / "linked.gguf").symlink_to(outside / "file.gguf")
    (machine / "through").symlink_to(outside)
    (machine / "org" / "plain" / "inner").symlink_to(outside)
    entry = open_source(Q4).path("tiny-Q4_K_M.gguf")
    entry.unlink()
    entry.symlink_to(outside / "file.gguf")
    before = state_of(outside), state_of(store)
    refusals = {
        "tiny": "ollama rm tiny:latest",
        "through/model": "through a link",
        "through/file.gguf": "through a link",
        str(outside / "model"): "removes no other",
        str(machine): "removes no other",
        "../../../outside/model": "no model|removes no other",
        "org": "no model",
        "": "no model",
    }
    for name, message in refusals.items():
        with pytest.raises(NybbleError, match=message):
            run("rm", name, "--yes")
    for name in ("linked", "linked.gguf", "org/plain", Q4):
        assert run("rm", name, "--yes").exit_code == 0 and name not in listed()
    assert (state_of(outside), state_of(store)) == before
