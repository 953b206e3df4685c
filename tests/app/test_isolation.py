"""One client's requests, however large or slow, leave the others theirs. benchmarks/isolation.py has the times."""

import asyncio
import json
import threading
from itertools import count

import psutil
import pytest

from nybble import RequestError, SamplingParams
from nybble.app.api.grammar_checker import GrammarChecker
from nybble.app.api.service import SizedThreadPools
from nybble.app.api.validation import refuse_too_many_containers
from nybble.app.chat.chat_format import detect_chat_format
from nybble.app.chat.request import ChatRequest, render_request
from nybble.app.hosting.engine_process import Inbox
from nybble.app.hosting.requests import EngineRequest
from nybble.engine import grammar_trial
from nybble.engine.limits import CacheGroup, Limits
from nybble.models.cancellation import check_cancelled
from nybble.models.checkpoint.source import open_source
from nybble.models.tokenization.tokenizer import load_tokenizer
from tests.app.serving import command_line, wait_for

LIMITS = Limits(
    vocab_size=9,
    max_model_len=999,
    max_num_seqs=8,
    max_num_batched_tokens=100,
    block_size=16,
    groups=(CacheGroup(None, 99),),
)


def test_large_work_holds_up_no_small_work_and_ends_with_its_caller():
    has_begun, has_ended = threading.Event(), threading.Event()

    def endless():
        try:
            while True:
                has_begun.set()
                check_cancelled()
        finally:
            has_ended.set()

    async def main():
        pools = SizedThreadPools()
        large = [asyncio.create_task(pools.run(7_000_000, endless)) for _ in range(8)]
        await asyncio.to_thread(has_begun.wait)
        assert [await pools.run(size, lambda: 1) for size in (100, 100_000, 1_000_000)] == [1] * 3
        assert not has_ended.is_set()
        for task in large:
            task.cancel()
        assert await pools.run(7_000_000, has_ended.is_set)

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize(("length", "n", "num_sent"), [(1, 1, 7), (1, 3, 2), (1, 8, 1), (150, 1, 2), (900, 1, 1)])
def test_many_prompts_leave_the_engine_room_for_another_caller(length, n, num_sent):
    inbox = Inbox([EngineRequest([5] * length, SamplingParams(n=n))] * 1024, LIMITS)
    assert len(list(inbox.next_commands(count()))) == num_sent


@pytest.mark.long
def test_slow_grammars_hold_up_no_other_and_end_with_their_callers(monkeypatch):
    def children():
        return [child for child in psutil.Process().children() if slow in command_line(child)]

    async def main():
        checker = GrammarChecker()
        waiting = [asyncio.create_task(checker.check(f"slow {number}", "tools")) for number in range(5)]
        await checker.check("quick", "tools")
        with pytest.raises(RequestError, match="tools cannot be enforced: bad"):
            await checker.check("bad", "tools")
        await asyncio.to_thread(wait_for, children)
        assert not any(task.done() for task in waiting)
        for task in waiting:
            task.cancel()
        await asyncio.to_thread(wait_for, lambda: not children())
        monkeypatch.setattr(grammar_trial, "TRIAL", "sys:exit")
        await checker.check("quick", "tools")  # it is remembered

    slow = "tests.children:grammar_trial"
    monkeypatch.setattr(grammar_trial, "TRIAL", slow)
    monkeypatch.setattr(
        "nybble.app.api.grammar_checker.ROUNDS", ((4, 8), (2, 600))
    )  # a busy machine is slow to start one
    asyncio.run(main())


def test_only_brackets_outside_strings_count_as_containers():
    texts = ['\\"[{\\', '"{', "\\"] * 150_000
    refuse_too_many_containers(json.dumps({"texts": texts, "lists": [[]] * 199_998}).encode())
    with pytest.raises(RequestError, match="200,000 objects"):
        refuse_too_many_containers(json.dumps({"texts": texts, "lists": [[]] * 199_999}).encode())


def test_only_colons_outside_strings_count_as_keys():
    body = {"text": '":' * 300_000, "wide": dict.fromkeys(range(249_998))}
    refuse_too_many_containers(json.dumps(body).encode())
    with pytest.raises(RequestError, match="250,000 keys"):
        refuse_too_many_containers(json.dumps(body | {"more": 1}).encode())


def test_many_prompts_with_one_form_are_all_answered_in_order(server):
    choices = [f"w{number}" for number in range(300)]
    body = {"prompt": [[5] * (1 + number % 9) for number in range(40)], "guided_choice": choices, "prompt_logprobs": 0}
    answers = server.http.post("/v1/completions", json=body | {"seed": 0}).json()["choices"]
    assert [len(answer["prompt_logprobs"]) for answer in answers] == [1 + number % 9 for number in range(40)]
    assert {answer["text"] for answer in answers} <= set(choices)


def test_a_reply_that_is_sent_in_pieces_is_the_one_that_a_stream_adds_up_to(server):
    body = {"prompt": ["é" * 400, "Rain? " * 300], "echo": True, "logprobs": 20, "max_tokens": 150, "seed": 1}
    body |= {"ignore_eos": True, "prompt_logprobs": 20}
    reply = server.http.post("/v1/completions", json=body)
    assert "content-length" not in reply.headers
    lines = server.http.post("/v1/completions", json=body | {"stream": True}).text.splitlines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    for whole in reply.json()["choices"]:
        own = [chunk["logprobs"] for chunk in chunks if chunk["index"] == whole["index"]]
        assert len(whole["prompt_logprobs"]) + 150 == len(whole["logprobs"]["top_logprobs"])
        for key in ("tokens", "text_offset"):
            assert whole["logprobs"][key] == [value for logprobs in own for value in logprobs[key]]
        rated = zip(*(whole["logprobs"][key][1:] for key in ("tokens", "token_logprobs", "top_logprobs")), strict=True)
        assert all(top[token] >= logprob and len(top) > 10 for token, logprob, top in rated)


def test_end_users_share_no_cached_prompt(server):
    def num_cached(path="completions", **names):
        turns = [{"role": "user", "content": "My secret is long. " * 9}]
        body = {"messages": turns, "input": turns, "max_tokens": 1, "cache_control": {"type": "ephemeral"}, "seed": 0}
        body |= {"prompt": turns[0]["content"]} if path == "completions" else {}
        usage = server.http.post(f"/v1/{path}", json=body | names).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    for path in ("completions", "chat/completions", "responses", "messages"):
        a, b = f"a {path}", f"b {path}"
        callers = [{"user": a}, {"user": b}, {"user": a, "safety_identifier": b}, {"cache_salt": a}]
        callers += [{"user": a, "cache_salt": a}, *([{"metadata": {"user_id": "c"}}] if path == "messages" else [])]
        assert not any(num_cached(path, **caller) for caller in callers)
        assert all(num_cached(path, **caller) for caller in [*callers, {"safety_identifier": a}])


@pytest.mark.parametrize(
    "path", ["static/" + "a" * 5000, "assets/" + "a/" * 3000, "static/a%00b", "svelte/" + "é" * 200]
)
def test_no_file_has_an_impossible_name(server, path):
    assert server.http.get(f"/{path}").status_code == 404


def test_a_run_of_one_character_is_refused_without_tokenizing_all_of_it(server):
    reply = server.http.post("/tokenize", json={"prompt": "-" * 8_000_000})
    assert "more than 64000," in reply.json()["error"]["message"]


def test_a_chat_that_cannot_fit_is_refused_before_it_is_escaped(tiny, monkeypatch):
    def refuse(text):
        raise RequestError(f"{len(text)} characters")

    tokenizer = load_tokenizer(open_source(tiny), trust_remote_code=False)
    chat_format = detect_chat_format(tokenizer, [1])
    monkeypatch.setattr(tokenizer.escaper, "escape_message", lambda _: pytest.fail("escaped"))
    messages = [{"role": "user", "content": "</s>" * 1000}] * 300
    chat = ChatRequest(messages, {"continue_final_message": False}, [], "auto", True)
    with pytest.raises(RequestError, match="1200000 characters"):
        render_request(tokenizer, chat_format, chat, refuse)
