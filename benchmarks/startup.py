"""Seconds from typing a command to its answer: `nybble --help`, and the first and later starts of `nybble serve`.

python benchmarks/startup.py [--repeats 5] [MODEL and options of serve]
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import psutil
from huggingface_hub import constants

NYBBLE = [sys.executable, "-m", "nybble"]
QUESTION = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}


def time_help() -> list[float | None]:
    start_s, before = time.perf_counter(), os.times()
    subprocess.run([*NYBBLE, "--help"], check=True, stdout=subprocess.DEVNULL)
    return [None, None, None, time.perf_counter() - start_s, sum(os.times()[2:4]) - sum(before[2:4])]


def wait_for_answer(server: subprocess.Popen, port: int, path: str, body: dict | None = None) -> float:
    """Asks as soon as the port is open, and gives the time at which the whole answer has come."""
    while server.poll() is None:
        connection = HTTPConnection("127.0.0.1", port)
        try:
            connection.request(
                "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
            )
            text = (reply := connection.getresponse()).read().decode()
            if reply.status != 200:
                raise RuntimeError(f"{path} answered {reply.status}: {text}")
            return time.perf_counter()
        except ConnectionError:
            time.sleep(0.02)
        finally:
            connection.close()
    raise RuntimeError("The server ended.")


def time_web_ui(server: subprocess.Popen, port: int, start_s: float) -> list[float]:
    """To the first screen, which is one reply; the CPU time of the server's own process by then; and to the tabs."""
    first_s = wait_for_answer(server, port, "/") - start_s
    cpu_s = sum(psutil.Process(server.pid).cpu_times()[:2])
    return [first_s, cpu_s, wait_for_answer(server, port, "/ui/tabs") - start_s]


def time_start(arguments: list[str], folder: Path) -> list[float | None]:
    """To the web UI and to the first answer, and the CPU time of all the server's processes by then."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Quantized weights and conversations go to the folder, and downloads stay where they are.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NYBBLE_")}
    environment |= {"HF_HOME": constants.HF_HOME, "XDG_CACHE_HOME": str(folder), "XDG_DATA_HOME": str(folder)}
    command, start_s = [*NYBBLE, "serve", *arguments, "--no-config", "--port", str(port)], time.perf_counter()
    with (folder / "log").open("w") as log, ThreadPoolExecutor(1) as pool:
        server = subprocess.Popen(command, env=environment, stderr=log)
        try:
            ui = None if "--no-ui" in arguments else pool.submit(time_web_ui, server, port, start_s)
            answer_s = wait_for_answer(server, port, "/v1/chat/completions", QUESTION) - start_s
            times, parent = ui.result() if ui else [None] * 3, psutil.Process(server.pid)
            return [*times, answer_s, sum(sum(process.cpu_times()[:4]) for process in (parent, *parent.children()))]
        except RuntimeError as error:
            sys.exit(f"{error}\n{(folder / 'log').read_text()}")
        finally:
            server.terminate()
            server.wait()


def print_row(name: str, runs: list[list[float | None]]) -> None:
    def cell(values: tuple) -> str:
        spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
        return f"{statistics.median(values):.2f}{spread}"

    print(f"| {name} | {' | '.join('' if None in column else cell(column) for column in zip(*runs, strict=True))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeats", type=int, default=5)
    own, others = parser.parse_known_args()
    print(f"Load average: {os.getloadavg()[0]:.1f}. Medians and ranges of {own.repeats} runs.\n")
    print("| seconds | first screen | its CPU time | all tabs | first answer | all CPU time |\n" + "|---" * 6 + "|")
    print_row("`nybble --help`", [time_help() for _ in range(own.repeats)])
    with tempfile.TemporaryDirectory() as scratch:
        print_row("first start", [time_start(others, Path(scratch))])
        print_row("later starts", [time_start(others, Path(scratch)) for _ in range(own.repeats)])
