"""Random requests and options, with a head and without. Every answer is the same, bit for bit."""

import random
from dataclasses import replace

import pytest

from nybble import LLM, StructuredOutputsParams
from nybble.engine.reasoning_budget import BudgetedMatcher, ReasoningBudget
from tests.heads.published import write_eagle3
from tests.heads.test_heads import CPU, HOT, TAPS
from tests.tiny import EOS, VOCAB_SIZE, load_oracle, random_tokens

CONTEXT = 40
STEM = random_tokens(CONTEXT)
KINDS = [
    {"temperature": 0, "logit_bias": {7: 4}},
    {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "logprobs": 3},
    {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.3},
    {"n": 3},
    {"n": 2, "best_of": 3},
    {"n": 2, "use_beam_search": True, "temperature": 0},
    {"prompt_logprobs": 2, "max_tokens": 0},
    {"prompt_logprobs": 1, "max_tokens": 1},
    {"logit_bias": {EOS: 14}, "min_tokens": 2, "ignore_eos": False},
    {"stop_token_ids": list(range(20, 60)), "n": 2},
    {"stop": list("aeiou")},
    {"structured_outputs": StructuredOutputsParams(regex="[a-f]{3,9}"), "ignore_eos": False},
    {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"]), "ignore_eos": False, "n": 2},
]


def run(llm, requests, aborts):
    """Two requests arrive in each step. Returns the answers of those that are not aborted."""
    engine, answers, waiting = llm._engine, {}, list(enumerate(requests))
    while waiting or engine.has_work:
        for request_id, (prompt, params, has_budget) in waiting[:2]:
            budget = ReasoningBudget(3, b"<", b">>", (5, 6), None, starts_open=True)
            matcher = BudgetedMatcher(None, budget, lambda token_id: b">" * (token_id in (5, 6)), VOCAB_SIZE)
            engine.add_request(request_id, prompt, params, matcher=matcher if has_budget else None)
        del waiting[:2]
        for update in engine.step():
            assert not update.error
            answer = answers.setdefault((update.request_id, update.index), [[], "", None, None])
            answer[0] += update.choices
            answer[1:] = answer[1] + update.text, update.finish_reason, answer[3] or update.prompt_choices
            if update.request_id in aborts and len(answer[0]) > 2:
                engine.abort(update.request_id)
    assert engine.stats()["num_used_blocks"] == 0
    return {key: answer for key, answer in answers.items() if key[0] not in aborts}


def random_request(rng):
    prompt, kind = STEM[: rng.choice([1, 1, 2, 8, 17, CONTEXT - 9, CONTEXT - 2])], rng.choice([{}, {}, {}, *KINDS])
    room = CONTEXT - len(prompt)
    params = replace(HOT, seed=rng.randrange(99), **{"max_tokens": min(rng.choice([2, 3, 4, 9, 14]), room)} | kind)
    return prompt, params, not kind and rng.random() < 0.4


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["eagle", "qwen3.5", "glm4-moe-lite"])
def test_a_random_workload(tiny, with_mtp, tmp_path, name, seed):
    folder, head = (tiny, tmp_path) if name == "eagle" else (with_mtp(name)[0], "mtp")
    if name == "eagle":
        write_eagle3(tmp_path, load_oracle(tiny), [0, 1], **{TAPS: [0, 1]})
    rng, block_size = random.Random(f"{name} {seed}"), (1, 4, 16, 32)[seed % 4]
    shared = CPU | {"max_model_len": CONTEXT, "kv_cache_dtype": rng.choice(["float32", "int8", "int4"])}
    options = {
        "block_size": block_size,
        "num_blocks": rng.choice([3, 9]) * -(-CONTEXT // block_size),
        "max_num_seqs": 8,
        "max_num_batched_tokens": rng.choice([8, 11, 20, 64]),
        "num_speculative_tokens": rng.choice([1, 4, 9]),
        "async_scheduling": rng.random() < 0.5,
        "preemption_mode": rng.choice(["swap", "recompute"]),
    }
    requests, aborts = [random_request(rng) for _ in range(24)], set(rng.sample(range(24), 3))
    llm = LLM(folder, **shared | options, speculative_model=head)
    plain = LLM(folder, **shared | {"num_speculative_tokens": None}, speculative_model="none")
    assert run(llm, requests, aborts) == run(plain, requests, aborts)
    assert llm.stats()["num_accepted_tokens"] and llm.logits(STEM[:9]).equal(plain.logits(STEM[:9]))
