"""SmolLM2-135M-Instruct in float32 on the reference back end, against transformers."""

import pytest
import torch

from nybble import LLM, CheckpointError, SamplingParams
from tests.tiny import EXACT, cached_oracle, oracle_greedy, tokens_of

pytestmark = pytest.mark.slow

MODEL, GREEDY = "HuggingFaceTB/SmolLM2-135M-Instruct", SamplingParams(temperature=0, max_tokens=24)
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a small village at the foot of a tall mountain, there lived an old clockmaker who",
    "🦙龘 🦙龘 🦙龘 🦙龘 🦙龘",
]


@pytest.fixture(scope="module")
def llm():
    try:
        return LLM(MODEL, **EXACT, max_model_len=256)
    except CheckpointError as error:
        if "cannot be reached" not in str(error) and "was not found" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def expected(llm):
    return oracle_greedy(MODEL, [llm.get_tokenizer().encode(text) for text in TEXTS], 24)


def test_alone_and_then_on_a_prefix_hit(llm, expected):
    alone = [llm.generate(text, GREEDY)[0] for text in TEXTS]
    assert tokens_of(alone) == expected
    assert [result.outputs[0].text for result in alone] == llm.get_tokenizer().batch_decode(expected)
    again = llm.generate(TEXTS, GREEDY)
    assert tokens_of(again) == expected and again[2].num_cached_tokens == 16


def test_in_a_batch_with_sampled_requests(llm, expected):
    results = llm.generate(TEXTS * 2, [GREEDY] * 4 + [SamplingParams(top_p=0.9)] * 4, cache_salt="new")
    assert tokens_of(results)[:4] == expected


def test_in_chunks(expected):
    assert tokens_of(LLM(MODEL, **EXACT, max_num_batched_tokens=5).generate(TEXTS, GREEDY)) == expected


def test_after_preemption(expected):
    llm = LLM(MODEL, **EXACT, num_blocks=6, preemption_mode="recompute")
    assert tokens_of(llm.generate(TEXTS, GREEDY)) == expected and llm.stats()["num_preemptions"] > 0


@pytest.mark.parametrize("length_penalty", [0.5, 2.0])
def test_beams(llm, length_penalty):
    params = SamplingParams(n=3, use_beam_search=True, max_tokens=20, length_penalty=length_penalty)
    [result] = llm.chat([{"role": "user", "content": "Say hello."}], params)
    x, beams = torch.tensor([result.prompt_token_ids]), {"num_beams": 3, "num_return_sequences": 3, "pad_token_id": 7}
    rows = cached_oracle(MODEL).generate(
        x, attention_mask=x >= 0, max_new_tokens=20, length_penalty=length_penalty, **beams
    )
    expected = [[token for token in row if token != 7] for row in rows[:, x.shape[1] :].tolist()]
    assert [output.token_ids for output in result.outputs] == expected
