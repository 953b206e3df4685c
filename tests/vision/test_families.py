"""Each family that can see, against transformers."""

import pytest

from nybble import LLM, RequestError, SamplingParams
from tests.tiny import EXACT
from tests.vision.tiny import CASES, oracle_answer, picture, question

QUICK = ("idefics3", "qwen3-vl", "gemma3")
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
CHAT = [
    *question(picture(0), "What is this?"),
    {"role": "assistant", "content": "Noise."},
    *question("And\n", picture(1, 20, 44), picture(0), "\nthese?"),
]


def cases(names=CASES):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in names]


def assert_answers(result, expected, tolerance=1e-3):
    prompt, token_ids, logprobs = expected
    output = result.outputs[0]
    assert result.prompt_token_ids == prompt
    assert output.token_ids == token_ids
    assert output.cumulative_logprob == pytest.approx(sum(logprobs), abs=tolerance)


@pytest.mark.parametrize("name", cases())
def test_a_chat_with_images_in_chunks_gives_transformers_answer(seeing, name):
    llm = LLM(seeing(name), **EXACT, max_num_batched_tokens=11, max_num_seqs=2, block_size=4)
    chats = [CHAT, question("Only this: ", picture(2, 17, 30))]
    for result, chat in zip(llm.chat(chats, GREEDY), chats, strict=True):
        assert_answers(result, oracle_answer(seeing(name), name, chat, GREEDY.max_tokens))
    assert llm.stats()["num_encoded_images"] == 3


@pytest.mark.long
@pytest.mark.parametrize("name", ["idefics3", "mistral3", "llava"])
def test_a_language_model_that_runs_as_transformers_modules_sees_too(seeing, name):
    llm = LLM(seeing(name), **EXACT, model_impl="transformers")
    assert llm.stats()["model_impl"] == "transformers"
    assert_answers(llm.chat(CHAT, GREEDY)[0], oracle_answer(seeing(name), name, CHAT, GREEDY.max_tokens))


@pytest.mark.long
def test_it_refuses_images_that_need_more_than_embeddings(seeing):
    with pytest.raises(RequestError, match="sees only as a native family"):
        LLM(seeing("gemma3"), **EXACT, model_impl="transformers").chat(CHAT)
