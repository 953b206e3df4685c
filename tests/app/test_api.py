import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Literal

import anthropic
import openai
import pytest
import transformers
from pydantic import BaseModel

from nybble import LLM, SamplingParams
from nybble.app.api.logprobs import TokenDecoder
from nybble.engine.outputs import Choice
from tests.app.serving import KEY, running_server, wait_for
from tests.tiny import BOS, EXACT, oracle_greedy, oracle_logits

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": [5, 6], "max_tokens": 15000, "ignore_eos": True}


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(served_folder):
    return transformers.AutoTokenizer.from_pretrained(served_folder)


def test_the_official_client_streams_the_answer_that_transformers_gives(client, served_folder, tokenizer):
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    [tokens] = oracle_greedy(served_folder, [prompt], 30)
    request = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_completion_tokens": 30}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    whole = client.chat.completions.create(**request)
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert streamed == whole.choices[0].message.content
    assert streamed.rstrip("\ufffd") == tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert not last.choices and prompt.count(BOS) == 1
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 30)
    assert whole.usage.total_tokens == last.usage.total_tokens and whole.usage.prompt_tokens_details.cached_tokens == 16


def test_text_gets_one_bos_and_token_ids_pass_untouched(client, tokenizer):
    prompts = ("ab", "<s>ab", [9, 9])
    counts = [client.completions.create(model="tiny", prompt=prompt).usage.prompt_tokens for prompt in prompts]
    assert counts == [3, 3, 2]


def test_batched_prompts_and_samples_stream_what_they_return_whole(client):
    request = {"model": "tiny", "prompt": ["one", "two"], "n": 2, "seed": 4, "max_tokens": 40, "stop": ["a", ""]}
    texts = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in client.completions.create(**request).choices]
    assert len(set(texts)) == 4 and "a" not in "".join(texts)


def test_the_models_defaults_fill_omitted_fields_and_are_shown(client, server, served_folder):
    llm = LLM(served_folder, **EXACT)
    for sent, meant in [({}, {"temperature": 0.7, "top_k": 20}), ({"temperature": 0}, {"temperature": 0})]:
        text = client.completions.create(model="tiny", prompt="Hi", seed=1, **sent).choices[0].text
        assert text == llm.generate("Hi", SamplingParams(seed=1, **meant))[0].outputs[0].text
    assert "temperature 0.7, top_k 20" in server.log.read_text()


def test_echo_scores_the_prompt(client, served_folder):
    prompt = list(range(40, 75))
    expected = oracle_logits(served_folder, prompt).log_softmax(1)[range(34), prompt[1:]].tolist()
    for max_tokens in (1, 0):
        [choice] = client.completions.create(
            model="tiny", prompt=prompt, echo=True, logprobs=2, max_tokens=max_tokens, seed=0
        ).choices
        rated = choice.logprobs
        assert len(rated.tokens) == 35 + max_tokens and rated.token_logprobs[0] is rated.top_logprobs[0] is None
        assert rated.token_logprobs[1:35] == pytest.approx(expected, abs=1e-3)
        assert choice.text[:35] == "".join(rated.tokens[:35]) and rated.text_offset[:35] == list(range(35))


def test_offsets_point_into_the_echo_though_a_bos_was_added(client):
    request = {"model": "tiny", "prompt": "xyz", "echo": True, "logprobs": 0, "max_tokens": 1, "seed": 0}
    [choice] = client.completions.create(**request).choices
    assert (choice.logprobs.tokens[:2], choice.logprobs.text_offset) == (["<s>", "x"], [0, 0, 1, 2, 3])


def test_chat_logprobs_carry_each_tokens_bytes(client):
    request = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_tokens": 20}
    [choice] = client.chat.completions.create(**request, logprobs=True, top_logprobs=3).choices
    data = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
    assert data.decode(errors="ignore") == choice.message.content.replace("\ufffd", "")
    assert all(
        len(token.top_logprobs) == 3 and token.logprob == token.top_logprobs[0].logprob
        for token in choice.logprobs.content
    )


def test_models_health_and_stats(client, server):
    [model] = client.models.list().data
    assert (model.id, model.max_model_len) == ("tiny", 64000)
    assert client.models.retrieve("tiny") == model and server.http.get("/v1/models/org/other").status_code == 404
    assert server.http.get("/health").status_code == server.http.head("/health").status_code == 200
    assert server.stats().items() >= {"backend": "cpu", "num_blocks": 4000}.items()


def of_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


BAD_REQUESTS = [
    ("completions", {"prompt": [5] * 64000, "stream": True}, 400, "prompt", "This model's maximum context length is"),
    ("completions", {"prompt": [288]}, 400, "prompt", "out of range"),
    ("completions", {"prompt": [[5], [-1]]}, 400, "prompt", "out of range"),
    ("completions", {"prompt": [2**70]}, 400, "prompt", "out of range"),
    ("completions", {"prompt": ""}, 400, "prompt", "empty"),
    ("completions", {"prompt": "\ud800"}, 400, "prompt", "surrogate"),
    ("completions", {"prompt": [1, "a"]}, 400, "prompt", "must be text"),
    ("completions", {}, 400, "prompt", "required"),
    ("completions", {"prompt": "a", "logit_bias": {"288": 1}}, 400, "logit_bias", "out of range"),
    ("completions", {"prompt": "a", "logit_bias": {"a": 1}}, 400, "logit_bias", "whole number"),
    ("completions", {"prompt": "a", "temperature": float("nan")}, 400, "temperature", "between"),
    ("completions", {"prompt": "a", "max_tokens": "many"}, 400, "max_tokens", "integer"),
    ("completions", {"prompt": "a", "n": 5}, 400, "n", "--max-num-seqs"),
    ("completions", {"prompt": "a", "model": "other"}, 404, "model", "has 'tiny'"),
    ("completions", [], 400, None, "JSON object"),
    ("chat/completions", {"messages": []}, 400, "messages", "at least 1"),
    ("chat/completions", {"messages": [{"content": "a"}]}, 400, "messages", "role"),
    ("chat/completions", {"messages": [{"role": "user", "content": "refuse"}]}, 400, "messages", "Not that one"),
    ("chat/completions", {"messages": HELLO, "tools": [{"type": "function"}]}, 400, "tools", "Each tool must be"),
    ("chat/completions", {"messages": [{"role": "user", "content": "?" * 64000}]}, 400, "messages", "maximum context"),
    ("chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 21}, 400, "top_logprobs", "20"),
    ("completions", {"prompt": "a", "bad_words": ["b"]}, 400, "bad_words", "does not support"),
    ("completions", {"prompt": "a", "allowed_token_ids": [5]}, 400, "allowed_token_ids", "does not support"),
    ("completions", {"prompt": "a", "stop_token_ids": [-1]}, 400, "stop_token_ids", "out of range"),
    ("completions", {"prompt": "a", "stop": ["b"] * 65}, 400, "stop", "up to 64"),
    ("completions", {"prompt": ["a"] * 1025}, 400, "prompt", "up to 1024"),
    ("completions", {"prompt": "a", "x": json.loads("[" * 70 + "]" * 70)}, 400, "x", "nested"),
    ("completions", {"prompt": "a", "guided_json": {"enum": ["a" * 2**18]}}, 400, "guided_json", "256 KiB"),
    ("completions", {"prompt": "a", "guided_regex": "(", "stream": True}, 400, "guided_regex", "cannot be enforced"),
    ("completions", {"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]}, 400, "guided_choice", "only one"),
    (
        "chat/completions",
        {"messages": HELLO, "response_format": of_schema({"type": "strng"})},
        400,
        "response_format",
        "strng",
    ),
    ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice", "no tools"),
    (
        "chat/completions",
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        400,
        "messages",
        "only text",
    ),
    ("responses", {"input": "a", "previous_response_id": "r"}, 400, "previous_response_id", "stores nothing"),
    ("responses", {"input": "?" * 64000, "stream": True}, 400, "input", "maximum context"),
    ("embeddings", {"input": "a"}, 400, "model", "makes no embeddings"),
    ("moderations", {}, 404, None, "/v1/moderations"),
]


def test_bad_requests_get_one_clear_message_and_disturb_nobody(server):
    def good():
        body = {"prompt": "Hi", "max_tokens": 1500, "seed": 0, "ignore_eos": True, "stop": None, "new_field": 1}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    with ThreadPoolExecutor(1) as pool:
        alongside = pool.submit(good)
        for route, body, status, param, message in BAD_REQUESTS:
            reply = server.http.post(
                f"/v1/{route}", content=json.dumps(body), headers={"Content-Type": "application/json"}
            )
            error = reply.json()["error"]
            assert (reply.status_code, error["param"]) == (status, param) and message in error["message"]
    assert alongside.result() == good()
    assert "Traceback" not in server.log.read_text()


def test_nulls_within_response_format_and_switches_within_template_kwargs(server):
    def num_prompt_tokens(**body):
        reply = server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1, **body})
        return reply.json()["usage"]["prompt_tokens"]

    whole, closed = (
        num_prompt_tokens(response_format={"type": "text", "json_schema": None}),
        {"add_generation_prompt": False},
    )
    assert whole > num_prompt_tokens(**closed) == num_prompt_tokens(chat_template_kwargs=closed)


def test_of_two_tokens_with_one_spelling_the_likelier_is_listed():
    """SentencePiece has both "A" and the byte 0x41, and harnesses compare a token with the largest entry."""
    client = SimpleNamespace(has_tokenizer=True, tokenizer=SimpleNamespace(token_bytes=lambda _: b"A"))
    logprobs, _ = TokenDecoder(client).for_completion([], [Choice(8, -3.0, 2, [(7, -1.0), (8, -3.0)])], 0)
    assert logprobs["top_logprobs"] == [{"A": -1.0}]


@pytest.mark.long
def test_a_model_with_no_tokenizer_scores_token_ids(folder, tmp_path):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with running_server(folder, tmp_path, "--no-ui") as server:
        body = {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "max_tokens": 1}
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token_id}" for token_id in [5, 6, 7, *choice["token_ids"]]]


@pytest.mark.parametrize("settings", [{"temperature": 1e-6}, {"top_p": 1e-6}, {"temperature": 0, "top_k": 9999999}])
def test_extreme_sampling_is_greedy(server, settings):
    first, second = (
        server.http.post("/v1/completions", json={"prompt": "Hi", "seed": 0, **fields})
        for fields in (settings, {"temperature": 0})
    )
    assert first.json()["choices"] == second.json()["choices"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_blocks_running_or_queued(server, stream):
    server.wait_until_idle()
    before = server.stats()["num_generated_tokens"]
    with ExitStack() as connections:
        connections.enter_context(server.send_without_waiting(ENDLESS | {"stream": stream, "n": 4}))
        wait_for(lambda: server.stats()["num_running"] == 1)
        with server.send_without_waiting(ENDLESS | {"stream": stream}):
            wait_for(lambda: server.stats()["num_waiting"] == 1)
        wait_for(lambda: server.stats()["num_waiting"] == 0)
        assert server.stats()["num_running"] == 1
    server.wait_until_idle()
    assert server.stats()["num_generated_tokens"] - before < 4 * ENDLESS["max_tokens"]


def test_the_tokenizer_routes_agree_with_transformers(server, tokenizer):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    chat = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    plain = post("/tokenize", prompt="Hello 🦙", add_special_tokens=False)["tokens"]
    assert plain == tokenizer.encode("Hello 🦙", add_special_tokens=False)
    assert post("/detokenize", tokens=plain) == {"prompt": "Hello 🦙"}
    assert post("/detokenize", tokens=[288])["error"]["param"] == "tokens"
    assert post("/tokenize", messages=HELLO)["tokens"] == chat
    assert post("/v1/chat/completions/render", messages=HELLO) == {"token_ids": chat}
    assert post("/v1/responses/render", input="Hello") == {"token_ids": chat}
    assert post("/v1/completions/render", prompt="Hello") == {"token_ids": tokenizer.encode("Hello")}
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "</s>"


def test_every_chat_route_gives_the_same_answer(client, server):
    settings, other = (
        {"model": "tiny", "extra_body": {"temperature": 0}},
        anthropic.Anthropic(base_url=server.url, api_key=KEY),
    )
    chat = client.chat.completions.create(messages=HELLO, max_tokens=20, **settings)
    response = client.responses.create(input="Hello", max_output_tokens=20, **settings)
    with other.messages.stream(messages=HELLO, max_tokens=20, **settings) as stream:
        message = stream.get_final_message()
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert (response.status, message.stop_reason) == ("incomplete", "max_tokens")
    counted = other.beta.messages.count_tokens(model="tiny", messages=HELLO)
    assert {usage.input_tokens for usage in (response.usage, message.usage, counted)} == {chat.usage.prompt_tokens}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        other.messages.create(model="tiny", messages=[{"role": "user", "content": "?" * 64000}], max_tokens=1)
    assert refusal.value.body["type"] == "error"


def test_the_clients_parse_helper_gets_its_type(client):
    class Verdict(BaseModel):
        is_guilty: bool
        plea: Literal["none", "mercy"]

    answer = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, seed=0)
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    response = client.responses.parse(model="tiny", input="Hi", text_format=Verdict, extra_body={"seed": 0})
    assert isinstance(response.output_parsed, Verdict)


def test_a_format_is_enforced(client):
    form = of_schema({"type": "string", "format": "email", "maxLength": 12})
    [choice] = client.chat.completions.create(model="tiny", messages=HELLO, response_format=form, seed=0).choices
    assert "@" in json.loads(choice.message.content)


def test_max_tokens_beyond_the_context_is_lowered(client):
    usage = client.completions.create(model="tiny", prompt="a", max_tokens=10**9, stop=["a", "e", "t"], seed=0).usage
    assert 0 < usage.completion_tokens < 1000


def test_metrics_count_what_was_served(client, server):
    def counts():
        names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
        return [server.metric(f"vllm:{name}", model_name="tiny") for name in (*names, "request_success_total")]

    server.wait_until_idle()
    before = counts()
    client.completions.create(model="tiny", prompt=[5, 6, 7], max_tokens=9, seed=0, extra_body={"ignore_eos": True})
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [3, 9, 1, 1]
    assert server.metric("vllm:kv_cache_usage_perc") == server.metric("vllm:num_requests_running") == 0
