"""The figures of docs/accuracy.md: quantize real models, and measure each result on text that it has not seen.

    python benchmarks/quality.py WIKITEXT_FOLDER [RUN ...] [--text chat=FILE]

The folder holds wiki.valid.raw and wiki.test.raw of WikiText-2. Finished runs are kept under --work, and not repeated.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from nybble.app.quantize.evaluation import evaluate
from nybble.engine.options import EngineOptions
from nybble.kernels.memory import CPU
from nybble.models.tokenization.tokenizer import load_tokenizer
from nybble.quant.calibration.chunker import Chunker, take
from nybble.quant.calibration.model import LayerwiseModel
from nybble.quant.calibration.source_model import SourceModel
from nybble.quant.calibration.text_files import read_samples
from nybble.quant.divergence import Comparison
from nybble.quant.pipeline.report import Divergence

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
NUM_WINDOWS, WINDOW = 16, 512
WIKITEXT = "--calibration {valid} --samples 32 --seq-len 512"
SHORT_WIKITEXT = "--calibration {valid} --samples 8 --seq-len 512"
INT4 = "--bits 4 --group-size 64 --asym"


@dataclass(frozen=True)
class Run:
    options: str
    model: str = SMALL
    max_kl: float | None = None  # on WikiText-2
    on_every_text: bool = False
    rounds_inputs: bool = False  # with a scale per token, as on a GPU; the CPU back end's own rounding is finer


RUNS = {
    "rtn": Run(f"--method rtn {INT4}", on_every_text=True),
    "gptq": Run(f"--method gptq {INT4} {WIKITEXT}", max_kl=0.150),
    "awq": Run(f"--method awq {INT4} {WIKITEXT}", max_kl=0.140),
    "autoround": Run(f"--method autoround {INT4} {WIKITEXT}", max_kl=0.105),
    "best": Run(f"{INT4} {WIKITEXT}", max_kl=0.075, on_every_text=True),
    "default": Run("", on_every_text=True),
    "360m-rtn": Run("--method rtn", LARGER, on_every_text=True),
    "360m-best": Run("--samples 32", LARGER, on_every_text=True),
    "int8": Run("--method int8"),
    "w8a8": Run(f"--method w8a8 {WIKITEXT}", rounds_inputs=True),
    "fp8": Run("--method fp8"),
    "nf4": Run("--method nf4"),
    "rtn-3": Run("--method rtn --bits 3"),
    "trellis-2": Run(f"--format trellis --bits 2 --head-bits 8 {WIKITEXT}"),
    "trellis-3": Run(f"--format trellis --bits 3 --head-bits 8 {WIKITEXT}", max_kl=0.150),
    "trellis-4": Run(f"--format trellis --bits 4 --head-bits 8 {WIKITEXT}", max_kl=0.040),
    "target-3.3": Run(f"--target-size 101MB {SHORT_WIKITEXT}"),
    "target-4.3": Run(f"--target-size {{best_bytes}} {WIKITEXT}"),
    "target-5.5": Run(f"--target-size 130MB {SHORT_WIKITEXT}"),
}


class Bench:
    def __init__(self, wikitext: Path, texts: dict[str, Path], work: Path, threads: int) -> None:
        self._valid, self._work, self._threads = wikitext / "wiki.valid.raw", work, threads
        self._texts = {"wikitext": wikitext / "wiki.test.raw", **texts}
        work.mkdir(parents=True, exist_ok=True)

    def result(self, name: str) -> dict:
        path, run = self._work / f"{name}.json", RUNS[name]
        result = json.loads(path.read_text()) if path.exists() else self._quantize(name, run)
        for text in self._texts if run.on_every_text else ["wikitext"]:
            path.write_text(json.dumps(result))
            result[text] = result.get(text) or self._measure(name, run, text)
        path.write_text(json.dumps(result))
        return result

    def _quantize(self, name: str, run: Run) -> dict:
        best_bytes = self.result("best")["num_bytes"] if "best_bytes" in run.options else None
        options = [word.format(valid=self._valid, best_bytes=best_bytes) for word in run.options.split()]
        command = [Path(sys.executable).with_name("nybble"), "quantize", run.model, self._work / name, *options]
        before, start = os.times(), time.monotonic()
        done = subprocess.run([*command, "--json", "--threads", str(self._threads)], stdout=subprocess.PIPE, check=True)
        after = os.times()
        cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
        return {**json.loads(done.stdout)["size"], "cpu_s": cpu_s, "wall_s": time.monotonic() - start}

    def _measure(self, name: str, run: Run, text: str) -> dict:
        path = self._work / name
        found = self._by_layers(path, run, text) if run.rounds_inputs else self._through_engine(path, run, text)
        return {
            "kl": found.kl.mean,
            "kl_error": found.kl.standard_error,
            "top1": found.top1_agreement.mean,
            "perplexity": found.perplexity.mean,
            "base_perplexity": found.base_perplexity.mean,
        }

    def _by_layers(self, path: Path, run: Run, text: str) -> Divergence:
        base, model = SourceModel(run.model), SourceModel(path)
        chunker = Chunker(load_tokenizer(base.files, False), base.config.vocab_size, WINDOW, restarts=False)
        cuts = chunker.windows(read_samples(self._texts[text]), text, NUM_WINDOWS * WINDOW)
        windows = [window for _, window in take(cuts, NUM_WINDOWS * WINDOW)]
        pair = [LayerwiseModel(source, CPU, torch.float32) for source in (base, model)]
        return Comparison(pair[0], pair[1], windows).divergence()

    def _through_engine(self, path: Path, run: Run, text: str) -> Divergence:
        options = EngineOptions(dtype="float32", kv_cache_dtype="float32", threads=self._threads)
        (saved := self._work / Path(run.model).name).mkdir(exist_ok=True)
        file = self._texts[text]
        return evaluate(str(path), run.model, file, options, NUM_WINDOWS, WINDOW, False, logits_folder=saved).divergence


def describe(name: str, result: dict) -> str:
    scores = {text: score for text, score in result.items() if isinstance(score, dict)}
    return (
        f"{name:13} {result['num_bytes'] / 1e6:6.1f} MB  {result['bits_per_weight']:.2f} bits  "
        f"{result['cpu_s']:5.0f} CPU s  {result['wall_s']:5.0f} s  perplexity {scores['wikitext']['perplexity']:.2f}  "
        f"top-1 {scores['wikitext']['top1']:.1%}  KL "
        + ", ".join(f"{text} {score['kl']:.4f} ± {score['kl_error']:.4f}" for text, score in scores.items())
    )


def misses(results: dict[str, dict]) -> list[str]:
    """Each promise of the docs that these results break."""
    limits = [(name, "wikitext", run.max_kl) for name, run in RUNS.items() if run.max_kl]
    for name, yardstick, share in (
        ("default", "rtn", 0.5),
        ("360m-best", "360m-rtn", 0.5),
        ("target-4.3", "best", 1),
    ):
        scores = results.get(yardstick, {}).items()
        limits += [(name, text, share * score["kl"]) for text, score in scores if isinstance(score, dict)]
    found = ((name, text, limit, results.get(name, {}).get(text, {}).get("kl", 0)) for name, text, limit in limits)
    return [f"{name} on {text}: KL {kl:.4f} is above {limit:.4f}" for name, text, limit, kl in found if kl > limit]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("runs", nargs="*", help=f"Default: all of {', '.join(RUNS)}.")
    parser.add_argument("--text", action="append", default=[], metavar="NAME=FILE", help="More text to measure on.")
    parser.add_argument("--work", type=Path, default=Path("build/quality"))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.runs) - set(RUNS):
        parser.error(f"there is no run {', '.join(sorted(unknown))}")
    texts = {name: Path(file) for name, _, file in (given.partition("=") for given in arguments.text)}
    bench, results = Bench(arguments.wikitext, texts, arguments.work, arguments.threads), {}
    for name in arguments.runs or RUNS:
        results[name] = bench.result(name)
        print(describe(name, results[name]), flush=True)
    sys.exit("\n".join(misses(results)) or None)


if __name__ == "__main__":
    main()
