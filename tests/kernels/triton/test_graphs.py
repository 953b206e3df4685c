"""What a graph needs of a step, and what the engine does with one."""

import contextlib
import gc
import random
from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from nybble import LLM, SamplingParams, StructuredOutputsParams
from nybble.app.bench.gpu.checkpoints import write_checkpoint
from nybble.app.bench.gpu.compile_only import blank_runner
from nybble.app.bench.gpu.shapes import LLAMA_8B, TINY
from nybble.engine import loading
from nybble.engine.batches import Buckets
from nybble.engine.plan import ChunkInput
from nybble.kernels.backend import CaptureError
from nybble.kernels.examples import ALL_TYPES, WEIGHT_TYPES
from nybble.kernels.triton.graphs import GpuGraphs
from tests.engine.simulation import limits_of
from tests.engine.test_sampler import rows_of
from tests.kernels.triton import launches
from tests.kernels.triton.launches import meta_backend, replace_launches
from tests.models.configs import write_family
from tests.tiny import EXACT, oracle_greedy, oracle_logits, random_tokens, relative_error, tokens_of, write_tiny

interpreted = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="watches the interpreter's launches")
TRITON = EXACT | {"backend": "triton", "num_blocks": 8}


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


@pytest.fixture
def launches_of(monkeypatch):
    """Runs nothing. On the meta device, any read of a tensor on the host raises."""

    def watch(work):
        seen = []
        with monkeypatch.context() as patch:
            replace_launches(patch, lambda self, *args, **kwargs: seen.append((self, args, kwargs)))
            work()
        return [(launch.fn.__name__, launch.grid, describe(args), kwargs) for launch, args, kwargs in seen]

    def describe(value):
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride(), value.storage_offset(), value.dtype
        return [*map(describe, value)] if type(value) is tuple else value

    return watch


def runs_of(*chunks):
    return [
        ChunkInput(array("i", [7] * size), start, [array("i", range(1, (start + size) // 16 + 2))], 0, 0)
        for start, size in chunks
    ]


@interpreted
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
@pytest.mark.parametrize("weights", [*WEIGHT_TYPES, "q4_k", "trellis3"])
def test_a_layer_of_a_decode_step_takes_at_most_ten_launches(launches_of, target, weights):
    backend = meta_backend(target, torch.float16)
    one, two = (
        blank_runner(backend, replace(LLAMA_8B, num_layers=count).config, ALL_TYPES[weights]).forward
        for count in (1, 2)
    )
    for runs in (runs_of((1000, 1)), runs_of(*[(20, 1)] * 64), runs_of(*[(3000, 1)] * 16)):
        assert 9 <= len(launches_of(lambda runs=runs: two(runs))) - len(launches_of(lambda runs=runs: one(runs))) <= 10


@interpreted
def test_two_batches_of_one_bucket_make_the_same_launches_and_read_nothing_back(launches_of):
    forward = blank_runner(meta_backend("sm_90", torch.float16), replace(LLAMA_8B, num_layers=1).config).forward

    def of(*chunks):
        return launches_of(lambda: forward(runs_of(*chunks), torch.empty(3, dtype=torch.int32, device="meta")))

    decodes = [(600 + at, 1) for at in range(24)]
    assert of(*decodes) == of(*[(3, 1)] * 21) != of(*decodes[:20])
    assert of((5000, 1100), *decodes) == of(*[(0, 5)] * 250) != of((0, 1024))


@interpreted
def test_sampling_reads_nothing_back_until_it_is_finished(launches_of):
    runner = blank_runner(meta_backend("sm_90", torch.float16), replace(LLAMA_8B, num_layers=1).config)
    penalties = {"repetition_penalty": 2, "presence_penalty": 1, "logit_bias": {3: 1}, "min_tokens": 5, "ends": [1]}
    rows = rows_of(1, top_k=9, top_p=0.9, logprobs=3, **penalties) + rows_of(1, use_beam_search=True, n=2)
    assert launches_of(lambda: runner.sampler.sample(runner.forward.hidden, [0, 1], rows))


@pytest.mark.parametrize("has_drafts", [False, True])
@pytest.mark.parametrize(("num_seqs", "num_tokens"), [(256, 2048), (1, 1), (7, 7), (100, 300)])
def test_every_step_fits_one_of_a_few_shapes_with_little_padding(num_seqs, num_tokens, has_drafts):
    limits = limits_of(max_num_seqs=num_seqs, max_num_batched_tokens=num_tokens, max_model_len=2**17)
    buckets, rng = Buckets(limits, has_drafts), random.Random(0)
    shapes = buckets.all_shapes()
    for _ in range(300):
        count = rng.randint(1, num_seqs)
        sizes = [rng.randint(1, max(min(rng.choice([1, 9, 2048]), num_tokens // count), 1)) for _ in range(count)]
        shape = buckets.shape_of([ChunkInput((), rng.choice([0, 9000]), (), 0, 0)] * count, sizes)
        assert shape in shapes and sum(sizes) <= shape.num_tokens <= max(1.25 * sum(sizes), 16)
        assert count + (sum(sizes) < shape.num_tokens) <= shape.num_sequences
    assert len(shapes) <= 122


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        *[pytest.param(name, marks=pytest.mark.long) for name in ("qwen3.5-moe", "gpt-oss")],
        *[pytest.param(name, marks=pytest.mark.slow) for name in ("nemotron-h", "lfm2-moe", "deepseek-v3")],
    ],
)
def test_a_replayed_padded_step_gives_the_logits_of_an_unpadded_one(tmp_path, family):
    """Three mixed steps of one bucket, with other chunks in other places. The last is a replay."""
    folder = write_tiny(tmp_path, num_hidden_layers=1) if family == "llama" else write_family(tmp_path, family)
    padded, unpadded = (LLM(folder, **TRITON, max_num_seqs=3)._engine._runner.forward for _ in "ab")
    unpadded.buckets, unpadded.graphs._capturer = None, None
    prompts, starts = [array("i", random_tokens(40, seed)) for seed in range(3)], [0, 0, 0]
    for sizes in ([2, 9, 1], [1, 0, 14], [6, 1, 3]):
        runs = [
            ChunkInput(
                prompt[start : start + size], start, [array("i", [2 * index + 1, 2 * index + 2])] * 2, 0, index + 1
            )
            for index, (prompt, start, size) in enumerate(zip(prompts, starts, sizes, strict=True))
            if size
        ]
        got, plain = (forward.logits(forward(runs)[0], range(sum(sizes))).cpu() for forward in (padded, unpadded))
        expected = [oracle_logits(folder, [*prompts[run.state - 1]])[run.start :][: len(run.token_ids)] for run in runs]
        assert relative_error(got, plain) < 1e-6 and relative_error(got, torch.cat(expected)) < 1e-4
        starts = [start + size for start, size in zip(starts, sizes, strict=True)]
    assert padded.graphs.num_replays == 1 and padded.num_padded_rows > 0 == unpadded.num_padded_rows


def test_replays_of_padded_steps_with_drafts_equal_transformers(one_layer):
    prompts, params = [[5, 6, 5, 6, 5], [9, 3], [4]], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    llm = LLM(one_layer, **TRITON, speculative_model=one_layer, num_speculative_tokens=1)
    assert tokens_of(llm.generate(prompts, params)) == oracle_greedy(one_layer, prompts, 8, eos_token_id=None)
    assert llm.stats()["num_replayed_steps"] > 0 and llm.stats()["num_accepted_tokens"] > 0


def test_no_setting_drops_a_step_out_of_its_graph(one_layer):
    """Rows come and go within a bucket of four, with the next step always launched ahead."""
    settings = [
        {"top_p": 0.9, "temperature": 2, "logprobs": 2, "repetition_penalty": 3, "max_tokens": 6},
        {"structured_outputs": StructuredOutputsParams(regex="[a-f]+"), "max_tokens": 6},
        {"top_k": 9, "min_tokens": 6, "max_tokens": 6, "logit_bias": {1: 50, 9: 3}},
        {"presence_penalty": 2, "frequency_penalty": 1, "logprobs": 0, "max_tokens": 3},
    ]
    prompts, params = [[5], [6], [7], [8]], [SamplingParams(seed=at, **fields) for at, fields in enumerate(settings)]
    llm = LLM(one_layer, **TRITON, async_scheduling=True)
    got, expected = llm.generate(prompts, params), LLM(one_layer, **EXACT).generate(prompts, params)
    assert tokens_of(got) == tokens_of(expected)
    for ours, theirs in zip(got[0].outputs[0].logprobs, expected[0].outputs[0].logprobs, strict=True):
        assert {token: rated.rank for token, rated in ours.items()} == {
            key: rated.rank for key, rated in theirs.items()
        }
    assert llm._engine._runner.sampler.graphs.num_replays == llm.stats()["num_steps"] - 2


@pytest.mark.long
def test_a_start_as_on_a_gpu_profiles_checks_and_captures(one_layer, monkeypatch):
    monkeypatch.setattr(loading, "is_profiled", lambda device: True)
    monkeypatch.setattr(loading, "peak_bytes", lambda prepare, work, device: work(prepare()) or 0)
    llm = LLM(one_layer, **TRITON, max_num_seqs=2, max_num_batched_tokens=2, max_model_len=8, async_scheduling=True)
    llm._engine.prepare_steps()
    assert llm._engine.memory.step_bytes > loading.LATER_KERNELS_BYTES + loading.graph_bytes(llm._engine._runner) > 0
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    assert tokens_of(llm.generate([5, 6], params)) == oracle_greedy(one_layer, [[5, 6]], 3, eos_token_id=None)
    assert llm.stats()["num_replayed_steps"] == llm.stats()["num_steps"]


@pytest.mark.long
def test_after_warm_up_every_step_is_a_replay_and_nothing_compiles(tmp_path, compile_on):
    write_checkpoint(TINY.config, tmp_path)
    [(shares, late)] = compile_on(["sm_90"], launches.serve_every_kind_of_request, tmp_path).values()
    assert shares["replayed_percent"] == 100 and shares["padding_percent"] < 12 and shares["overlapped_percent"] > 99
    assert late == []


def test_a_failed_capture_warns_once_for_the_layers_and_once_for_the_sampler_and_the_answer_is_right(
    one_layer, monkeypatch
):
    def refuse(step):
        raise CaptureError("out of memory")

    llm = LLM(one_layer, **TRITON)
    monkeypatch.setattr(llm._engine.backend, "capture", refuse)
    with pytest.warns(UserWarning, match=r"could not be captured.*out of memory") as caught:
        results = llm.generate([5], SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))
    assert tokens_of(results) == oracle_greedy(one_layer, [[5]], 4, eos_token_id=None)
    assert len(caught) == 2 and llm.stats()["num_replayed_steps"] == 0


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
    monkeypatch.setattr(torch.cuda, "current_blas_handle", int)
    graphs = GpuGraphs(torch.device("cuda"))
    first, second = graphs.capture(gc.isenabled), graphs.capture(gc.isenabled)
    assert (pool := first.graph.pool()) is second.graph.pool() and first.result is False
    del first, second
    assert graphs.capture(gc.isenabled).graph.pool() is not pool
    with pytest.raises(CaptureError, match=r"^operation not permitted$"):
        graphs.capture(fail)
    assert events == ["begin", "end", "replay"] * 3 + ["begin", "end"] and gc.isenabled()

    events.clear()
    cuts = []
    cut = graphs.capture(lambda: cuts[-1](lambda: events.append("host")), cuts)
    assert events == ["begin", "end"] * 2 + ["replay", "host", "replay"] and not cuts
    assert cut.rest[0][1].pool() is cut.graph.pool()
