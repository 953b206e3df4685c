import asyncio
import errno
import json
import os
import shutil
import signal
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from nybble import LLM, CheckpointError, OptionError, SamplingParams
from nybble.app.batch import run
from nybble.app.batch.identity import model_key
from nybble.app.batch.lines import read_lines
from nybble.app.batch.results import ResultsFile
from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.engine_process import UnavailableError
from nybble.engine.options import EngineOptions
from tests.app.serving import EXACT_FLAGS, NYBBLE, nybble_after
from tests.tiny import EXACT

# batch-results-1.jsonl is as the first release wrote it, for a model in a folder named "tiny".
FIXTURES = Path(__file__).parent / "fixtures"
RULES = ["Answer in rhyme, and at length. " * 2, "Never say the same word twice!! " * 2]
# Format version 1: what the first release wrote for this line and this model. It must still count as done.
OLD_LINE = '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
OLD_RESULT = '{"id": "batch_req_1_6cc3eccab9c5651a1970fbec72c5ab05", "custom_id": "a", "response": {}, "error": null}\n'
KILL_AFTER_FOUR_ANSWERS = """
import os
write, written = os.write, bytearray()
def write_and_die(descriptor, data):
    num_bytes = write(descriptor, data)
    written.extend(data)
    if written.count(b'"error": null') >= 4:
        os.kill(os.getpid(), 9)
    return num_bytes
os.write = write_and_die
"""


def chat(number):
    return [{"role": "system", "content": RULES[number % 2]}, {"role": "user", "content": f"№ {number}"}]


def request(number, **body):
    body = {"model": "gpt-4o", "messages": chat(number), "max_tokens": 100, "seed": number, "ignore_eos": True} | body
    return json.dumps({"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body})


@pytest.fixture
def box(tmp_path, monkeypatch):
    """Runs a batch with no engine."""

    async def start():
        return SimpleNamespace(info=SimpleNamespace(limits=SimpleNamespace(max_num_seqs=4)))

    async def answer(_, line):
        return {"text": "a" * 1000}

    def run_batch(model="a/tiny", template=None, overwrite=False, **options):
        entry = ModelEntry("gpt-4o", str(tmp_path / model), EngineOptions(**options), template)
        return run.run_batch(entry, box.source, box.out, overwrite, 60)

    for name in "ab":
        (tmp_path / name / "tiny").mkdir(parents=True)
        (tmp_path / name / "tiny" / "model.safetensors").write_text(name)
    manager = SimpleNamespace(start=start, problem=None, current=SimpleNamespace(model=object()), close=lambda: None)
    monkeypatch.setattr(run, "ModelManager", lambda *_: manager)
    monkeypatch.setattr(run.BatchRunner, "_answer", answer)
    box = SimpleNamespace(source=tmp_path / "in.jsonl", out=tmp_path / "out.jsonl", run=run_batch, manager=manager)
    box.source.write_text("\n".join(map(request, range(6))))
    return box


@pytest.mark.long
def test_a_killed_run_resumes_and_bad_lines_fail_alone(tiny, tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bad = ["{broken", request(0), request(100, temperature=-1), request(101, messages=chat(1) * 9), "[]"]
    lines = [*map(request, range(20)), "", *bad, *map(request, range(20, 60)), "  "]
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    arguments = ["batch", tiny, source, out, *EXACT_FLAGS, "--max-num-seqs", "2", "--num-blocks", "40", "--json"]
    assert subprocess.run([*nybble_after(KILL_AFTER_FOUR_ANSWERS), *arguments]).returncode == -signal.SIGKILL
    early = [json.loads(line) for line in out.read_bytes().split(b"\n")[:-1] if b'"error": null' in line]
    with out.open("ab") as file:
        file.write(b'{"id": "batch_req_2_0123", "cus')
    done = subprocess.run([*NYBBLE, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and "5 of the requests were refused" in done.stderr
    counts, results = json.loads(done.stdout), [json.loads(line) for line in out.read_text().splitlines()]
    assert (counts["resumed"], counts["answered"], counts["failed"]) == (len(early), 60 - len(early), 5)
    assert 4 <= len(early) < 60 and all(result in results for result in early)
    # The cache is too small for both prefixes, so these hits come from the order.
    assert counts["cached_tokens"] > counts["prompt_tokens"] / 2 and "65/65" in done.stderr and "gpt-4o" in done.stderr
    failed, good = results[20:25], results[:20] + results[25:]
    assert [result["error"]["message"].partition(":")[0] for result in failed] == [f"Line {n}" for n in range(22, 27)]
    assert [result["custom_id"] for result in good] == [f"r{number}" for number in range(60)]
    settings = [SamplingParams(max_tokens=100, seed=number, ignore_eos=True) for number in range(60)]
    expected = [result.outputs[0].text for result in LLM(tiny, **EXACT).chat([*map(chat, range(60))], settings)]
    assert [result["response"]["body"]["choices"][0]["message"]["content"] for result in good] == expected


def test_a_run_that_lacked_gpu_memory_can_resume_with_weights_on_the_host(tiny):
    def key(**options):
        return model_key(ModelEntry("tiny", str(tiny), EngineOptions(**options)), [])

    assert key(cpu_offload_gb=4) == key() != key(quantization="int4")


def test_a_line_that_kills_the_engine_fails_alone(box, monkeypatch):
    async def answer(_, line):
        running.add(line.custom_id)
        await asyncio.sleep(0)
        dies = "r3" in running
        await asyncio.sleep(0)
        running.remove(line.custom_id)
        if dies:
            raise UnavailableError("The engine process stopped.")
        return {}

    running, out = set(), box.out
    monkeypatch.setattr(run.BatchRunner, "_answer", answer)
    box.source.write_text("\n".join(map(request, range(12))))
    counts = box.run()
    assert [result["custom_id"] for result in map(json.loads, out.read_text().splitlines()) if result["error"]] == [
        "r3"
    ]
    assert (counts["answered"], counts["unfinished"]) == (11, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n"])
def test_files_as_people_save_them(tmp_path, encoding, ending):
    text = OLD_LINE.replace("Hi", "é\u2028🦙") + ending + request(1) + ending
    (path := tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
    first, second = read_lines(path)
    assert (first.body, first.error, second.custom_id, second.error) == ({"prompt": "é\u2028🦙"}, None, "r1", None)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "no requests"),
        (b"\x1f\x8b", "not UTF-8 at byte 1"),
        ('{"é": 1}'.encode("cp1252"), "not UTF-8 at byte 2"),
        (b"[{}]", "one JSON value"),
        (b'{\n"a": 1}', "one JSON value"),
    ],
)
def test_files_that_are_not_jsonl(tmp_path, data, message):
    (path := tmp_path / "in.jsonl").write_bytes(data)
    with pytest.raises(OptionError, match=message):
        read_lines(path)


@pytest.mark.parametrize(
    "change", [{"model": "b/tiny"}, {"template": "{{ 1 }}"}, {"seed": 1}, {"dtype": "float32"}, {"max_model_len": 9}]
)
def test_answers_are_not_kept_for_another_model_template_or_option(box, change):
    box.run()
    before = box.out.read_bytes()
    with pytest.raises(OptionError, match="--overwrite"):
        box.run(**change)
    assert box.out.read_bytes() == before
    assert box.run(**change, overwrite=True)["answered"] == len(box.out.read_bytes().splitlines()) == 6


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja", "generation_config.json"])
def test_answers_follow_the_models_contents_and_not_its_path(box, tmp_path, name):
    box.out = tmp_path / "a" / "tiny" / "results.json"
    box.run()
    (tmp_path / "a" / "tiny" / "README.md").write_text("Notes")
    assert box.run(threads=1, num_blocks=9)["resumed"] == 6
    box.out = box.out.rename(tmp_path / "out.jsonl")
    moved = shutil.copytree(tmp_path / "a" / "tiny", tmp_path / "moved")
    assert box.run("moved")["resumed"] == 6
    (moved / name).write_text("b")
    with pytest.raises(OptionError, match="--overwrite"):
        box.run("moved")


def test_answers_follow_what_a_generation_config_holds(box, tmp_path):
    for name in "ab":
        (tmp_path / name / "generation_config.json").write_text('{"top_k": 5}')
    box.run(generation_config=str(tmp_path / "a"))
    assert box.run(generation_config=str(tmp_path / "b"))["resumed"] == 6
    (tmp_path / "a" / "generation_config.json").write_text('{"top_k": 6}')
    for choice in (str(tmp_path / "a"), "vllm", "auto"):
        with pytest.raises(OptionError, match="--overwrite"):
            box.run(generation_config=choice)


def test_a_run_stops_if_a_new_engine_has_read_other_files(box, tmp_path, monkeypatch):
    async def answer(_, line):
        (tmp_path / "a" / "tiny" / "model.safetensors").write_text("trained further")
        box.manager.current.model = object()
        return {}

    monkeypatch.setattr(run.BatchRunner, "_answer", answer)
    with pytest.raises(CheckpointError, match="changed during the run"):
        box.run()
    assert len(box.out.read_bytes().splitlines()) == 1


def test_version_1_results_resume_unless_they_are_another_models(box, tmp_path):
    box.source.write_text(OLD_LINE)
    of_a = OLD_RESULT.replace("{}", json.dumps({"body": {"model": str(tmp_path / "a" / "tiny")}}))
    for text, change in [("My notes\n", {}), (OLD_RESULT, {"quantization": "int4"}), (of_a, {"model": "b/tiny"})]:
        box.out.write_text(text)
        with pytest.raises(OptionError, match="--overwrite"):
            box.run(**change)
        assert box.out.read_text() == text
    os.utime(box.out, (0, 0))  # the weights are newer
    with pytest.raises(OptionError, match="--overwrite"):
        box.run()
    box.out.write_text(of_a)
    with pytest.warns(UserWarning, match="did not record"):
        assert box.run()["resumed"] == 1
    result = json.loads(box.out.read_text())
    assert result["id"].startswith("batch_req_2_") and result["response"] == json.loads(of_a)["response"]
    assert box.run()["resumed"] == 1


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_results_that_the_first_release_wrote_resume(box, encoding, ending):
    requests = (FIXTURES / "batch-requests.jsonl").read_text("utf-8")
    box.source.write_bytes(requests.replace("\n", ending).encode(encoding))
    box.out.write_bytes((FIXTURES / "batch-results-1.jsonl").read_bytes())
    box.out.chmod(0o640)
    before = [json.loads(line) for line in box.out.read_bytes().splitlines()]
    with pytest.warns(UserWarning, match="did not record"):
        counts = box.run()
    after = [json.loads(line) for line in box.out.read_bytes().splitlines()]
    assert (counts["resumed"], counts["answered"]) == (4, 1)  # the line that it refused is tried again
    assert [result["custom_id"] for result in after] == ["chat", "completion", "refused", "response", 5]
    assert [old["response"] == new["response"] for old, new in zip(before, after, strict=True)] == [1, 1, 0, 1, 1]
    assert box.out.stat().st_mode & 0o777 == 0o640
    assert box.run()["resumed"] == 5


def test_two_runs_do_not_share_a_file(box):
    with closing(ResultsFile(box.out, lambda _: None, False)), pytest.raises(OptionError, match="Another nybble batch"):
        box.run()


@pytest.mark.parametrize(("room_bytes", "num_kept"), [(3000, 2), (9000, 6)])
def test_a_full_disk_keeps_whole_answers_and_no_hidden_file(box, tmp_path, monkeypatch, room_bytes, num_kept):
    def write(descriptor, data, real_write=os.write):
        free = room_bytes - sum(path.stat().st_size for path in tmp_path.glob("*out.jsonl*"))
        if free <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_write(descriptor, data[:free])

    with monkeypatch.context() as patch, pytest.raises(OptionError, match="No space left"):
        patch.setattr(os, "write", write)
        box.run()
    assert list(tmp_path.glob("*out.jsonl*")) == [box.out]
    assert len([json.loads(line) for line in box.out.read_text().splitlines()]) == num_kept
    assert box.run()["resumed"] == num_kept
    assert [json.loads(line)["custom_id"] for line in box.out.read_text().splitlines()] == [f"r{n}" for n in range(6)]
