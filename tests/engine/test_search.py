"""Parallel samples, beams and drafts, alone and mixed."""

from collections import Counter

import pytest
import torch

from nybble import LLM, OptionError, SamplingParams
from nybble.engine import search
from tests.tiny import EOS, EXACT, cached_oracle, copy_of, edit_tensors, oracle_logits, random_tokens, write_tiny

PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([3, 16, 21, 40])]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, **EXACT)


@pytest.fixture(scope="module")
def draft(tiny, tmp_path_factory):
    """Close enough to the target to be right some of the time."""
    folder, generator = copy_of(tiny, tmp_path_factory.mktemp("draft")), torch.Generator().manual_seed(0)
    edit_tensors(
        folder, lambda tensors: tensors["lm_head.weight"].add_(0.1 * torch.randn(288, 64, generator=generator))
    )
    return folder


@pytest.fixture
def always_draft(monkeypatch):
    """With no measured cost, the proposers draft all that they can."""
    monkeypatch.setattr("nybble.engine.cost_model.CostModel.observe", lambda *_: None)


def all_tokens(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def test_samples_differ_and_each_is_a_true_continuation(tiny, llm):
    [result] = llm.generate(PROMPTS[2], SamplingParams(n=4, seed=3, max_tokens=20, ignore_eos=True))
    assert len({tuple(output.token_ids) for output in result.outputs}) == 4
    for output in result.outputs:
        logprobs = oracle_logits(tiny, PROMPTS[2] + output.token_ids).log_softmax(1)[20:-1]
        assert output.cumulative_logprob == pytest.approx(float(logprobs[range(20), output.token_ids].sum()), abs=1e-3)


def test_best_of_returns_the_likeliest_samples(llm):
    [every], [best] = (llm.generate(PROMPTS[1], SamplingParams(n=n, best_of=6, seed=1)) for n in (6, 2))
    ranked = sorted(every.outputs, key=lambda output: -output.cumulative_logprob)
    assert [(output.index, output.text) for output in best.outputs] == [(0, ranked[0].text), (1, ranked[1].text)]


@pytest.mark.parametrize(
    "settings",
    [{"length_penalty": penalty} for penalty in (1.0, 0.0, 2.0, -1.0)] + [{"repetition_penalty": 1.5}],
    ids=str,
)
@pytest.mark.parametrize("width", [2, 5])
def test_beams_equal_transformers(tiny, llm, width, settings):
    ends, reasons = list(range(1, 30)), set()  # so many that beams often end early
    for prompt in PROMPTS:
        params = SamplingParams(n=width, use_beam_search=True, max_tokens=10, stop_token_ids=ends, **settings)
        outputs = llm.generate(prompt, params)[0].outputs
        x = torch.tensor([prompt])
        beams = {"num_beams": width, "num_return_sequences": width, "eos_token_id": ends, "pad_token_id": 999}
        rows = cached_oracle(tiny).generate(x, attention_mask=x > 0, max_new_tokens=10, **beams, **settings)
        expected = [[token for token in row[len(prompt) :] if token != 999] for row in rows.tolist()]
        assert [output.token_ids for output in outputs] == expected
        reasons |= {output.finish_reason for output in outputs}
    assert "stop" in reasons and llm.stats()["num_used_blocks"] == 0


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("proposer", ["ngram", "model"])
@pytest.mark.long
def test_a_mixed_batch_in_a_tiny_cache_gives_each_request_what_it_gets_alone(
    tiny, draft, always_draft, proposer, backend
):
    options = EXACT if backend == "reference" else {"backend": "cpu", "quantization": "int4", "threads": 1}
    kinds = [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3, "logprobs": 2},
        {"seed": 2, "n": 4, "top_k": 3},
        {"n": 2, "best_of": 3, "use_beam_search": True},
        {"temperature": 0, "logit_bias": {7: 4, EOS: 3}, "min_tokens": 12, "stop": "zz"},
    ]
    params = [SamplingParams(max_tokens=30, **kind) for kind in kinds] * 2
    prompts = [PROMPTS[3][: 8 + 3 * index] for index in range(10)]
    plain = LLM(tiny, **options, block_size=4, enable_prefix_caching=False)
    alone = [plain.generate(*pair)[0] for pair in zip(prompts, params, strict=True)]

    block_bytes = plain.stats()["kv_cache_bytes"] / plain.stats()["num_blocks"] * (1 + (proposer == "model"))
    tight = {"block_size": 4, "num_blocks": 44, "preemption_mode": "swap", "swap_space": 6 * block_bytes / 2**30}
    mixed = LLM(tiny, **options, **tight, speculative_model=draft if proposer == "model" else "ngram")
    together = mixed.generate(prompts, params)
    assert all_tokens(together) == all_tokens(alone)
    if backend == "cpu":  # bit for bit
        assert [result.outputs for result in together] == [result.outputs for result in alone]
    stats = mixed.stats()
    assert 0 < stats["num_swapped_blocks"] <= 6 * stats["num_preemptions"]
    assert 0 < stats["num_accepted_tokens"] < stats["num_draft_tokens"] and stats["num_used_blocks"] == 0


def test_a_model_drafting_for_itself_is_always_right_even_when_sampling(tiny, always_draft):
    llm = LLM(tiny, **EXACT, speculative_model=tiny, num_speculative_tokens=3)
    llm.generate(PROMPTS, SamplingParams(max_tokens=21, ignore_eos=True, top_p=0.9, repetition_penalty=1.2, seed=0))
    stats = llm.stats()
    assert (stats["num_draft_tokens"], stats["num_accepted_tokens"], stats["num_steps"]) == (60, 60, 6)


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(OptionError, match="other tokens"):
        LLM(tiny, **EXACT, speculative_model=write_tiny(tmp_path, vocab_size=300, tokenizer=False))


@pytest.mark.parametrize("vocab_size", [280, 320])
def test_a_draft_model_may_pad_its_vocabulary_differently(tiny, llm, tmp_path, always_draft, vocab_size):
    other = LLM(tiny, **EXACT, speculative_model=write_tiny(tmp_path, vocab_size=vocab_size))
    params = SamplingParams(seed=0, logit_bias={287: 5})
    assert all_tokens(other.generate([[287, 5]], params)) == all_tokens(llm.generate([[287, 5]], params))


def chi_squared_of_second_tokens(tiny, draft):
    """Of the token that a draft proposes, among 3 x 3 equally allowed pairs. The 0.1% critical value is 26.1."""
    llm = LLM(tiny, **EXACT, speculative_model=draft, max_num_seqs=250, max_num_batched_tokens=1000)
    settings = {"max_tokens": 3, "top_k": 3, "ignore_eos": True, "n": 250}
    results = llm.generate([PROMPTS[0]] * 6, [SamplingParams(seed=seed, **settings) for seed in range(6)])
    counts = Counter(tuple(tokens[:2]) for samples in all_tokens(results) for tokens in samples)
    assert llm.stats()["num_draft_tokens"] > 1000 and llm.stats()["num_accepted_tokens"] > 100

    def top_three(prefix):
        values, tokens = oracle_logits(tiny, PROMPTS[0] + prefix)[-1].topk(3)
        return zip(tokens.tolist(), values.softmax(0).tolist(), strict=True)

    wanted = {(first, second): 1500 * p * q for first, p in top_three([]) for second, q in top_three([first])}
    return sum((counts[pair] - count) ** 2 / count for pair, count in wanted.items())


def test_speculation_keeps_the_distribution(tiny, draft, always_draft):
    assert chi_squared_of_second_tokens(tiny, draft) < 26.1


def test_that_test_catches_a_biased_acceptance(tiny, draft, always_draft, monkeypatch):
    def accept_too_readily(sequence, choices, drafted, *rest):
        if drafted and sequence.index % 2:
            choices[0] = choices[0]._replace(token_id=drafted[0])
        return search.advance_sample(sequence, choices, drafted, *rest)

    monkeypatch.setattr("nybble.engine.scheduler.advance_sample", accept_too_readily)
    assert chi_squared_of_second_tokens(tiny, draft) > 26.1
