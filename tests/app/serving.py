"""A real `nybble serve`, in a process of its own."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

KEY = "s3cret-key"
NYBBLE = [sys.executable, "-m", "nybble"]
EXACT_FLAGS = ["--dtype", "float32", "--kv-cache-dtype", "float32", "--threads", "1"]


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str
    http: httpx.Client

    def stats(self):
        return self.http.get("/stats").json()

    def wait_until_idle(self):
        wait_for(lambda: not any(self.stats()[key] for key in ("num_running", "num_waiting", "num_used_blocks")))


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


@contextmanager
def running_server(folder, log_folder, *flags):
    log = log_folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen([*NYBBLE, "serve", folder, "--port", "0", *EXACT_FLAGS, *flags], stderr=file)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"API: (\S+)/v1", log.read_text())

    try:
        url = wait_for(announced)[1]
        with httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False
        ) as http:
            yield Server(process, log, url, http)
    finally:
        process.kill()
        process.wait()
