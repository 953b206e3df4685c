"""What a graph needs of a step, and what the engine does with one."""

import contextlib
import gc
from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.interpreter import GridExecutor

from nybble import LLM, SamplingParams
from nybble.app.bench.gpu.shapes import LLAMA_8B, WEIGHT_TYPES
from nybble.app.bench.gpu.steps import blank_forward
from nybble.engine import loading
from nybble.engine.batches import Run
from nybble.kernels.backend import CaptureError
from nybble.kernels.triton.graphs import Graphs
from tests.engine.test_sampler import draws_of
from tests.kernels.triton.launches import meta_backend
from tests.tiny import EXACT, oracle_greedy, tokens_of, write_tiny

interpreted = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="watches the interpreter's launches")
TRITON = EXACT | {"backend": "triton", "num_blocks": 8}


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1, tokenizer=False)


@pytest.fixture
def launches_of(monkeypatch):
    """Runs nothing. On the meta device, any read of a tensor on the host raises."""

    def watch(work):
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(GridExecutor, "__call__", lambda self, *args, **kwargs: seen.append((self, args, kwargs)))
            work()
        return [(each.fn.__name__, each.grid, describe(args), kwargs) for each, args, kwargs in seen]

    def describe(value):
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride(), value.storage_offset(), value.dtype
        return [*map(describe, value)] if type(value) is tuple else value

    return watch


def runs_of(*chunks):
    return [Run([7] * size, start, [array("i", range(1, (start + size) // 16 + 2))]) for start, size in chunks]


@interpreted
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
@pytest.mark.parametrize("weights", WEIGHT_TYPES)
def test_a_layer_of_a_decode_step_takes_at_most_ten_launches(launches_of, target, weights):
    backend = meta_backend(target, torch.float16)
    one, two = (
        blank_forward(backend, replace(LLAMA_8B, num_layers=count).config, WEIGHT_TYPES[weights]) for count in (1, 2)
    )
    for runs in (runs_of((1000, 1)), runs_of(*[(20, 1)] * 64), runs_of(*[(3000, 4)] * 16)):
        assert 9 <= len(launches_of(lambda runs=runs: two(runs))) - len(launches_of(lambda runs=runs: one(runs))) <= 10


@interpreted
def test_two_batches_of_one_bucket_make_the_same_launches_and_read_nothing_back(launches_of):
    forward = blank_forward(meta_backend("sm_90", torch.float16), replace(LLAMA_8B, num_layers=1).config)
    plain, drafted = runs_of(*[(600 + at, 1) for at in range(24)]), runs_of((1000, 9), (3, 1), (40, 7))
    assert launches_of(lambda: forward(plain)) == launches_of(lambda: forward(drafted))
    assert launches_of(lambda: forward(plain)) != launches_of(lambda: forward(plain[:16]))


@interpreted
def test_sampling_reads_nothing_back_until_it_is_finished(launches_of):
    forward = blank_forward(meta_backend("sm_90", torch.float16), replace(LLAMA_8B, num_layers=1).config)
    chosen = torch.empty(2, dtype=torch.long, device="meta")
    penalties = {"repetition_penalty": 2, "presence_penalty": 1, "logit_bias": {3: 1}, "min_tokens": 5, "ends": [1]}
    draws = [each._replace(unseen=(chosen, 1)) for each in draws_of(1, top_k=9, top_p=0.9, logprobs=3, **penalties)]
    draws += draws_of(1, use_beam_search=True, n=2)
    assert launches_of(lambda: forward.choose(torch.empty(2, 4096, dtype=torch.float16, device="meta"), draws))


def test_replays_of_padded_steps_with_drafts_equal_transformers(one_layer):
    prompts, params = [[5, 6, 5, 6, 5], [9, 3], [4]], SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    llm = LLM(one_layer, **TRITON, speculative_model=one_layer, num_speculative_tokens=1)
    assert tokens_of(llm.generate(prompts, params)) == oracle_greedy(one_layer, prompts, 6, eos_token_id=None)
    assert llm.stats()["num_replayed_steps"] > 0 and llm.stats()["num_accepted_tokens"] > 0


def test_replays_of_the_sampler_read_each_steps_own_settings(one_layer):
    """Rows come and go within a bucket of four, with the next step always launched ahead."""
    settings = [{"top_p": 0.9, "temperature": 2}, {"temperature": 0}, {"top_k": 9}, {"presence_penalty": 2}]
    params = [
        SamplingParams(max_tokens=9 - 2 * at, seed=at, ignore_eos=True, **each) for at, each in enumerate(settings)
    ]
    got = LLM(one_layer, **TRITON, async_scheduling=True).generate([[5], [6], [7], [8]], params)
    assert tokens_of(got) == tokens_of(LLM(one_layer, **EXACT).generate([[5], [6], [7], [8]], params))


def test_a_start_as_on_a_card_rehearses_captures_and_warms_up(one_layer, monkeypatch):
    monkeypatch.setattr(loading, "is_rehearsed", lambda device: True)
    monkeypatch.setattr(loading, "peak_bytes", lambda work, device: work() or 0)
    llm = LLM(one_layer, **TRITON, max_num_seqs=2, max_num_batched_tokens=2, max_model_len=8, async_scheduling=True)
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    assert tokens_of(llm.generate([5, 6], params)) == oracle_greedy(one_layer, [[5, 6]], 3, eos_token_id=None)
    assert llm.stats()["num_replayed_steps"] == 1, "the largest step was captured at start-up"
    llm._engine._is_on_gpu = True
    llm._engine.warm_up()
    assert tokens_of(llm.generate([5, 6], params)) == oracle_greedy(one_layer, [[5, 6]], 3, eos_token_id=None)


def test_a_failed_capture_warns_once_and_the_answer_is_right(one_layer, monkeypatch):
    def refuse(step):
        raise CaptureError("out of memory")

    llm = LLM(one_layer, **TRITON)
    monkeypatch.setattr(llm._engine.runner.model.backend, "record", refuse)
    with pytest.warns(UserWarning, match=r"could not be captured.*out of memory") as caught:
        results = llm.generate([5], SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))
    assert tokens_of(results) == oracle_greedy(one_layer, [[5]], 4, eos_token_id=None)
    assert len(caught) == 1 and llm.stats()["num_replayed_steps"] == 0


def test_graphs_share_a_pool_while_one_lives_and_a_capture_always_ends(monkeypatch):
    events, stream = [], SimpleNamespace(wait_stream=lambda other: None)

    class FakeGraph:
        def capture_begin(self, pool, capture_error_mode):
            self.own_pool = pool
            events.append("begin")

        def capture_end(self):
            events.append("end")

        def replay(self):
            events.append("replay")

        def pool(self):
            return self.own_pool

    def fail():
        raise RuntimeError("operation not permitted\nand advice")

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    graphs = Graphs(torch.device("cuda"))
    first, second = graphs.capture(gc.isenabled), graphs.capture(gc.isenabled)
    assert (pool := first.graph.pool()) is second.graph.pool() and first.result is False
    del first, second
    assert graphs.capture(gc.isenabled).graph.pool() is not pool
    with pytest.raises(CaptureError, match=r"^operation not permitted$"):
        graphs.capture(fail)
    assert events == ["begin", "end", "replay"] * 3 + ["begin", "end"] and gc.isenabled()
