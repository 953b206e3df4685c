"""The routes for embeddings, reranking and scores, on one server with an embedder and a reranker."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest
import torch
import transformers
from torch.nn import functional

from tests.app.serving import NYBBLE, running_server, wait_for
from tests.pooling import (
    TEXTS,
    assert_close,
    oracle_embeddings,
    oracle_hidden,
    oracle_scores,
    write_model,
    write_modules,
)

pytestmark = pytest.mark.long

QUERY, LONG = "which one?", "word " * 400


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("pooling")


@pytest.fixture(scope="module")
def embedder(home):
    modules = ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None)
    return write_modules(write_model(home / "models/embedder"), *modules, prompts={"query": "q: "})


@pytest.fixture(scope="module")
def reranker(home):
    return write_model(home / "models/reranker", auto=transformers.AutoModelForSequenceClassification)


@pytest.fixture(scope="module")
def server(home, embedder, reranker):
    with running_server(embedder, home, "--no-ui", "--served-model-name", "embedder") as running:
        yield running


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_openai_embeddings(server, embedder):
    def embed(given, **settings):
        reply = client.embeddings.create(model="embedder", input=given, **settings)
        assert [item.index for item in reply.data] == list(range(len(reply.data)))
        return torch.tensor([item.embedding for item in reply.data]), reply.usage.prompt_tokens

    expected, ids = oracle_embeddings(embedder, TEXTS), [[2, 9, 3], [2, 7, 8, 3]]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        as_base64, num_tokens = embed(TEXTS * 4)
        assert_close(as_base64, expected.repeat(4, 1))
        assert num_tokens == 4 * sum(map(len, oracle_hidden(embedder, TEXTS)))
        assert torch.equal(embed(TEXTS * 4, encoding_format="float")[0], as_base64)
        assert_close(embed(TEXTS[1], dimensions=16)[0], functional.normalize(expected[1:2, :16]))
        assert_close(embed(ids)[0], oracle_embeddings(embedder, ids))
        assert_close(embed(ids[0])[0], oracle_embeddings(embedder, ids[:1]))
        assert_close(embed("a", extra_body={"input_type": "query"})[0], oracle_embeddings(embedder, ["q: a"]))
        assert embed(LONG, extra_body={"truncate_prompt_tokens": -1})[1] == 320


def test_reranking_and_scores(server, reranker):
    scores, order = oracle_scores(reranker, QUERY, TEXTS).sigmoid().sort(descending=True)
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    for path in ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"):
        results = post(server, path, model="reranker", query=QUERY, documents=documents, top_n=3)["results"]
        assert [(item["index"], item["document"]["text"]) for item in results] == [(at, TEXTS[at]) for at in order[:3]]
        assert_close([item["relevance_score"] for item in results], scores[:3])
    plain = post(server, "/rerank", model="reranker", query=QUERY, texts=TEXTS, raw_scores=True)
    assert_close([item["score"] for item in plain], scores.logit())
    for queries in (QUERY, [QUERY] * len(TEXTS)):
        data = post(server, "/v1/score", model="reranker", text_1=queries, text_2=TEXTS)["data"]
        assert_close([item["score"] for item in data], scores[order.argsort()])
    cut = post(server, "/v2/rerank", model="reranker", query="a", documents=[LONG], max_tokens_per_doc=10)
    assert cut["usage"]["total_tokens"] == 14
    whole = post(server, "/v2/rerank", model="reranker", query="a", documents=["b " * 20], max_tokens_per_doc=0)
    assert whole["usage"]["total_tokens"] == 24


def test_every_route_reads_the_same_fields(server, embedder):
    query, document = (hidden.mean(0)[:8] for hidden in oracle_hidden(embedder, ["q: a", "b c"]))
    fields = {"model": "embedder", "dimensions": 8, "normalize": False, "max_tokens_per_doc": 2}
    assert_close(post(server, "/v1/embeddings", input="b c d", **fields)["data"][0]["embedding"], document)
    assert_close(post(server, "/api/embed", input="b c d", **fields)["embeddings"][0], document)
    assert_close(post(server, "/api/embeddings", prompt="b c d", **fields)["embedding"], document)
    [ranked] = post(server, "/v1/rerank", query="a", documents=["b c d"], **fields)["results"]
    [scored] = post(server, "/v1/score", text_1="a", text_2="b c d", **fields)["data"]
    assert_close([ranked["relevance_score"], scored["score"]], (query @ document).repeat(2))


def test_ollama(server, embedder):
    expected, client = oracle_embeddings(embedder, TEXTS), ollama.Client(server.url)
    assert_close(client.embed("embedder", TEXTS).embeddings, expected)
    assert_close(client.embeddings("embedder", TEXTS[1]).embedding, expected[1])
    assert not client.embed("embedder", "").embeddings
    assert client.embed("embedder", LONG, truncate=True).prompt_eval_count == 320
    assert client.embed("embedder", LONG, options={"num_ctx": 64}).prompt_eval_count == 64
    with pytest.raises(ollama.ResponseError, match="truncate=true"):
        client.embed("embedder", LONG)
    assert [client.show(name).capabilities for name in ("embedder", "reranker")] == [["embedding"], ["rerank"]]


REFUSALS = [
    ("/v1/embeddings", {"input": ["a", LONG]}, "320 tokens, and input[1] has more"),
    ("/v1/embeddings", {"input": []}, "Give from 1 to 8,192"),
    ("/v1/embeddings", {"input": ["a"] * 8193}, "8,193 texts"),
    ("/v1/embeddings", {"input": ["a", 1]}, "must be text, a list of token ids"),
    ("/v1/embeddings", {"input": [[]]}, "input[0] has no tokens"),
    ("/v1/embeddings", {"input": [9906]}, "check_embedding_ctx_length"),
    ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions must be"),
    ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room"),
    ("/v1/embeddings", {"input": "a", "prompt_name": "passage"}, "It has query"),
    ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "does not support embed_dtype"),
    ("/v1/embeddings", {"input": "a", "embedding_types": ["int8"]}, "does not support embedding_types"),
    ("/v1/embeddings", {"input": "a", "model": "reranker"}, "is a reranker"),
    ("/v1/rerank", {"model": "reranker", "query": "a", "documents": ["a", LONG]}, "documents[1] with its query"),
    ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "one for each"),
    ("/v1/completions", {"prompt": "a"}, "only makes embeddings"),
    ("/api/chat", {"model": "reranker", "messages": [{"role": "user", "content": "a"}]}, "only scores pairs"),
]


@pytest.mark.parametrize(("path", "body", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_refusals(server, path, body, message):
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and message in response.text


def test_a_large_request_lets_others_in_and_ends_with_its_client(server, embedder):
    data, before = json.dumps({"input": [[5] * 300] * 8192}, separators=(",", ":")), server.stats()["num_prompt_tokens"]
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        wait_for(lambda: server.stats()["num_prompt_tokens"] > before)
        with ThreadPoolExecutor(len(TEXTS)) as pool:
            replies = list(pool.map(lambda text: post(server, "/v1/embeddings", input=text), TEXTS))
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort"))
    assert_close([reply["data"][0]["embedding"] for reply in replies], oracle_embeddings(embedder, TEXTS))
    assert server.stats()["num_prompt_tokens"] - before < 300 * 8192


def test_a_batch_file(embedder, tmp_path):
    bodies = {"/v1/embeddings": {"input": TEXTS * 2}, "/v1/score": {"text_1": TEXTS[0], "text_2": TEXTS}}
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    subprocess.run(
        [*NYBBLE, "batch", embedder, tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--threads", "1"], check=True
    )
    embedded, scored = (
        json.loads(line)["response"]["body"]["data"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    )
    expected = oracle_embeddings(embedder, TEXTS)
    assert_close([item["embedding"] for item in embedded], expected.repeat(2, 1))
    assert_close([item["score"] for item in scored], expected @ oracle_embeddings(embedder, [f"q: {TEXTS[0]}"])[0])
