"""Two workers behind vllm-router, started with the command in the docs."""

import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from tests.app.serving import KEY, running_server, wait_for
from tests.tiny import edit_json

DOCS = Path(__file__).parents[2] / "docs" / "operating.md"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def running_router(programs, workers):
    [command] = re.findall(r"^python (-m vllm_router.*?)\n```", DOCS.read_text(), re.DOTALL | re.MULTILINE)
    ours = {"30000": (port := free_port()), "29000": free_port(), "http://box1:8000": workers[0].url}
    ours |= {"http://box2:8000": workers[1].url}
    arguments = [ours.get(word, word) for word in command.split() if word != "\\"]
    headers = {"Authorization": f"Bearer {KEY}"}
    with ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen([programs / "python", *arguments])).kill)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120))

        def is_up():
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        wait_for(is_up)
        yield http


def test_conversations_stay_on_their_worker_and_outlive_it(programs, folder, tmp_path_factory):
    def turn(messages):
        """Which worker answered, and the share of the prompt that it had cached."""
        before = [each.stats()["num_prompt_tokens"] for each in alive]
        reply = router.post("/v1/chat/completions", json={"model": "tiny", "messages": messages, "max_tokens": 4})
        messages += [reply.raise_for_status().json()["choices"][0]["message"], {"role": "user", "content": "Go on"}]
        [worker] = [
            each for each, count in zip(alive, before, strict=True) if each.stats()["num_prompt_tokens"] > count
        ]
        usage = reply.json()["usage"]
        return worker.url, usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]

    def start_stream(messages):
        body = {"model": "tiny", "messages": messages, "max_tokens": 3000, "ignore_eos": True, "stream": True}
        reply = stack.enter_context(router.stream("POST", "/v1/chat/completions", json=body))
        next(lines := filter(None, reply.iter_lines()))
        return lines

    edit_json(folder / "config.json", max_position_embeddings=8000)
    flags = ["--no-ui", "--api-key", KEY, "--open-router-routes", "--served-model-name", "tiny"]
    with ExitStack() as stack:
        alive = [stack.enter_context(running_server(folder, tmp_path_factory.mktemp("log"), *flags)) for _ in "ab"]
        router = stack.enter_context(running_router(programs, alive))
        chats = [[{"role": "user", "content": f"{letter} " * 200}] for letter in "ABCDEFGHIJKL"]
        homes = [turn(chat)[0] for chat in chats[:6]]
        busy = start_stream(chats[0])  # a new conversation goes to the worker with the least to do
        homes += [turn(chat)[0] for chat in chats[6:]]
        list(busy)
        for chat, home in [*zip(chats, homes, strict=True)] * 3:
            url, cached = turn(chat)
            assert url == home and cached > 0.8
        assert set(homes) == {each.url for each in alive}

        doomed, safe = (start_stream(chats[homes.index(each.url)]) for each in alive)
        alive.pop(0).process.kill()
        with suppress(httpx.TransportError):
            assert '"length"' not in "".join(doomed)
        assert '"finish_reason":"length"' in list(safe)[-2]
        assert {turn(chat)[0] for chat in chats} == {alive[0].url}
