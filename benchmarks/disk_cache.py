"""How soon a long prompt's first token comes after a restart, with --prefix-cache-dir. Each row is a new process.

python benchmarks/disk_cache.py [--model MODEL] [--tokens 4000] [--quantization int8] [--threads N] [--repeats 3]
    [--folder DIR]
"""

import argparse
import os
import random
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from nybble.child_process import Channel, Child

TARGET = 20  # times as soon
NUM_ANSWER_TOKENS = 8


class Run(NamedTuple):
    first_token_s: float
    cpu_s: float  # of all threads, until then
    longest_pause_s: float | None  # of the other stream, if there is one
    num_cached_tokens: int
    choices: list[tuple[int, float]]


def run(parent: Channel, model: str, options: dict, num_tokens: int, has_stream: bool) -> None:
    """As a server's engine does: it warms up, and then steps."""
    from nybble import SamplingParams
    from nybble.engine.engine import Engine
    from nybble.engine.options import EngineOptions

    engine, rng = Engine(model, EngineOptions(**options)), random.Random(0)
    engine.warm_up()
    prompt = [rng.randrange(engine.info.limits.vocab_size) for _ in range(num_tokens)]
    if has_stream:
        engine.add_request(1, prompt[-1:], SamplingParams(max_tokens=None, seed=0, ignore_eos=True))
        for _ in range(8):
            engine.step()
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    stream_times_s, first, choices = [start_s], None, []
    engine.add_request(0, prompt, SamplingParams(max_tokens=NUM_ANSWER_TOKENS, temperature=0, ignore_eos=True))
    while engine.has_work:
        for update in engine.step():
            if update.request_id:
                stream_times_s.append(time.perf_counter())
                continue
            first = first or (time.perf_counter() - start_s, time.process_time() - start_cpu_s)
            choices += [choice[:2] for choice in update.choices]
            if update.is_last:
                engine.abort(1)
    pause_s = max((later - earlier for earlier, later in pairwise(stream_times_s)), default=None)
    assert first
    parent.send(tuple(Run(*first, pause_s, engine.stats()["num_disk_cached_tokens"], choices)))


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=3, help="of each row that reads")
    parser.add_argument("--folder", help="on the disk to measure. Default: the temporary folder")
    given = parser.parse_args()
    sys.path.append(str(Path(__file__).parent))
    print(f"Load average: {os.getloadavg()[0]:.1f}.\n")
    print("| | first token, s | times as soon | CPU time, s | tokens from disk | the stream's longest pause, s |")
    print("|---|---|---|---|---|---|")
    baseline: list[Run] = []

    def row(name: str, folder: Path | None, repeats: int = 1, is_cold: bool = False, has_stream: bool = False) -> float:
        options = {"quantization": given.quantization, "threads": given.threads, "prefix_cache_dir": folder}
        runs = []
        for _ in range(repeats):
            if folder and is_cold:
                drop_from_page_cache(folder)
            with Child("The engine", "disk_cache:run", given.model, options, given.tokens, has_stream) as child:
                runs.append(Run(*child.receive()))
        baseline.extend(runs)
        if any(other.choices != baseline[0].choices for other in runs):
            print("Its tokens or logprobs differ from the first row's, as they may on a GPU.", file=sys.stderr)
        seconds, cpu_s = median(one.first_token_s for one in runs), median(one.cpu_s for one in runs)
        pause = f"{median(one.longest_pause_s or 0 for one in runs):.3f}" if has_stream else ""
        gain = baseline[0].first_token_s / seconds
        print(
            f"| {name} | {seconds:.3f} | {gain:.1f} | {cpu_s:.3f} | {runs[0].num_cached_tokens} | {pause} |", flush=True
        )
        return gain

    with tempfile.TemporaryDirectory(dir=given.folder) as scratch:
        folder = Path(scratch)
        row("no folder", None)
        row("computed and written", folder)
        gain = row("read from the page cache", folder, given.repeats)
        if hasattr(os, "posix_fadvise"):
            row("read from the disk", folder, given.repeats, is_cold=True)
        row("read beside a stream", folder, given.repeats, has_stream=True)
    if gain < TARGET:
        sys.exit(f"After a restart the first token should come {TARGET} times as soon.")


if __name__ == "__main__":
    main()
