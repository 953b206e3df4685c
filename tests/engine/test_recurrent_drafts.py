"""Drafts and swaps change nothing that a model with recurrent layers writes."""

from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from nybble import LLM, SamplingParams
from nybble.engine import kv_cache
from nybble.engine.plan import Move
from nybble.engine.warm_up import prepare_kernels
from tests.engine.test_overlap import SlowestStream, answers_with_aborts
from tests.heads.published import write_mtp
from tests.models.configs import write_family
from tests.models.test_qwen4 import NGRAMS
from tests.tiny import EXACT, copy_of, edit_tensors, oracle_greedy, random_tokens

CPU = {"backend": "cpu", "threads": 1}
TIGHT = {"block_size": 4, "num_blocks": 20, "max_num_batched_tokens": 19}
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
FEW_TOKENS = {"logit_bias": {7: 30, 8: 30}, "temperature": 3, "ignore_eos": True}  # so n-grams often match
SLOWER = ("nemotron-h", "lfm2", "qwen4-exp", "qwen3.5-no-attention")
CHANGES = {"qwen4-exp": NGRAMS, "lfm2": {"tie_word_embeddings": False}}  # tied, it repeats one token
FAMILIES = ["qwen3.5", *(pytest.param(name, marks=pytest.mark.long) for name in SLOWER)]


@pytest.fixture(autouse=True)
def _longest_drafts(monkeypatch):
    monkeypatch.setattr("nybble.engine.cost_model.CostModel.observe", lambda *_: None)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """A model, and a copy with some noise in its weights, which often agrees with it."""

    def add_noise(tensors):
        for tensor in tensors.values():
            if tensor.ndim > 1:
                tensor.mul_(1 + 0.07 * torch.randn_like(tensor))

    @cache
    def pair(name):
        target = write_family(tmp_path_factory.mktemp("target"), name, **CHANGES.get(name, {}))
        edit_tensors(draft := copy_of(target, tmp_path_factory.mktemp("draft")), add_noise)
        return target, draft

    return pair


def expected_tokens(folder, prompts):
    """transformers has no cache for a model without attention."""
    return oracle_greedy(folder, prompts, GREEDY.max_tokens, eos_token_id=None, use_cache=False)


def assert_some_were_accepted_and_some_rejected(llm):
    stats = llm.stats()
    assert 0 < stats["num_accepted_tokens"] < stats["num_draft_tokens"]
    assert stats["num_used_states"] == stats["num_used_blocks"] == 0


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("backend", "mode"), [("cpu", "swap"), pytest.param("reference", "recompute", marks=pytest.mark.long)]
)
def test_a_recurrent_draft_model_gives_transformers_tokens_through_forks_and_preemption(pairs, name, backend, mode):
    (target, draft), prompts = pairs(name), [random_tokens(length, length) for length in (1, 23, 13)]
    llm = LLM(target, **EXACT | TIGHT | {"backend": backend}, speculative_model=draft, preemption_mode=mode)
    results = llm.generate(prompts, [GREEDY, GREEDY, replace(GREEDY, n=2, temperature=1, top_k=1)])
    for result, expected in zip(results, expected_tokens(target, prompts), strict=True):
        assert all(output.token_ids == expected for output in result.outputs)
    assert llm.stats()["num_preemptions"] and bool(llm.stats()["num_swapped_blocks"]) == (mode == "swap")
    assert_some_were_accepted_and_some_rejected(llm)


@pytest.mark.parametrize("name", FAMILIES)
def test_ngram_drafts_leave_every_bit_on_the_cpu(pairs, name):
    folder, prompts = pairs(name)[0], [random_tokens(length) for length in (2, 17, 11)]
    params = [SamplingParams(seed=seed, n=1 + seed % 2, max_tokens=22, logprobs=3, **FEW_TOKENS) for seed in range(3)]
    plain = LLM(folder, **CPU, enable_prefix_caching=False)
    expected = [result.outputs for result in plain.generate(prompts, params)]
    for mode in ("swap", "recompute"):
        llm = LLM(folder, **CPU, **TIGHT, speculative_model="ngram", preemption_mode=mode, async_scheduling=True)
        assert [result.outputs for result in llm.generate(prompts, params)] == expected
        assert llm.stats()["num_preemptions"] and llm.stats()["num_replayed_steps"]
        assert_some_were_accepted_and_some_rejected(llm)


def test_a_snapshot_from_within_a_draft_serves_the_next_turn(pairs):
    folder, params = pairs("qwen3.5")[0], replace(GREEDY, logprobs=3)
    llm, plain = LLM(folder, **CPU, speculative_model=folder), LLM(folder, **CPU, enable_prefix_caching=False)
    for length in range(3, 8):  # the block's end falls on each token of a draft
        [first] = llm.generate(prompt := random_tokens(length, length), params)
        next_turn = [*prompt, *first.outputs[0].token_ids[: 16 - length], 5, 6]
        [again], [cold] = (each.generate(next_turn, params) for each in (llm, plain))
        assert again.num_cached_tokens == 16 and again.outputs == cold.outputs
    assert llm.stats()["num_accepted_tokens"] == llm.stats()["num_draft_tokens"] > 0


@pytest.mark.long
def test_such_a_snapshot_is_still_right_after_a_restart(pairs, tmp_path):
    folder, params, prompt = pairs("qwen3.5")[0], replace(GREEDY, logprobs=3), random_tokens(7)
    start = partial(LLM, folder, **CPU, speculative_model=folder, prefix_cache_dir=tmp_path)
    next_turn = [*prompt, *start().generate(prompt, params)[0].outputs[0].token_ids, 5]
    [again], [cold] = (each.generate(next_turn, params) for each in (start(), LLM(folder, **CPU)))
    assert again.num_cached_tokens == 16 and again.outputs == cold.outputs


@pytest.mark.long
def test_every_kind_of_request_keeps_its_tokens_through_aborts_and_swaps(pairs):
    """A draft may run past the token after which its request is aborted."""
    (target, draft), options = pairs("qwen3.5"), CPU | {"block_size": 4, "num_blocks": 19, "preemption_mode": "swap"}
    drafting = LLM(target, **options, speculative_model=draft, async_scheduling=True)
    answers, expected = (answers_with_aborts(llm._engine) for llm in (drafting, LLM(target, **options)))
    for key, entries in expected.items():
        got, wanted = ([entry[0] for entry in each] for each in (answers[key], entries))
        assert (got if key[0] % 5 else got[: len(wanted)]) == wanted
    assert drafting.stats()["num_swapped_blocks"] and len(expected) > 36
    assert_some_were_accepted_and_some_rejected(drafting)


def test_only_the_target_or_only_the_draft_model_may_be_recurrent(pairs, tiny):
    prompt, recurrent = random_tokens(9), pairs("qwen3.5")[0]
    for target, draft in ((tiny, recurrent), (recurrent, tiny)):
        llm = LLM(target, **EXACT, speculative_model=draft)
        [expected] = oracle_greedy(target, [prompt], 8, eos_token_id=None)
        assert llm.generate(prompt, replace(GREEDY, max_tokens=8))[0].outputs[0].token_ids == expected
        assert llm.stats()["num_draft_tokens"] and llm.stats()["num_states"]


@pytest.mark.long
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_head_drafts_for_more_sequences_than_a_step_has_room_for(tmp_path, overlaps):
    """Three get drafts of 4, 1 and 1 tokens, and the head writes 4 for each."""
    write_mtp(tmp_path, "qwen3.5")
    prompts, params = [[5], [6], [7]], [replace(GREEDY, max_tokens=count) for count in (20, 3, 3)]
    llm = LLM(tmp_path / "model", **EXACT, max_num_batched_tokens=9, async_scheduling=overlaps)
    for result, own, expected in zip(
        llm.generate(prompts, params), params, expected_tokens(tmp_path / "model", prompts), strict=True
    ):
        assert result.outputs[0].token_ids == expected[: own.max_tokens]
    assert llm.stats()["num_draft_tokens"]


@pytest.mark.parametrize("drafts", [None, "ngram", "model"])
def test_the_plan_counts_what_is_allocated(pairs, drafts):
    target, draft = pairs("qwen3.5")
    engine = LLM(target, **CPU, num_blocks=6, speculative_model=draft if drafts == "model" else drafts)._engine
    cache, groups = engine._runner.cache, range(2)
    assert engine.memory.cache_bytes == sum(tensor[1:].nbytes for group in groups for tensor in cache.tensors[group])
    assert engine.memory.swap_bytes == sum(tensor[1:].nbytes for group in groups for tensor in cache._host(group))
    assert len(cache.tensors[-1]) == {None: 2, "ngram": 4, "model": 8}[drafts]
    assert engine.info.limits.num_host_states == engine.info.limits.max_num_seqs


def test_no_step_overwrites_a_state_that_is_still_being_swapped_out(pairs, monkeypatch):
    folder, prompts = pairs("qwen3.5")[0], [random_tokens(length, length) for length in (9, 14, 23, 18)]
    params = SamplingParams(max_tokens=20, seed=0, logprobs=1, ignore_eos=True)
    expected = LLM(folder, **CPU).generate(prompts, params)
    monkeypatch.setattr(kv_cache, "SideStream", SlowestStream)
    llm = LLM(folder, **CPU, **TIGHT, preemption_mode="swap")
    assert llm.generate(prompts, params) == expected and llm.stats()["num_swapped_blocks"]
    cache, chunk = llm._engine._runner.cache, SimpleNamespace(state=2, sequence=SimpleNamespace(block_tables=[]))
    cache._join()
    cache.move([Move("swap out", 3, 1, group=1)])
    for state, is_queued in ((2, True), (3, False)):
        chunk.state = state
        cache.before_writing([chunk])
        assert bool(cache._side.queued) == is_queued


@pytest.mark.parametrize(
    "name", [pytest.param("qwen3.5", marks=pytest.mark.long), pytest.param("nemotron-h", marks=pytest.mark.slow)]
)
def test_replays_of_padded_steps_on_triton_give_transformers_tokens(pairs, name):
    """The first steps only decode. Then a prompt makes one mixed."""
    pytest.importorskip("triton")
    folder, prompts = pairs(name)[0], [[5, 6, 7], random_tokens(17)]
    expected, late = oracle_greedy(folder, prompts, 9, eos_token_id=None), SamplingParams(temperature=0, max_tokens=1)
    engine = LLM(
        folder, **EXACT | {"backend": "triton"}, num_blocks=8, speculative_model="ngram", max_num_seqs=2
    )._engine

    def one_right_and_one_wrong(chunks, _):
        return [(2, [expected[0][chunk.sequence.num_generated], 0]) for chunk in chunks]

    engine._scheduler._proposer.propose = one_right_and_one_wrong
    engine.add_request(0, prompts[0], replace(GREEDY, max_tokens=9))
    updates = [update for _ in range(3) for update in engine.step()]
    engine.add_request(1, prompts[1], late)
    while engine.has_work:
        updates += engine.step()
    for index, tokens in enumerate([expected[0], expected[1][:1]]):
        assert [choice.token_id for each in updates if each.request_id == index for choice in each.choices] == tokens
    assert engine.stats()["num_replayed_steps"] and engine.stats()["num_accepted_tokens"] == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("error:On this GPU")
def test_the_kernels_for_drafts_pass_the_start_up_check(pairs, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    small = {"num_blocks": 4, "max_num_seqs": 1, "max_num_batched_tokens": 6, "max_model_len": 8}
    llm = LLM(pairs("qwen3.5")[0], backend="triton", dtype="float16", speculative_model="ngram", **small)
    prepare_kernels(llm._engine._runner)
    assert llm._engine.backend.fallbacks.in_use == {} and any(tmp_path.rglob("*.json"))
