"""A server's prefix cache on disk, through unloads, signals and kills."""

import json
import signal
import subprocess

import pytest

from tests.app.serving import EXACT_FLAGS, NYBBLE, is_gone, running_server, wait_for
from tests.app.test_upkeep import streaming
from tests.tiny import oracle_logits, random_tokens

# Python runs this as each process starts. With it, most blocks are still waiting when an answer ends.
SLOW_DISK = """
import time
from nybble.engine.disk.folder import BlockFolder
write = BlockFolder.write
BlockFolder.write = lambda *given: time.sleep(1) or write(*given)
"""
PROMPTS = [random_tokens(100, seed) for seed in range(4)]


def num_cached(server, folder, prompt):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 0}
    answer = server.http.post("/v1/completions", json=body).json()
    expected = float(oracle_logits(folder, prompt)[-1].log_softmax(-1).max())
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=1e-4)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.long
def test_prompts_outlive_an_unload_both_signals_and_a_kill(served_folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (config := tmp_path / "config.toml").write_text(f'prefix_cache_dir = "{tmp_path}/cache"\nprefix-cache-size = "1GB"')
    flags = ["--no-ui", "--num-blocks", "4000", "--config", config]
    with running_server(served_folder, tmp_path, *flags, "--idle-unload", "0.1") as server:
        assert num_cached(server, served_folder, PROMPTS[0]) == 0
        wait_for(lambda: server.engine() is None)
        assert num_cached(server, served_folder, PROMPTS[0]) == 96
        assert server.metric("nybble:disk_cache_hits_total") == 96
        assert num_cached(server, served_folder, PROMPTS[1]) == 0
        server.process.terminate()
        assert server.process.wait() == 0
    with running_server(served_folder, tmp_path, *flags) as server:
        assert num_cached(server, served_folder, PROMPTS[1]) == 96
        engine = server.engine()
        with streaming(server, prompt=PROMPTS[2]):
            server.process.send_signal(signal.SIGINT)
            server.process.wait()
        assert is_gone(engine)
    with running_server(served_folder, tmp_path, *flags) as server:
        assert num_cached(server, served_folder, PROMPTS[2]) == 96
        with streaming(server, prompt=PROMPTS[3]):
            wait_for(lambda: server.stats()["num_disk_written_blocks"] >= 6)
            assert server.metric("nybble:disk_cache_bytes") > 0
            server.engine().kill()
            wait_for(lambda: server.stats()["num_restarts"] and server.stats()["state"] == "ready")
        assert num_cached(server, served_folder, PROMPTS[3]) == 96


@pytest.mark.long
def test_a_batch_writes_its_prompts_before_it_ends(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": PROMPTS[0], "max_tokens": 1}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    files = [tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--prefix-cache-dir", tmp_path / "cache"]
    subprocess.run([*NYBBLE, "batch", tiny, *files, *EXACT_FLAGS], check=True)
    assert sum(path.stat().st_size > 100 for path in tmp_path.rglob("*.kv")) == 6
