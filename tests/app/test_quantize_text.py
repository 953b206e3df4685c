"""Calibration text: users' files, the model's own, and the bundled one."""

import gzip
import json
import logging
import lzma
from datetime import datetime

import pytest
import torch
import transformers

from nybble import LLM, OptionError
from nybble.app.quantize import self_written, text_files
from nybble.app.quantize.calibration import Budget, from_bundle, from_file
from nybble.app.quantize.text_files import read_samples
from nybble.app.quantize.windows import Cutter
from nybble.models.tokenizer import load_tokenizer
from nybble.quant.checkpoint.source import open_source
from nybble.quant.layerwise.layer import Layer
from tests.quant.quantizing import run, same_tensors, write_jsonl
from tests.tiny import BOS, CHAT_TEMPLATE, VOCAB_SIZE, random_tokens, write_tiny, write_tokenizer

PROSE = "Zoë's café is on the corner of the square.\nIt opens at nine."
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
RECORDS = [{"text": PROSE}, {"messages": CHAT}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def notes(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nybble"), "propagate", True)
    caplog.set_level(logging.INFO, "nybble")
    return caplog


def cutter_of(folder, length):
    return Cutter(load_tokenizer(open_source(folder), False), VOCAB_SIZE, length, restarts=True)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.txt", LINES.encode("utf-16")),
        ("a.jsonl", LINES.replace("}\n", "},\n").encode()),
        ("a.jsonl", "\n".join("\ufeff" + line for line in LINES.splitlines()).encode()),
        ("a.jsonl", (LINES + '{"text": ""}\n{"text": null}\n').encode()),
        ("a.jsonl", f"```json\n// exported\n{LINES}{{}}\n```\n".encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
        ("a.json", json.dumps({"data": RECORDS}).encode()),
        ("a.json", json.dumps([PROSE, CHAT]).encode()),
        ("a.json", json.dumps([{"Text ": PROSE, "id": 1}, {"prompt": "Hi", "completion": "Hello"}]).encode()),
        ("a.json", json.dumps([{"content": PROSE}, {"instruction": "Hi", "input": "", "output": "Hello"}]).encode()),
        (
            "a.json",
            json.dumps(
                [PROSE, {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}]
            ).encode(),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_as_people_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_samples(tmp_path / name) == [PROSE, CHAT]


@pytest.mark.parametrize(
    ("content", "samples"),
    [
        ({"messages": [{"role": each["role"], "text": each["content"]} for each in CHAT]}, [CHAT]),
        ({"messages": [{**each, "from": None} for each in CHAT]}, [CHAT]),
        ({"system": "Be brief", "messages": CHAT}, [[{"role": "system", "content": "Be brief"}, *CHAT]]),
        ([{"from": "Ann", "text": "One"}, {"from": "Bo", "text": "Two"}], ["One", "Two"]),
        ({"input_ids": [1, 1, 5, 6, 1], "attention_mask": [0, 0, 1, 1, 0]}, [[5, 6]]),
    ],
    ids=["text for content", "null columns", "system apart", "letters", "padding"],
)
def test_records_lose_no_text_and_gain_none(tmp_path, content, samples):
    assert read_samples(write_jsonl(tmp_path / "a.json", [content])) == samples


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_as_people_save_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(PROSE.replace("\n", "\r\n").encode(encoding))
    assert read_samples(tmp_path / "a.txt") == [PROSE]


def test_windows_1252_is_read_with_a_warning(tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE.encode("cp1252"))
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read_samples(tmp_path / "a.txt") == [PROSE]


@pytest.mark.parametrize("as_list", [False, True])
def test_a_corpus_is_read_only_in_part(tmp_path, monkeypatch, as_list):
    monkeypatch.setattr(text_files, "LARGEST_READ_BYTES", 4000)
    (tmp_path / "a.json").write_text(json.dumps(RECORDS * 100) if as_list else LINES * 100)
    samples = read_samples(tmp_path / "a.json")
    assert 20 < len(samples) < 200 and samples == ([PROSE, CHAT] * 100)[: len(samples)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b'{"text": " "}', "is empty"),
        (b'{"text": "one"}\n{"text": "two\n', "not valid JSON at line 2"),
        (b'{"text": "one"}\n\n{"sentence": "two"}', "line 3, has the keys sentence"),
        (b'{"messages": "hello"}', "line 1, needs a list of messages"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "Sample 1 of .* only text"),
        (b'{"messages": [{"role": "user", "utterance": "Hi"}]}', "line 1, needs a list of messages"),
        (b'{"messages": [{"from": null, "value": "Hi"}]}', "line 1, needs a list of messages"),
        pytest.param(lzma.compress(b"Some text"), "compressed with xz", id="xz"),
        (b'{"input_ids": [5, 999]}', "token id 999"),
        (b"x", "no sample of more than one token"),
        (b"PAR1\x15\x04", "Parquet"),
        (b"some\x01 bytes\x00\x02", "binary"),
        ("Съешь же ещё этих булок".encode("cp1251"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(tiny, tmp_path, data, message):
    (text := tmp_path / "text").write_bytes(data)
    with pytest.raises(OptionError, match=message):
        run(tiny, tmp_path / "out", text)
    assert list(tmp_path.iterdir()) == [text]


def test_a_missing_file(tiny, tmp_path):
    with pytest.raises(OptionError, match=r"Cannot read .*absent\.txt: No such file"):
        run(tiny, tmp_path / "out", tmp_path / "absent.txt")


def test_every_sample_counts_whatever_its_length(tiny, tmp_path, notes):
    def quantized(name, first_seed):
        samples = [random_tokens(20, first_seed), random_tokens(400, 2), random_tokens(3000, 3)]
        text = write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": each} for each in samples])
        return run(tiny, tmp_path / name, text, samples=32, method="gptq")

    assert quantized("one", 0).calibration["num_tokens"] == 3420 and "3,420 tokens in 29 windows" in notes.text
    quantized("other", 1)
    assert not same_tensors(tmp_path / "one", tmp_path / "other")


def test_autoround_tunes_on_short_samples_that_outnumber_its_steps(tiny, tmp_path, monkeypatch):
    def layer(self, x):
        tuned_on.update([x.shape[1]] * torch.is_grad_enabled())
        return call(self, x)

    tuned_on, lengths, call = set(), range(10, 50), Layer.__call__
    monkeypatch.setattr(Layer, "__call__", layer)
    text = write_jsonl(tmp_path / "short.jsonl", [random_tokens(length, length) for length in lengths])
    run(tiny, tmp_path / "out", text, samples=16, method="autoround", tuning_steps=2)
    assert tuned_on == set(lengths)


def test_long_samples_share_the_budget_and_the_rest_is_held_back(tiny, tmp_path):
    samples = [random_tokens(3000, seed) for seed in range(3)]
    text = from_file(write_jsonl(tmp_path / "long.jsonl", samples), cutter_of(tiny, 100), Budget(400, 200))
    assert text.used.windows == [samples[0][:100], samples[1][:100], samples[2][:100], samples[0][100:200]]
    assert text.held_back.windows == [samples[1][100:200], samples[2][100:200]]


def test_conversations_take_the_chat_template_and_windows_the_start_token(folder, tmp_path):
    write_tokenizer(folder, adds_bos=True)
    text = from_file(write_jsonl(tmp_path / "a.jsonl", RECORDS), cutter_of(folder, 40), Budget(400, 40))
    first, chat, second = text.used.windows
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    assert oracle.decode(chat) == "user: Hi</s>assistant: Hello</s>"
    assert first + second[1:] == oracle.encode(PROSE) and second[0] == BOS and "bundled" in text.held_back.origin


def test_a_template_that_tells_the_date_gives_the_same_tokens_tomorrow(folder, tmp_path):
    write_tokenizer(folder, chat_template="{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE)
    cutter = cutter_of(folder, 64)
    text = cutter.tokenizer.decode(cutter.tokens(CHAT, "A chat", 64))
    assert datetime.fromisoformat(text[:10]).date() < datetime.now().date()


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_our_own_text_does_without_a_template_that_fails(folder, tmp_path, method):
    write_tokenizer(folder, chat_template="{{ raise_exception('A system message must come first') }}")
    with pytest.warns(UserWarning, match="must come first.* plain text"):
        run(folder, tmp_path / "out", None, seq_len=32, method=method)


def test_the_bundled_text_holds_some_back(tiny):
    text = from_bundle(cutter_of(tiny, 128), Budget(10**6, 10**6))
    assert text.used.num_tokens > 2 * text.held_back.num_tokens > 4000
    assert not {*map(tuple, text.used.windows)} & {*map(tuple, text.held_back.windows)}


def test_the_model_writes_its_own_text_from_the_seed(tiny, tmp_path):
    first, again, other = (
        run(tiny, tmp_path / name, None, seq_len=64, method="gptq", seed=seed).calibration
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert first == again != other
    assert first["text"] == "text that the model wrote" and first["num_tokens"] in (511, 512)


def test_writing_goes_on_where_it_was_interrupted(tiny, tmp_path, monkeypatch):
    def interrupt(progress):
        if progress.activity.startswith("Writing cal") and progress.fraction:
            raise KeyboardInterrupt

    monkeypatch.setitem(self_written.SEQUENCES_AT_ONCE, "cpu", 5)
    options, seen = {"calibration": None, "seq_len": 32, "method": "gptq"}, []
    with pytest.raises(KeyboardInterrupt):
        run(tiny, tmp_path / "out", on_progress=interrupt, **options)
    resumed = run(tiny, tmp_path / "out", on_progress=seen.append, **options)
    assert next(each for each in seen if each.activity.startswith("Writing cal")).fraction > 0
    assert resumed.calibration == run(tiny, tmp_path / "whole", **options).calibration


@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_a_model_without_a_tokenizer_writes_tokens(tmp_path, method):
    source = write_tiny(tmp_path / "source", tokenizer=False)
    assert "the model wrote" in run(source, tmp_path / "out", None, seq_len=32, method=method).text


@pytest.mark.parametrize(("fitting", "note"), [("int4", "as int4, to fit"), ("none", "does not fit in memory")])
def test_a_model_that_does_not_fit_is_converted_or_spared(tiny, tmp_path, monkeypatch, notes, fitting, note):
    def load(model, **options):
        if options["quantization"] != fitting:
            raise OptionError("The model needs more memory")
        return LLM(model, **options)

    monkeypatch.setattr(self_written, "LLM", load)
    report = run(tiny, tmp_path / "out", None, seq_len=32, method="gptq")
    assert note in notes.text and ("bundled" in report.calibration["text"]) == (fitting == "none")


def test_a_model_that_would_write_too_slowly_gets_the_bundled_text(tiny, tmp_path, monkeypatch, notes):
    monkeypatch.setattr(self_written, "LONGEST_WRITING_S", 0)
    assert "bundled" in run(tiny, tmp_path / "out", None, method="gptq").calibration["text"]
    assert "minutes to write its own" in notes.text
