"""The whole engine on a tiny model, against transformers."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nybble import LLM, EngineError, RequestError, SamplingParams
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from tests.tiny import (
    EXACT,
    edit_json,
    edit_tensors,
    oracle_greedy,
    oracle_logits,
    random_tokens,
    relative_error,
    tokens_of,
)

GREEDY = SamplingParams(temperature=0, max_tokens=24)
PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([1, 5, 16, 17, 40, 33, 2, 64])]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, **EXACT)


@pytest.fixture(scope="module")
def expected(tiny):
    return oracle_greedy(tiny, PROMPTS, 24)


def test_alone(llm, expected):
    assert [tokens_of(llm.generate(prompt, GREEDY))[0] for prompt in PROMPTS] == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 7},
        {"max_num_seqs": 3},
        {"block_size": 1},
        {"block_size": 5, "enable_prefix_caching": False},
        {"backend": "cpu"},
    ],
    ids=str,
)
def test_in_a_batch(tiny, expected, options):
    assert tokens_of(LLM(tiny, **EXACT | options).generate(PROMPTS, GREEDY)) == expected


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("mode", ["swap", "recompute", "auto"])
def test_after_preemption(tiny, expected, mode, caching):
    llm = LLM(tiny, **EXACT, num_blocks=7, preemption_mode=mode, enable_prefix_caching=caching)
    assert tokens_of(llm.generate(PROMPTS, GREEDY)) == expected
    stats = llm.stats()
    assert stats["num_preemptions"] > 0 and stats["num_used_blocks"] == 0
    assert (stats["num_swapped_blocks"] > 0) == (mode != "recompute")


@pytest.mark.parametrize(("length", "num_cached"), [(31, 16), (32, 16), (33, 32)])
def test_a_prefix_hit_repeats_the_answer_and_still_scores_every_prompt_token(tiny, length, num_cached):
    llm, prompt = LLM(tiny, **EXACT), random_tokens(length)
    first, second = (llm.generate([prompt], GREEDY)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, num_cached)
    assert tokens_of([first, second]) == oracle_greedy(tiny, [prompt], 24) * 2
    [scored] = llm.generate([prompt], SamplingParams(prompt_logprobs=1, max_tokens=1))
    wanted = oracle_logits(tiny, prompt).log_softmax(1)[range(length - 1), prompt[1:]]
    assert scored.prompt_logprobs[0] is None
    got = [rated[token].logprob for rated, token in zip(scored.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert got == pytest.approx(wanted.tolist(), abs=1e-4)


def test_no_prefix_hit_when_it_is_off_or_the_salt_differs(tiny, llm):
    off = LLM(tiny, **EXACT, enable_prefix_caching=False)
    assert [each.num_cached_tokens for each in off.generate([PROMPTS[4]] * 2, GREEDY)] == [0, 0]
    assert off.stats()["num_cached_blocks"] == 0
    salted = [{"prompt_token_ids": PROMPTS[4], "cache_salt": salt} for salt in "aba"]
    assert [each.num_cached_tokens for each in llm.generate(salted, GREEDY)] == [0, 0, 32]


def test_logits_match_whatever_the_chunks(tiny, monkeypatch):
    monkeypatch.setattr("nybble.engine.sizing.LOGITS_PER_SLICE", {"cpu": 1000})
    llm, prompt = LLM(tiny, **EXACT, max_num_batched_tokens=11, max_model_len=50), random_tokens(50)
    for _ in range(2):
        assert relative_error(llm.logits(prompt), oracle_logits(tiny, prompt)) < 1e-5


def test_logprobs_are_the_models_own_whatever_the_sampling(tiny, llm):
    params = SamplingParams(max_tokens=6, logprobs=3, temperature=0.5, top_k=5, repetition_penalty=1.3, seed=1)
    [output] = llm.generate(PROMPTS[1], params)[0].outputs
    wanted = oracle_logits(tiny, PROMPTS[1] + output.token_ids).log_softmax(1)[4:-1]
    for row, token, rated in zip(wanted, output.token_ids, output.logprobs, strict=True):
        assert set(rated) == {token, *row.topk(3).indices.tolist()}
        for key, each in rated.items():
            assert (each.logprob, each.rank) == (pytest.approx(float(row[key]), abs=1e-4), (row >= row[key]).sum())
    assert output.cumulative_logprob == pytest.approx(float(wanted[range(6), output.token_ids].sum()), abs=1e-3)


def test_a_small_pool_lowers_the_context_and_nothing_waits_forever(folder):
    edit_json(folder / "config.json", max_position_embeddings=8192)
    llm = LLM(folder, **EXACT, num_blocks=32)
    assert llm.stats()["max_model_len"] == 512
    with pytest.raises(RequestError, match=r"maximum context length is 512 tokens.* 600"):
        llm.generate(random_tokens(600))
    params = SamplingParams(max_tokens=200, ignore_eos=True)
    short, long = (result.outputs[0] for result in llm.generate([[5, 6], random_tokens(500)], params))
    assert (len(short.token_ids), len(long.token_ids), long.finish_reason) == (200, 12, "length")


def test_seeded_requests_with_penalties_survive_preemption(tiny, llm):
    prompts = [random_tokens(12, seed) for seed in range(8)]
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    params = [SamplingParams(seed=seed, max_tokens=52, ignore_eos=True, **penalties) for seed in range(8)]
    tight = LLM(tiny, **EXACT, num_blocks=12, preemption_mode="recompute")
    together = tight.generate(prompts, params)
    assert tight.stats()["num_preemptions"] > 0
    for prompt, each, result in zip(prompts, params, together, strict=True):
        [alone] = llm.generate(prompt, each)[0].outputs
        assert (result.outputs[0].token_ids, result.outputs[0].text) == (alone.token_ids, alone.text)
        assert result.prompt_token_ids == prompt


def test_settings_follow_the_request_and_not_its_row(tiny, llm):
    greedy = SamplingParams(temperature=0, repetition_penalty=2, max_tokens=40)
    others = [SamplingParams(seed=i, max_tokens=3 + 4 * i, top_p=1 - i / 10, top_k=i * 9) for i in range(7)]
    params = [*others[:2], greedy, *others[2:]]
    together = tokens_of(LLM(tiny, **EXACT, max_num_seqs=3).generate(PROMPTS, params))
    assert together == [tokens_of(llm.generate(*pair))[0] for pair in zip(PROMPTS, params, strict=True)]
    assert together[2:3] == oracle_greedy(tiny, PROMPTS[2:3], 40, repetition_penalty=2.0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("cache", ["fp8", "int4", "float16"])
def test_nan_in_free_blocks_changes_nothing(tiny, backend, cache):
    clean, dirty = (LLM(tiny, backend=backend, kv_cache_dtype=cache, num_blocks=32, threads=1) for _ in range(2))
    for tensor in dirty._engine._runner.cache.tensors[0]:
        tensor.view(torch.uint8).fill_(0x7F if tensor.itemsize == 1 else 0xFF)
    prompts = [random_tokens(17), random_tokens(70, 1)]
    assert dirty.generate(prompts, GREEDY) == clean.generate(prompts, GREEDY)


def test_random_cancellation_leaks_nothing_and_spoils_no_prefix(tiny, llm):
    engine = Engine(tiny, EngineOptions(**EXACT, num_blocks=24, max_num_batched_tokens=24, max_num_seqs=6))
    rng, params = random.Random(0), SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    prompts = [random_tokens(60, index % 3)[: rng.randint(1, 60)] + random_tokens(3, index) for index in range(300)]
    scheduler, cancelled, states = engine._scheduler, [], set()
    arrivals = iter(enumerate(prompts))
    while (arrival := next(arrivals, None)) or engine.has_work:
        if arrival:
            engine.add_request(*arrival, params)
        plan = scheduler.plan()
        engine._runner.sample(launch := engine._runner.launch(plan))
        result = engine._runner.wait(launch)
        if rng.random() < 0.5:
            victim = rng.choice([*scheduler.running.values(), *scheduler.waiting.values()])
            [sequence] = victim.sequences
            is_reading = sequence.num_computed < len(sequence.token_ids)
            states.add(
                "queued" if victim.id in scheduler.waiting else "reading" if is_reading else sequence.num_generated
            )
            cancelled.append(prompts[victim.id])
            scheduler.abort(victim.id)
        scheduler.commit(plan, result)
    assert states == {"queued", "reading", 0, 1, 2, 3}
    assert scheduler.cache.pool.num_free == 24 and not any(scheduler.cache.pool.ref_counts)
    replayed = [[] for _ in cancelled[-20:]]
    for index, prompt in enumerate(cancelled[-20:]):
        engine.add_request(index, prompt, params)
    while engine.has_work:
        for update in engine.step():
            replayed[update.request_id] += [choice.token_id for choice in update.choices]
    assert replayed == tokens_of(llm.generate(cancelled[-20:], params, cache_salt="cold"))


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, 288], {}, "288 in prompt is out of range"),
        ([-1], {}, "-1 in prompt is out of range"),
        ([1.5], {}, "whole token ids"),
        ("a\ud800", {}, "surrogate"),
        ([5] * 256, {}, "maximum context length is 256"),
        ([5], {"logit_bias": {999: 1}}, "999 in logit_bias"),
        ([5], {"stop_token_ids": [-3]}, "-3 in stop_token_ids"),
        ([5], {"n": 1000}, "--max-num-seqs"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_other_starts(llm, expected, prompt, settings, message):
    steps = llm.stats()["num_steps"]
    with pytest.raises(RequestError, match=message):
        llm.generate([PROMPTS[0], prompt], [GREEDY, SamplingParams(**settings)])
    assert llm.stats()["num_steps"] == steps
    assert tokens_of(llm.generate(PROMPTS[0], GREEDY)) == expected[:1]


def test_non_finite_logits_fail_only_their_own_request(folder, expected):
    poisoned = next(token for token in range(2, 288) if token not in PROMPTS[1] + expected[1])
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][poisoned].fill_(math.inf))
    engine = Engine(folder, EngineOptions(**EXACT))
    bad = [GREEDY, SamplingParams(top_p=0.5, top_k=9), SamplingParams(use_beam_search=True, n=2)]
    for index, (prompt, params) in enumerate([(PROMPTS[1], GREEDY), *(([poisoned], each) for each in bad)]):
        engine.add_request(index, prompt, params)
    updates = []
    while engine.has_work:
        updates += engine.step()
    assert [update.request_id for update in updates if "non-finite" in str(update.error)] == [1, 2, 3]
    assert [choice.token_id for update in updates for choice in update.choices] == expected[1]
    with pytest.raises(EngineError, match="non-finite"):
        LLM(folder, **EXACT).generate([poisoned])


def test_an_interrupted_call_leaves_the_engine_usable(tiny, expected, monkeypatch):
    def interrupt(launch):
        raise KeyboardInterrupt

    llm = LLM(tiny, **EXACT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine._runner, "wait", interrupt)
        llm.generate(PROMPTS, GREEDY)
    assert llm.stats()["num_used_blocks"] == 0
    assert tokens_of(llm.generate(PROMPTS, GREEDY)) == expected


def test_threads_may_share_an_llm(llm, expected):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: tokens_of(llm.generate(prompt, GREEDY))[0], PROMPTS)) == expected


def test_the_engine_seed_repeats_unseeded_requests(tiny):
    first, second, other = (tokens_of(LLM(tiny, **EXACT, seed=seed).generate([[5], [5]])) for seed in (1, 1, 2))
    assert first == second != other and first[0] != first[1]


def test_a_seed_of_minus_one_is_no_seed(llm):
    first, second = tokens_of(llm.generate([[5], [5]], SamplingParams(seed=-1, ignore_eos=True)))
    assert first != second


@pytest.mark.parametrize("settings", [{"ignore_eos": "false"}, {"stop_token_ids": "12"}])
def test_text_is_not_taken_for_a_switch_or_a_list(settings):
    with pytest.raises(RequestError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_prompts_may_be_tensors_or_come_from_a_generator(llm, expected):
    assert tokens_of(llm.generate(torch.tensor(PROMPTS[1]), GREEDY)) == expected[1:2]
    assert tokens_of(llm.generate(torch.tensor(PROMPTS[:1]), GREEDY)) == expected[:1]
    assert tokens_of(llm.generate(iter(PROMPTS[:2]), GREEDY)) == expected[:2]
    for prompt in (None, 5, {"prompt": "a", "cache_salt": 5}):
        with pytest.raises(RequestError):
            llm.generate(prompt)


def test_a_chat_may_bring_its_template_or_continue_its_last_message(llm):
    def prompt(**options):
        [result] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1), **options)
        return llm.get_tokenizer().decode(result.prompt_token_ids)

    assert prompt(chat_template="Q: {{ messages[0].content }}") == "Q: Hi"
    assert prompt(add_generation_prompt=False) == "user: Hi</s>"
    assert prompt(continue_final_message=True) == "user: Hi"
