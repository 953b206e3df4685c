"""Planning a step while the last one runs, and swapping beside it, change no answer."""

import random

import pytest
import torch

from nybble import LLM, SamplingParams
from nybble.engine import kv_cache
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.engine.plan import Move
from tests.tiny import random_tokens, write_tiny

CPU = {"backend": "cpu", "threads": 1, "block_size": 4}
SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.8, "logprobs": 2, "stop_token_ids": list(range(2, 12))},
    {"repetition_penalty": 5, "frequency_penalty": 2, "presence_penalty": 1, "logit_bias": {7: 12, 8: 12}},
    {"min_tokens": 9, "logit_bias": {1: 100}},
    {"stop": ["e", "a"]},
    {"n": 2, "max_tokens": 3},
    {"n": 2, "max_tokens": 3, "use_beam_search": True},
]


def answers_with_aborts(engine):
    """Requests arrive over time, and some are aborted after a given number of tokens."""
    rng, answers, num_ahead = random.Random(0), {}, 0
    arrivals = {9 * index: index for index in range(28)}
    for step in range(10**4):
        if (index := arrivals.pop(step, None)) is not None:
            params = SamplingParams(**{"max_tokens": 40, "seed": index} | SETTINGS[index % len(SETTINGS)])
            engine.scheduler.add(engine.new_request(index, random_tokens(rng.randint(1, 30), index % 3), params))
        for update in engine.step():
            choices = answers.setdefault((update.request_id, update.index), [])
            choices += [(choice, update.text, update.finish_reason) for choice in update.choices]
            if update.request_id % 5 == 0 and len(choices) == 6:
                engine.scheduler.abort(update.request_id)
        num_ahead += engine._ahead is not None
        if not (arrivals or engine.has_work):
            return answers, num_ahead
    raise AssertionError("no progress")


@pytest.mark.parametrize(("family", "mode"), [("llama", "swap"), ("mistral", "recompute")])
def test_overlap_gives_the_plain_loops_answers_through_aborts_and_preemption(tmp_path, family, mode):
    write_tiny(tmp_path, family, **{"sliding_window": 26} if family == "mistral" else {})
    options = {**CPU, "num_blocks": 19, "preemption_mode": mode}
    plain, overlapped = (Engine(tmp_path, EngineOptions(**options, async_scheduling=each)) for each in (False, True))
    (expected, never), (got, num_ahead) = answers_with_aborts(plain), answers_with_aborts(overlapped)
    assert got == expected
    stats = overlapped.stats()
    assert never == 0 and num_ahead > stats["num_steps"] / 2
    assert stats["num_preemptions"] > 0 and stats["num_used_blocks"] == 0


def test_a_step_is_launched_before_the_last_one_is_read(tiny, monkeypatch):
    llm, events = LLM(tiny, **CPU, async_scheduling=True), []
    for name in ("launch", "wait"):
        real = getattr(llm._engine.runner, name)
        monkeypatch.setattr(
            llm._engine.runner, name, lambda *a, name=name, real=real, **k: events.append(name) or real(*a, **k)
        )
    llm.generate([5, 6], SamplingParams(max_tokens=4, ignore_eos=True))
    assert events == ["launch", "wait", "launch", "launch", "wait", "launch", "wait", "wait"]


def test_an_interruption_forgets_the_step_ahead(tiny, monkeypatch):
    llm, params = LLM(tiny, **CPU, async_scheduling=True), SamplingParams(max_tokens=9, seed=0, ignore_eos=True)
    expected, wait = llm.generate([5, 6], params), llm._engine.runner.wait

    def interrupt(launch):
        if llm._engine._ahead:
            raise KeyboardInterrupt
        return wait(launch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine.runner, "wait", interrupt)
        llm.generate([7], params)
    assert llm.generate([5, 6], params) == expected and llm.stats()["num_used_blocks"] == 0


class SlowestStream:
    """Does nothing until something waits for it."""

    is_idle = False

    def __init__(self, device):
        self.queued = []

    def run(self, work):
        self.queued.append(work)
        return lambda: None

    def join(self):
        while self.queued:
            self.queued.pop(0)()

    finish = join


def test_no_step_overwrites_a_block_that_is_still_being_swapped_out(tiny, monkeypatch):
    prompts = [random_tokens(length, length) for length in (9, 14, 23, 18, 30)]
    params = [SamplingParams(max_tokens=25, seed=0, logprobs=1, ignore_eos=True, n=1 + index % 2) for index in range(5)]
    expected = LLM(tiny, **CPU).generate(prompts, params)
    monkeypatch.setattr(kv_cache, "SideStream", SlowestStream)
    llm = LLM(tiny, **CPU, num_blocks=28, preemption_mode="swap")
    assert llm.generate(prompts, params) == expected
    assert llm.stats()["num_swapped_blocks"] > 10
    monkeypatch.setattr(kv_cache.KvCache, "before_writing", lambda self, chunks: None)
    assert LLM(tiny, **CPU, num_blocks=28, preemption_mode="swap").generate(prompts, params) != expected


def test_moves_that_depend_on_each_other_are_made_in_order(tiny):
    cache, rng = LLM(tiny, **CPU, num_blocks=5, preemption_mode="swap")._engine.runner.cache, random.Random(0)
    device, host = list(range(6)), [None] * 6
    moves = [Move("swap out", block, block) for block in range(6)]
    moves += [Move(rng.choice(["copy", "copy", "copy", "swap in"]), *rng.sample(range(6), 2)) for _ in range(30)]
    for end in range(7, len(moves)):
        device[:] = range(6)
        for tensor in cache.tensors[0]:
            tensor.flatten(1)[:] = torch.arange(6)[:, None]
        for kind, source, target, _ in moves[:end]:
            (host if kind == "swap out" else device)[target] = (host if kind == "swap in" else device)[source]
        cache.move(moves[:end])
        assert all(tensor.flatten(1)[:, -1].tolist() == device for tensor in cache.tensors[0])
