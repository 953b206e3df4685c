"""A server that is left alone: faults, signals, idle hours and other models."""

import asyncio
import errno
import http.client
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import transformers

from nybble import CheckpointError
from nybble.app.hosting import hosted, model_manager
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.engine.options import EngineOptions
from tests.app.serving import is_gone, running_server, wait_for
from tests.tiny import CHAT_TEMPLATE, copy_of, edit_tensors, oracle_greedy, write_tiny, write_tokenizer

ENDLESS = {"prompt": "a", "max_tokens": 50000, "ignore_eos": True, "stream": True}
# Python runs this as each process starts. None starts while the gate is there, and a signal makes the next step raise.
FAULT = """
import os, signal, sys, time
while os.path.exists(os.path.join(os.path.dirname(__file__), "gate")):
    time.sleep(0.01)
def break_steps(*_):
    sys.modules["nybble.engine.engine"].Engine.step = lambda _: 1 / 0
signal.signal(signal.SIGUSR1, break_steps)
"""
PATIENT = ["--shutdown-timeout", "600"]


@contextmanager
def streaming(server, **body):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | body) as reply:
        next(lines := filter(None, reply.iter_lines()))
        yield lines


def greedy(server, model=None):
    body = {"model": model, "prompt": [5, 6], "temperature": 0, "max_tokens": 8, "prompt_logprobs": 0}
    return server.http.post("/v1/completions", json=body)


@pytest.mark.long
def test_an_engine_that_raises_or_hangs_is_restarted_and_sigterm_drains(served_folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    flags = ["--no-ui", "--engine-timeout", "10", "--max-num-seqs", "1", *PATIENT]
    with running_server(served_folder, tmp_path, *flags) as server:
        answer = greedy(server).json()["choices"]
        for fault, reason in [(signal.SIGUSR1, "ZeroDivisionError"), (signal.SIGSTOP, "no step in 10 s")]:
            (tmp_path / "gate").touch()
            with streaming(server) as lines:
                (engine := server.engine()).send_signal(fault)
                *_, last, done = lines
            assert reason in last and done == "data: [DONE]"
            health, refused = server.http.get("/health"), greedy(server)
            assert health.status_code == refused.status_code == 503 and reason in health.text
            assert refused.headers["retry-after"]
            (tmp_path / "gate").unlink()
            wait_for(lambda: server.http.get("/health").status_code == 200)
            assert is_gone(engine) and greedy(server).json()["choices"] == answer
        assert server.metric("nybble:engine_restarts_total") == 2
        assert server.metric("vllm:request_success_total", finished_reason="error") == 2
        engine = server.engine()
        with ThreadPoolExecutor(1) as pool, server.send_without_waiting(ENDLESS | {"stream": False}):
            wait_for(lambda: server.stats()["num_running"])  # it keeps the next answer from ending before the signal
            queued = pool.submit(server.http.post, "/v1/completions", json=ENDLESS | {"max_tokens": 2000})
            wait_for(lambda: server.stats()["num_waiting"])
            server.process.terminate()
            wait_for(lambda: server.http.get("/health").status_code == 503)
            assert "shutting down" in greedy(server).text
            assert server.stats()["num_running"] == 1 and not queued.done()
        *chunks, last, _ = filter(None, queued.result().iter_lines())
        assert len(chunks) == 1999 and '"finish_reason":"length"' in last
        assert server.process.wait(60) == 0 and is_gone(engine)


@pytest.mark.long
def test_sigterm_waits_for_a_slow_reader_and_a_slow_sender(served_folder, tmp_path):
    body = {"prompt": ["b" * 1000] * 24, "echo": True, "logprobs": 20, "max_tokens": 0}
    with running_server(served_folder, tmp_path, "--no-ui", *PATIENT) as server:
        sender = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)
        sender.putrequest("POST", "/v1/completions")
        sender.putheader("Content-Length", len(question := b'{"prompt": "a", "max_tokens": 1}'))
        sender.endheaders(question[:5])
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            server.process.terminate()
            wait_for(lambda: server.http.get("/health").status_code == 503)
            sender.send(question[5:])
            assert sender.getresponse().status == 200
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(3)
            assert len(reply.read()) > 10**7 and len(reply.json()["choices"]) == 24
        assert server.process.wait(60) == 0


@pytest.mark.long
def test_a_folder_that_changed_is_read_whole_by_the_next_engine(tmp_path):
    def answers():
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        return server.http.post("/tokenize", json=chat).json()["tokens"], greedy(server).json()["choices"][0]["text"]

    def retrain(seed):
        write_tiny(folder, seed=seed, tokenizer=False, max_position_embeddings=100000)
        write_tokenizer(folder, chat_template=f"{seed}: " + CHAT_TEMPLATE)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        [tokens] = oracle_greedy(copy_of(folder, tmp_path / str(seed)), [[5, 6]], 8)
        return tokenizer.encode(f"{seed}: user: Hi</s>assistant:"), tokenizer.decode(tokens, skip_special_tokens=True)

    folder = write_tiny(tmp_path / "final")
    with running_server(folder, tmp_path, "--no-ui", "--idle-unload", "1") as server:
        wait_for(lambda: server.engine() is None)
        assert retrain(1) == answers()
        with streaming(server):  # so that it is not idle
            (engine := server.engine()).suspend()
            expected = retrain(2)
            engine.kill()
        wait_for(lambda: server.stats()["num_restarts"] == 1 and server.stats()["state"] != "restarting")
        assert answers() == expected


def test_a_restart_that_cannot_start_a_process_is_tried_again(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    async def restart():
        box.current.engine = None
        box._has_started.set()
        box._recover("It died.")
        async with asyncio.timeout(120):
            while not box.num_failed_restarts:
                await asyncio.sleep(0.01)
        assert box.current.state == "restarting" and box._tasks

    with monkeypatch.context() as patch:
        patch.setattr(hosted, "EngineProcess", lambda *_: None)
        box = model_manager.ModelManager(Catalog(ModelEntry("tiny", str(tmp_path), EngineOptions())))
    monkeypatch.setattr(hosted, "tokenizer_of", lambda _: None)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    asyncio.run(restart())


@pytest.mark.parametrize("num_changes", [2, 99])
def test_a_model_whose_files_change_as_it_loads_is_loaded_three_times_at_most(tmp_path, monkeypatch, num_changes):
    engines = []

    class Engine(SimpleNamespace):
        def __init__(self, *_):
            super().__init__(failure=None, stop=lambda _: None, kill=lambda _: None, wait_for_exit=lambda: None)
            engines.append(self)

        async def wait_until_ready(self, *_):
            if len(engines) <= num_changes:
                (tmp_path / "progress.json").write_text("1" * len(engines))

    monkeypatch.setattr(hosted, "EngineProcess", Engine)
    monkeypatch.setattr(hosted, "tokenizer_of", lambda _: None)
    monkeypatch.setattr(hosted, "ServedModel", lambda *_: SimpleNamespace(families=()))
    manager = model_manager.ModelManager(Catalog(ModelEntry("tiny", str(tmp_path), EngineOptions())))
    if num_changes == 2:
        assert asyncio.run(manager.start()) is manager.current.model and manager.current.engine is engines[-1]
    else:
        with pytest.raises(CheckpointError, match=r"progress\.json in .* changed during each of 3 tries"):
            asyncio.run(manager.start())
        assert manager.current.engine is None
    assert len(engines) == 3


@pytest.mark.slow
def test_a_killed_server_leaves_no_child_and_frees_its_port(served_folder, tmp_path):
    with running_server(served_folder, tmp_path, "--no-ui") as server, streaming(server):
        (engine := server.engine()).suspend()  # as in a step that hangs
        server.process.kill()
        server.process.wait()
        wait_for(lambda: is_gone(engine))
        socket.create_server(("127.0.0.1", server.http.base_url.port)).close()


@pytest.mark.long
def test_requests_switch_models_in_turn_and_an_idle_one_is_unloaded(served_folder, tmp_path):
    other = write_tiny(tmp_path / "models" / "org" / "other", seed=1, tokenizer=False)
    edit_tensors(copy_of(other, tmp_path / "models" / "broken"), lambda tensors: tensors.pop("lm_head.weight"))
    [expected] = oracle_greedy(other, [[5, 6]], 8)
    flags = ["--no-ui", "--served-model-name", "first", "--idle-unload", "1", "--max-loaded-models", "1"]
    with running_server(served_folder, tmp_path, *flags) as server, ThreadPoolExecutor(1) as pool:
        with streaming(server):
            listed = [each["id"] for each in server.http.get("/v1/models").json()["data"]]
            assert listed == ["first", "broken", "org/other"]
            for name in (str(other), "../models/broken", "org"):
                assert greedy(server, name).status_code == 404
            switching = pool.submit(greedy, server, "org/other")
            with pytest.raises(TimeoutError):
                switching.result(1)
            assert server.stats().items() >= {"model": "first", "num_running": 1}.items()
        assert switching.result().json()["choices"][0]["token_ids"] == expected
        wait_for(lambda: server.engine() is None)
        assert server.stats().items() >= {"state": "unloaded", "weight_bytes": 0}.items()
        assert server.http.get("/health").status_code == 200
        assert greedy(server).json()["choices"][0]["token_ids"] == expected
        failed = greedy(server, "broken")
        assert failed.status_code == 500 and "lm_head.weight" in failed.text
        assert greedy(server).json()["model"] == "org/other"
        with streaming(server, prompt=[5], max_tokens=250):
            server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
    assert "Traceback" not in server.log.read_text()
