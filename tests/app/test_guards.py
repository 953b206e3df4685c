"""Keys, strangers and floods."""

import asyncio
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from nybble import EngineError, SamplingParams
from nybble.app.hosting import engine_process
from nybble.app.hosting.requests import EngineRequest
from nybble.engine.options import EngineOptions
from tests.app.serving import KEY, running_server, wait_for

ENDLESS = {"prompt": [5, 6], "max_tokens": 15000, "ignore_eos": True, "stream": True}
SECRET = "my-private-words"
PAGE_PATHS = ["/", "/config", "/openapi.json", "/gradio_api/info", "/gradio_api/queue/join", "/gradio_api/upload"]


@pytest.fixture(scope="module")
def small(served_folder, tmp_path_factory):
    flags = ["--api-key", KEY, "--open-router-routes", "--max-queued-requests", "6", "--no-ui"]
    flags += ["--allowed-hosts", "box.lan", "--allowed-origins", "http://app.lan:3000", "--num-blocks", "4000"]
    with running_server(served_folder, tmp_path_factory.mktemp("log"), *flags) as running:
        yield running


def open_routes(server, key=""):
    paths = [*server.http.get("/openapi.json").json()["paths"], *PAGE_PATHS, "/health/../stats", "/healthy"]
    replies = [
        server.http.request(method, re.sub("{.*}", "tiny", path), headers={"Authorization": key})
        for path in paths
        for method in ("GET", "POST")
    ]
    assert len(paths) > 20
    return {reply.url.path for reply in replies if reply.status_code != 401}


@pytest.mark.parametrize("key", ["", "Bearer wrong", "Basic ???", "Bearer"])
def test_the_key_guards_every_route_but_health(server, key):
    assert open_routes(server, key) == {"/health"}


def test_the_routers_routes_are_opened_on_request_and_generate_nothing(small):
    renders = {f"/v1/{route}/render" for route in ("completions", "chat/completions", "responses", "messages")}
    assert open_routes(small) == {"/health", "/v1/models", *renders}


def test_a_key_comes_in_any_of_the_usual_headers_and_is_not_logged(small):
    assert small.http.get("/stats", auth=("anyone", KEY)).status_code == 200
    for name in ("x-api-key", "api-key"):
        assert small.http.get("/stats", headers={"Authorization": "", name: KEY}).status_code == 200
    for body in ({"prompt": SECRET}, {"prompt": SECRET, "n": SECRET}, {"prompt": "a", "guided_regex": f"({SECRET}"}):
        small.http.post(f"/v1/completions?key={KEY}", json=body)
    assert KEY not in small.log.read_text() and SECRET not in small.log.read_text()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "stranger.example"}, 403),
        ({"Host": "localhost.stranger.example:8000"}, 403),
        ({"Origin": "http://stranger.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:9999"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "BOX.lan:8000"}, 200),
        ({"Origin": "http://app.lan:3000"}, 200),
    ],
)
def test_foreign_hosts_and_origins_are_refused(small, headers, status):
    assert small.http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code == status


def test_an_allowed_page_passes_its_preflight_with_no_key(small):
    asked = {"Origin": "http://app.lan:3000", "Access-Control-Request-Method": "POST", "Authorization": ""}
    reply = small.http.options("/v1/completions", headers=asked)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, asked["Origin"])


def test_a_flood_gets_429_and_the_accepted_finish(small):
    async def flood():
        limits, body = httpx.Limits(max_connections=None), ENDLESS | {"max_tokens": 100}
        async with httpx.AsyncClient(headers=small.http.headers, limits=limits, timeout=120, trust_env=False) as http:
            return await asyncio.gather(*(http.post(f"{small.url}/v1/completions", json=body) for _ in range(120)))

    replies = asyncio.run(flood())
    accepted, refused = ([reply for reply in replies if reply.status_code == code] for code in (200, 429))
    assert len(accepted) >= 6 and refused and len(accepted) + len(refused) == 120
    assert all(reply.text.count("data: ") == 101 for reply in accepted)
    assert all(
        reply.headers["retry-after"] and reply.json()["error"]["type"] == "rate_limit_error" for reply in refused
    )
    small.wait_until_idle()


def test_a_client_that_leaves_makes_room_for_another(small):
    with ExitStack() as connections:
        for _ in range(6):
            connections.enter_context(small.send_without_waiting(ENDLESS))
        wait_for(lambda: small.stats()["num_running"] == 6)
        assert small.http.post("/v1/completions", json={"prompt": "a"}).status_code == 429
        assert small.http.get("/health").status_code == 200
        keyless = small.http.post("/v1/completions/render", json={"prompt": "a"}, headers={"Authorization": ""})
        assert keyless.status_code == 200  # they have a limit of their own
    small.wait_until_idle()
    assert small.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


@pytest.mark.parametrize("key", ["", KEY])
def test_requests_that_send_no_body_take_no_seat(small, key):
    head = f"POST /v1/completions/render HTTP/1.1\r\nHost: localhost\r\napi-key: {key}\r\nContent-Length: 9\r\n\r\n"
    with ExitStack() as connections:
        for _ in range(20):
            connections.enter_context(socket.create_connection(("127.0.0.1", small.http.base_url.port))).sendall(
                head.encode()
            )
        for path in ("/v1/completions", "/v1/completions/render"):
            assert small.http.post(path, json={"prompt": "a", "max_tokens": 1}).status_code == 200


def test_huge_bodies_are_refused_while_others_are_served(small):
    def chat(size):
        return json.dumps({"messages": [{"role": "user", "content": "word " * (size // 5)}]}).encode()

    with small.send_without_waiting(ENDLESS), ThreadPoolExecutor(1) as pool:
        sent = pool.submit(small.http.post, "/v1/chat/completions", content=chat(5_000_000))
        while not sent.done():
            assert small.http.get("/health").status_code == 200
            time.sleep(0.05)
        assert sent.result().json()["error"]["code"] == "context_length_exceeded"
        for content in (chat(9_000_000), iter([chat(9_000_000)])):  # the second states no length
            assert small.http.post("/v1/chat/completions", content=content).status_code == 413
        assert small.http.post("/v1/completions", content=b"[" * 10**6).status_code == 400
    small.wait_until_idle()


@pytest.mark.long
def test_a_reader_that_stalls_is_ended_and_its_blocks_are_freed(served_folder, monkeypatch):
    async def no_neighbours(_):
        return engine_process.OtherModels([], [])

    async def stall(engine):
        await engine.wait_until_ready(no_neighbours, 120, lambda: None)
        turns = engine.generate([EngineRequest([5], SamplingParams(max_tokens=15000, ignore_eos=True))])
        await anext(turns)
        while engine.stats["num_used_blocks"]:
            await asyncio.sleep(0.02)
        assert engine.stats["num_generated_tokens"] < 15000
        with pytest.raises(EngineError, match="more slowly"):
            [updates async for updates in turns]

    monkeypatch.setattr(engine_process, "MAX_UNREAD", 50)
    engine = engine_process.EngineProcess(str(served_folder), EngineOptions(threads=1, num_blocks=1000))
    try:
        asyncio.run(stall(engine))
    finally:
        engine.kill("")
