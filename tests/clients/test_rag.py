"""Retrieval by other people's programs: one server embeds, reranks and answers."""

import json
import os
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.app.serving import running_server, wait_for

CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
NOTES = [
    "The canteen serves lentil soup on Mondays.",
    "The key to the bicycle shed is kept in the blue teapot.",
    "Invoices are paid within thirty days.",
    "The printer on the second floor takes only recycled paper.",
    "Bicycles may not be left in the corridor.",
]
QUESTION = "Where is the key to the bicycle shed kept?"
LANGCHAIN = """
import json, sys
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, chat, embedder, reranker, question, *notes = sys.argv[1:]
embeddings = OpenAIEmbeddings(base_url=f"{url}/v1", model=embedder, api_key="none", check_embedding_ctx_length=False)
store = InMemoryVectorStore.from_texts(notes, embeddings)
rerank = CohereRerank(base_url=url, model=reranker, cohere_api_key="none", top_n=1)
model = ChatOpenAI(base_url=f"{url}/v1", model=chat, api_key="none", temperature=0, max_tokens=40)
for _ in range(3):
    [best] = rerank.compress_documents(store.similarity_search(question, k=3), question)
    answer = model.invoke(f"{best.page_content}\\n\\n{question}").content
print(json.dumps([best.page_content, answer]))
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    flags = ["--no-ui", "--quantization", "int8", "--allowed-models", EMBEDDER, "--allowed-models", RERANKER]
    with running_server(CHAT, tmp_path_factory.mktemp("log"), *flags, defaults=[]) as server:
        yield server


def requests_by_model(server):
    assert server.log.read_text().count("Weights: ") == 3, "each model loads once"
    return [server.metric("vllm:request_success_total", model_name=name) for name in (EMBEDDER, RERANKER, CHAT)]


def test_a_langchain_script_retrieves_reranks_and_answers(box, run):
    best, answer = json.loads(run("python", "-c", LANGCHAIN, box.url, CHAT, EMBEDDER, RERANKER, QUESTION, *NOTES))
    assert best == NOTES[1] and "teapot" in answer
    assert all(requests_by_model(box))


@pytest.mark.skipif("OPEN_WEBUI" not in os.environ, reason="set OPEN_WEBUI to the path of the open-webui command")
def test_open_webui_chats_with_a_document(box, tmp_path):
    settings = {
        "DATA_DIR": str(tmp_path),
        "OFFLINE_MODE": "true",
        "ANONYMIZED_TELEMETRY": "false",
        "WEBUI_AUTH": "false",
        "ENABLE_OLLAMA_API": "false",
        "OPENAI_API_BASE_URL": f"{box.url}/v1",
        "OPENAI_API_KEY": "none",
        "RAG_EMBEDDING_ENGINE": "openai",
        "RAG_OPENAI_API_BASE_URL": f"{box.url}/v1",
        "RAG_EMBEDDING_MODEL": EMBEDDER,
        "ENABLE_RAG_HYBRID_SEARCH": "true",
        "RAG_RERANKING_ENGINE": "external",
        "RAG_EXTERNAL_RERANKER_URL": f"{box.url}/v1/rerank",
        "RAG_RERANKING_MODEL": RERANKER,
        "RAG_TOP_K_RERANKER": "1",
        "RAG_TEMPLATE": "{{CONTEXT}}",  # its own is too long for so small a model
        "ENABLE_RETRIEVAL_QUERY_GENERATION": "false",
        "CHUNK_SIZE": "70",
        "CHUNK_OVERLAP": "0",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [os.environ["OPEN_WEBUI"], "serve", "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, env=os.environ | settings, cwd=tmp_path)

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    def post(path, **arguments):
        return http.post(path, **arguments).raise_for_status().json()

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http:
            wait_for(is_up, 900)
            token = post("/api/v1/auths/signin", json={"email": "", "password": ""})["token"]
            http.headers["Authorization"] = f"Bearer {token}"
            upload = {"file": ("notes.txt", "\n\n".join(NOTES))}
            file = post("/api/v1/files/", files=upload, params={"process_in_background": False})
            chat = {"model": CHAT, "messages": [{"role": "user", "content": QUESTION}], "stream": False}
            chat |= {"temperature": 0, "max_tokens": 40, "files": [{"type": "file", "id": file["id"]}]}
            reply = post("/api/chat/completions", json=chat)
    finally:
        process.kill()
        process.wait()
    assert "teapot" in reply["choices"][0]["message"]["content"]
    assert reply["sources"][0]["document"] == [NOTES[1]]
    assert all(requests_by_model(box))
