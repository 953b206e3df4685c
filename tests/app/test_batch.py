import asyncio
import json
import subprocess
from types import SimpleNamespace

import pytest

from nybble import LLM, OptionError, SamplingParams
from nybble.app.batch import run
from nybble.app.batch.lines import read_lines
from nybble.app.batch.results import Results
from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.engine_process import UnavailableError
from nybble.engine.options import EngineOptions
from tests.app.serving import EXACT_FLAGS, NYBBLE, wait_for
from tests.tiny import EXACT

RULES = ["Answer in rhyme, and at length. " * 2, "Never say the same word twice!! " * 2]
# Format version 1: what the first release wrote for this line and this model. It must still count as done.
OLD_LINE = '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
OLD_RESULT = '{"id": "batch_req_1_6cc3eccab9c5651a1970fbec72c5ab05", "custom_id": "a", "response": {}, "error": null}\n'


def chat(number):
    return [{"role": "system", "content": RULES[number % 2]}, {"role": "user", "content": f"№ {number}"}]


def request(number, **body):
    body = {"model": "gpt-4o", "messages": chat(number), "max_tokens": 100, "seed": number, "ignore_eos": True} | body
    return json.dumps({"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body})


@pytest.mark.long
def test_a_killed_run_resumes_and_bad_lines_fail_alone(tiny, tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bad = ["{broken", request(0), request(100, temperature=-1), request(101, messages=chat(1) * 9), "[]"]
    lines = [*map(request, range(20)), "", *bad, *map(request, range(20, 60)), "  "]
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    command = [*NYBBLE, "batch", tiny, source, out, *EXACT_FLAGS, "--max-num-seqs", "2", "--num-blocks", "40", "--json"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: out.exists() and out.read_bytes().count(b'"error": null') >= 4)
        first.kill()
    early = [json.loads(each) for each in out.read_bytes().split(b"\n")[:-1] if b'"error": null' in each]
    with out.open("ab") as file:
        file.write(b'{"id": "batch_req_1_0123", "cus')
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    counts, results = json.loads(done.stdout), [json.loads(each) for each in out.read_text().splitlines()]
    assert (counts["resumed"], counts["answered"], counts["failed"]) == (len(early), 60 - len(early), 5)
    assert len(early) < 60 and all(each in results for each in early)
    # The cache is too small for both prefixes, so these hits come from the order.
    assert counts["cached_tokens"] > counts["prompt_tokens"] / 2 and "65/65" in done.stderr and "gpt-4o" in done.stderr
    failed, good = results[20:25], results[:20] + results[25:]
    assert [each["error"]["message"].partition(":")[0] for each in failed] == [f"Line {n}" for n in range(22, 27)]
    assert [each["custom_id"] for each in good] == [f"r{number}" for number in range(60)]
    settings = [SamplingParams(max_tokens=100, seed=number, ignore_eos=True) for number in range(60)]
    expected = [each.outputs[0].text for each in LLM(tiny, **EXACT).chat([*map(chat, range(60))], settings)]
    assert [each["response"]["body"]["choices"][0]["message"]["content"] for each in good] == expected


def test_a_line_that_kills_the_engine_fails_alone(tmp_path, monkeypatch):
    async def start():
        return SimpleNamespace(info=SimpleNamespace(limits=SimpleNamespace(max_num_seqs=4)))

    async def answer(_, line):
        running.add(line.custom_id)
        await asyncio.sleep(0)
        dies = "r3" in running
        await asyncio.sleep(0)
        running.remove(line.custom_id)
        if dies:
            raise UnavailableError("The engine process stopped.")
        return {}

    running, source, out = set(), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    monkeypatch.setattr(run, "Appliance", lambda *_: SimpleNamespace(start=start, problem=None, close=lambda: None))
    monkeypatch.setattr(run._Run, "_answer", answer)
    source.write_text("\n".join(map(request, range(12))))
    counts = run.run_batch(ModelEntry("gpt-4o", "tiny", EngineOptions()), source, out, False, 60)
    assert [each["custom_id"] for each in map(json.loads, out.read_text().splitlines()) if each["error"]] == ["r3"]
    assert (counts["answered"], counts["unfinished"]) == (11, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n"])
def test_files_as_people_save_them(tmp_path, encoding, ending):
    text = OLD_LINE.replace("Hi", "é\u2028🦙") + ending + request(1) + ending
    (path := tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
    first, second = read_lines(path, "")
    assert (first.body, first.error, second.custom_id, second.error) == ({"prompt": "é\u2028🦙"}, None, "r1", None)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\n", "no requests"), (b"\x1f\x8b", "gzip"), (b"[{}]", "one JSON value"), (b'{\n"a": 1}', "one JSON value")],
)
def test_files_that_are_not_jsonl(tmp_path, data, message):
    (path := tmp_path / "in.jsonl").write_bytes(data)
    with pytest.raises(OptionError, match=message):
        read_lines(path, "")


def test_version_1_results_resume_and_other_files_are_left_alone(tmp_path):
    (source := tmp_path / "in.jsonl").write_text(OLD_LINE)
    (out := tmp_path / "out.jsonl").write_text(OLD_RESULT)
    [line], [of_other_model] = read_lines(source, "tiny None"), read_lines(source, "tiny int4")
    results = Results(out, {line.id}, False)
    assert line.id in results
    with pytest.raises(OptionError, match="Another nybble batch"):
        Results(out, {line.id}, False)
    results.close()
    for text, wanted in [("My notes\n", line), (OLD_RESULT, of_other_model)]:
        out.write_text(text)
        with pytest.raises(OptionError, match="--overwrite"):
            Results(out, {wanted.id}, False)
        assert out.read_text() == text
