"""The time that `nybble quantize` takes with `best`, beside an earlier commit's. Run it in a clone.

    python benchmarks/quantize_time.py wiki.valid.raw --against 3308b37 [--keep FOLDER]

Both run at once on one thread each, so that a busy host slows them alike.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(tree: Path, arguments: list[str]) -> int:
    command = [sys.executable, "-m", "nybble", "quantize", *arguments]
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL).pid


def cpu_seconds(pid: int) -> float:
    _, status, usage = os.wait4(pid, 0)
    if status:
        sys.exit("A run failed.")
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("--against", required=True, help="A commit. Its C library is not built.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, help="A new folder for both results, to give to nybble eval.")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(["git", "archive", args.against], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "x", "-C", scratch], input=archive.stdout, check=True)
        out = args.keep or Path(scratch)
        options = ["--calibration", args.calibration, "--samples", "32", "--seq-len", "512", "--threads", "1"]
        trees = {"now": ROOT, "before": Path(scratch)}
        pids = [start(tree, [args.model, str(out / name), *options]) for name, tree in trees.items()]
        now, before = map(cpu_seconds, pids)
    print(f"{now:.0f} CPU seconds now, and {before:.0f} at {args.against}: {now / before:.2f} of the time")


if __name__ == "__main__":
    main()
