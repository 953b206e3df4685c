"""Quantize jobs, and the child processes that they run in."""

import ast
import asyncio
import json
import re
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import fields
from pathlib import Path

import psutil
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from nybble.app.hosting.removal import plan_removal
from nybble.app.hosting.work import start_work
from nybble.app.quantize import quantize
from nybble.app.ui.quantize import view
from nybble.app.ui.quantize.jobs import QuantizeJobs, UnfinishedJob
from nybble.app.ui.quantize.reports import original_of, report_of
from nybble.app.ui.quantize.settings import JOB_VERSION, JobSettings
from nybble.app.ui.quantize.uploads import MAX_BYTES, Uploads
from nybble.app.ui.quantize.wording import in_fields
from nybble.app.ui.stored import StoredFileError
from nybble.errors import NybbleError, OptionError
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.pipeline.progress import Progress
from tests.app.serving import is_gone, wait_for
from tests.tiny import write_tiny

SETTINGS = JobSettings(model="unquantized", method="rtn")


def jobs_of(home):
    return QuantizeJobs(home.folder, home.library)


@pytest.fixture
def stored(home):
    (folder := home.folder / ".nybble" / "quantize").mkdir(parents=True)
    return shutil.copy(Path(__file__).parent / "fixtures" / "job-1.json", folder / "small.json")


@pytest.mark.slow
def test_a_cancelled_job_resumes_after_a_restart_and_writes_what_the_command_does(home, tmp_path):
    deep = write_tiny(home.folder / "deep", num_hidden_layers=12)

    async def cancel_midway():
        run = await (jobs := jobs_of(home)).start(
            JobSettings(model="deep", method="gptq", samples=2, uses_bundled_text=True)
        )
        with pytest.raises(NybbleError, match="one job runs at a time"):
            await jobs.start(SETTINGS)
        while not run.progress.activity.startswith("Quantizing layer") or " 1 of" in run.progress.activity:
            assert run.work.is_running, run.work.failure
            await asyncio.sleep(0.002)
        await jobs.cancel("deep-4bit-gptq")

    async def resume():
        run = await jobs_of(home).resume("deep-4bit-gptq")
        while run.work.is_running and not run.progress.fraction:
            await asyncio.sleep(0.002)
        first = run.progress
        await run.work.wait()
        assert run.work.failure is None and " 1 of" not in first.activity

    asyncio.run(cancel_midway())
    [paused] = jobs_of(home).unfinished()
    assert "Resume" in view.job_row(paused) and "deep-4bit-gptq" not in home.catalog.folders()
    asyncio.run(resume())
    assert not jobs_of(home).unfinished()

    quantize(deep, tmp_path / "out", method="gptq", calibration="bundled", samples=2, threads=1)
    result = home.library.find("deep-4bit-gptq")
    assert (result.folder / "model.safetensors").read_bytes() == (tmp_path / "out" / "model.safetensors").read_bytes()


@pytest.fixture
def child(monkeypatch):
    """In place of a job's process: a list of what it reports and raises."""

    async def events():
        for event in script:
            if isinstance(event, Exception):
                raise event
            yield event

    @asynccontextmanager
    async def start(*_, **__):
        yield events()

    monkeypatch.setattr("nybble.app.ui.quantize.jobs.start_work", start)
    return (script := [])


def finish(starting):
    async def wait():
        await (run := await starting).work.wait()
        return run.work.failure

    return asyncio.run(wait())


@pytest.mark.parametrize("settings", [SETTINGS, JobSettings(model="unquantized", method="rtn", for_engine="llama.cpp")])
def test_a_result_has_the_report_that_the_command_wrote_and_goes_with_all_its_files(home, settings):
    name, source = settings.result_name("small"), str(home.folder / "unquantized")
    written = quantize(**vars(settings.quantize_options(source, home.folder / name, home.catalog.first.options, None)))
    drawn = view.report_view(name, report_of(home.library.find(name)))
    assert f"{written.divergence.kl.mean:.3g}" in drawn and f"<td>1</td><td>{written.layers[1].own:.2%}</td>" in drawn
    ending, results = UnfinishedJob(name, settings, Progress("Measuring", 1, 0)), [home.library.find(name)]
    for jobs, action in (([ending], "Cancel"), ([], "Report")):
        lists = view.jobs_and_results(jobs, results, None, may_manage=True)
        assert lists.count("data-row") == 1 and action in lists
    assert original_of(name, home.library.models()) == "unquantized"
    plan_removal(name, home.folder).carry_out()
    assert [path.name for path in home.folder.iterdir()] == ["unquantized"]


def test_a_job_that_nybble_0_1_wrote_opens_and_can_be_discarded(home, stored):
    [paused] = jobs_of(home).unfinished()
    job = paused.settings.quantize_options("source", Path("out"), home.catalog.first.options, None)
    assert (job.method, job.target_size, job.format) == ("gptq", 250000, "compressed-tensors")
    assert paused.settings.model == "unquantized" and "for_engine" not in job.recipe()  # which keys its saved layers
    assert (paused.name, job.samples, job.calibration) == ("small", 8, "bundled")
    (foreign := home.folder / "small.partial").mkdir()
    with pytest.raises(NybbleError, match="paused job with other settings"):
        asyncio.run(jobs_of(home).start(SETTINGS, "small"))
    asyncio.run(jobs_of(home).discard("small"))
    assert not stored.exists() and foreign.exists()


def test_a_failed_job_stays_failed_in_the_new_format_and_other_settings_replace_it(home, stored, child):
    first = json.loads(stored.read_text())
    (home.folder / "small.partial").mkdir()
    child += [Progress("Quantizing", 0, None), OptionError("Use a lower --samples.")]
    finish(jobs_of(home).resume("small"))
    assert json.loads(stored.read_text()).items() >= (first | {"version": 2}).items()
    row = view.job_row(*jobs_of(home).unfinished())  # as after a restart
    assert "Failed" in row and "Use a lower “Samples of text”." in row
    child.pop()
    assert finish(jobs_of(home).start(SETTINGS, "small")) is None and not stored.exists()


def test_an_uploaded_file_is_kept_for_as_long_as_its_job(home, child):
    (app := FastAPI()).add_route("/", (uploads := Uploads(may_manage=True)).receive, methods=["POST"])
    assert TestClient(app).post("/", content=bytes(MAX_BYTES + 1)).status_code == 413
    upload = uploads.take(TestClient(app).post("/", params={"name": "../../my data.jsonl"}, content=b"{}").json())
    settings, jobs = SETTINGS.model_copy(update={"calibration_file": upload.place}), jobs_of(home)
    child.append(OptionError("It is empty."))
    finish(jobs.start(settings, "small", upload))
    assert jobs.refusal == "It is empty." and not jobs.unfinished() and not list(home.folder.rglob("*.jsonl"))
    child.insert(0, Progress("Quantizing", 0, None))
    finish(jobs.start(settings, "small", upload))
    [kept] = home.folder.glob(".nybble/**/*.jsonl")
    assert (kept.name, kept.read_bytes(), kept.stat().st_mode & 0o777) == ("my-data.jsonl", b"{}", 0o600)
    asyncio.run(jobs_of(home).discard("small"))
    assert not kept.exists()


def test_no_message_of_the_quantizer_names_a_flag_that_a_job_can_meet():
    assert in_fields("Use --method best --bits 8, or use --for llama.cpp or ollama or vllm. Use --device cpu.") == (
        "Use “Method: Best quality” and “Size: 8 bits”, or use “Where it will run: llama.cpp and Ollama or vLLM”. "
        "Use “Quantize on the CPU”."
    )
    never_set = {"tuning_steps", "seed", "max_shard_size", "threads", "trust_remote_code"}
    flags = {f"--{field.name}".replace("_", "-") for field in fields(QuantizeOptions) if field.name not in never_set}
    sources = (path.read_text() for path in (Path(__file__).parents[3] / "quant").rglob("*.py"))
    texts = [node.value for code in sources for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]
    messages = [text for text in texts if isinstance(text, str) and " --" in text]
    left = set(re.findall(r"--[\w-]+", " ".join(map(in_fields, messages))))
    assert len(messages) > 20 and not left & {*flags, "--for", "--asym", "--quantization"}


def test_a_newer_job_is_refused_and_kept(home, stored):
    stored.write_text(content := json.dumps({"version": JOB_VERSION + 1}))
    jobs = jobs_of(home)
    assert "newer nybble" in view.job_row(jobs.unfinished()[0])
    for attempt in (jobs.resume("small"), jobs.discard("small"), jobs.start(SETTINGS, "small")):
        with pytest.raises(StoredFileError, match="newer nybble"):
            asyncio.run(attempt)
    assert stored.read_text() == content


@pytest.mark.parametrize("name", ["../out", "a/b", "..", ".nybble", "~", "x.partial", "x" * 300, "unquantized", "link"])
def test_a_result_goes_only_to_a_new_folder_in_the_models_folder(home, tmp_path, name):
    (home.folder / "link").symlink_to(tmp_path / "elsewhere")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(NybbleError, match=r"The name must|already a model or a file"):
        asyncio.run(jobs_of(home).start(SETTINGS, name))
    assert set(tmp_path.rglob("*")) == before


def test_work_that_fails_leaves_no_traceback_in_the_log(capfd):
    async def work():
        async with start_work("tests.children:refuse_and_exit_slowly", {}) as events:
            with pytest.raises(NybbleError, match="No"):
                await events.receive_async()
            await asyncio.sleep(0.3)

    asyncio.run(work())
    assert not capfd.readouterr().err


def test_a_child_ends_when_its_parent_is_killed(tiny, tmp_path):
    script = (
        "import sys; from nybble.app.hosting.work import start_work\n"
        "list(start_work('nybble.app.quantize:quantize', dict(model=sys.argv[1], out=sys.argv[2])))"
    )
    with subprocess.Popen([sys.executable, "-c", script, tiny, tmp_path / "out"]) as parent:
        [child] = wait_for(psutil.Process(parent.pid).children)
        wait_for(lambda: child.num_threads() > 1)
        parent.kill()
    wait_for(lambda: is_gone(child))
    assert not (tmp_path / "out").exists()
