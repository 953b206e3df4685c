"""KL divergence against file size: nybble's files beside llama.cpp's, with an importance matrix from the same text.

    python benchmarks/quality_by_size.py wiki.valid.raw wiki.test.raw [RUN ...] --llama-cpp FOLDER [--plot FILE.svg]

A run is SERIES:POINT, such as llama.cpp:IQ3_M, gguf:Q4_K_M, trellis:3 or integer:4. In nybble's series a point may also
be a --target-size, such as gguf:90MB. Files and results stay under --work, and nothing that is there is made again.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from quality_plot import Point, plot

from nybble.app.bench.llama_cpp.programs import QUANTIZE, LlamaCpp
from nybble.app.quantize.evaluation import evaluate
from nybble.engine.machine import usable_cores
from nybble.engine.options import EngineOptions
from nybble.errors import NybbleError, OptionError
from nybble.quant.calibration.source_model import SourceModel

IMATRIX = "llama-imatrix"
WINDOW = 512
SHARED_TYPES = ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
DEFAULT_POINTS = {
    "llama.cpp": ("IQ2_XXS", "IQ3_XXS", *SHARED_TYPES),
    "gguf": SHARED_TYPES,
    "trellis": ("2", "3", "4"),
    "integer": ("3", "4"),
}
# The flag that takes a point, and the others. llama.cpp's files have a quantized embedding, so all of these do.
FLAGS = {
    "gguf": ("--gguf-type", []),
    "trellis": ("--bits", ["--format", "trellis", "--head-bits", "8"]),
    "integer": ("--bits", ["--head-bits", "8"]),
}


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._given, self._work = arguments, arguments.work / Path(arguments.model).resolve().name
        self._results = self._work / f"{arguments.text.stem}-{_digest(arguments.text)}-{arguments.windows}"
        self._results.mkdir(parents=True, exist_ok=True)
        settings = {"model": arguments.model, "text": _digest(arguments.calibration), "samples": arguments.samples}
        saved = _made(self._work / "settings.json", lambda path: path.write_text(json.dumps(settings)))
        if json.loads(saved.read_text()) != settings:
            raise OptionError(f"{self._work} was made from another model or calibration. Give another --work.")

    def measure(self, series: str, point: str) -> None:
        result = self._results / f"{series}-{point}.json"
        if result.exists():
            return
        path = self._by_llama_cpp(point) if series == "llama.cpp" else self._by_nybble(series, point)
        given = self._given
        options = EngineOptions(dtype="float32", kv_cache_dtype="float32", threads=given.threads)
        report = evaluate(  # `nybble eval`, with the base run only once
            str(path), given.model, given.text, options, given.windows, WINDOW, False, logits_folder=self._results
        )
        _made(result, lambda to: to.write_text(json.dumps(report.as_json())))

    def points(self) -> list[Point]:
        """All that were measured on this text, now or earlier."""
        points = []
        for path in self._results.glob("*.json"):
            report, (series, name) = json.loads(path.read_text()), path.stem.split("-", 1)
            kl = report["divergence"]["kl"]
            points.append(Point(series, name, report["size"]["num_bytes"] / 1e6, kl["mean"], kl["standard_error"] or 0))
        return sorted(points, key=lambda point: (point.series, point.megabytes))

    def _by_nybble(self, series: str, point: str) -> Path:
        path, given = self._work / f"{series}-{point}{'.gguf' if series == 'gguf' else ''}", self._given
        flag, others = FLAGS[series]
        if not path.exists():
            choice = ["--target-size" if point.endswith(("MB", "GB")) else flag, point, *others]
            text = ["--calibration", given.calibration, "--samples", given.samples]
            words = ["quantize", given.model, path, *choice, *text, "--seq-len", WINDOW, "--threads", given.threads]
            subprocess.run([sys.executable, "-m", "nybble", *map(str, words)], stdout=sys.stderr, check=True)
        return path

    def _by_llama_cpp(self, type_name: str) -> Path:
        given = self._given

        def quantize(path: Path) -> None:
            if not given.llama_cpp:
                raise OptionError("llama.cpp's files need its programs. Give --llama-cpp FOLDER.")
            programs = LlamaCpp(given.llama_cpp, (IMATRIX, QUANTIZE))
            source = _made(self._work / "F16.gguf", self._convert)
            text = ["-f", given.calibration, "-c", WINDOW, "--chunks", given.samples, "--no-ppl", "-t", given.threads]
            imatrix = _made(
                self._work / "imatrix.gguf",
                lambda to: programs.run(IMATRIX, "-m", source, *text, "-o", to, "--output-format", "gguf"),
            )
            programs.run(QUANTIZE, "--imatrix", imatrix, source, path, type_name, given.threads)

        return _made(self._work / f"llama.cpp-{type_name}.gguf", quantize)

    def _convert(self, path: Path) -> None:
        script = self._given.converter or self._given.llama_cpp / "convert_hf_to_gguf.py"
        if not script.is_file():
            raise OptionError(f"There is no {script}. Give llama.cpp's convert_hf_to_gguf.py as --converter.")
        source = SourceModel(self._given.model)
        [folder] = {source.files.path(name).parent for name in source.checkpoint.weight_files}  # downloads them
        subprocess.run([sys.executable, script, folder, "--outtype", "f16", "--outfile", path], check=True)


def _made(path: Path, make: Callable[[Path], object]) -> Path:
    """An interrupted run leaves nothing under that name."""
    if not path.exists():
        make(unfinished := path.with_name(f"{path.name}.unfinished"))
        unfinished.rename(path)
    return path


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]


def table(points: list[Point]) -> str:
    peers = {point.name: point for point in points if point.series == "llama.cpp"}
    lines = ["| Series | Point | MB | KL | Size and KL over llama.cpp's |", "|---|---|---|---|---|"]
    for point in points:
        peer = peers.get(point.name) if point.series == "gguf" else None
        ratios = f"{point.megabytes / peer.megabytes:.3f}, {point.kl / peer.kl:.2f}" if peer else ""
        kl = f"{point.kl:.4f} ± {point.kl_error:.4f}"
        lines.append(f"| {point.series} | {point.name} | {point.megabytes:.1f} | {kl} | {ratios} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("text", type=Path, help="What the files are measured on.")
    parser.add_argument("runs", nargs="*", help=f"Or a whole series. Default: all of {', '.join(DEFAULT_POINTS)}.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, help="A checkout of llama.cpp that is built, or its programs.")
    parser.add_argument("--converter", type=Path, help="Its convert_hf_to_gguf.py, if that is elsewhere.")
    parser.add_argument("--samples", type=int, default=32, help=f"Windows of {WINDOW} tokens to calibrate on.")
    parser.add_argument("--windows", type=int, default=16, help="And to measure on.")
    parser.add_argument("--work", type=Path, default=Path("build/quality"))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--plot", type=Path, help="Write all results for this model and text as SVG.")
    arguments = parser.parse_intermixed_args()
    runs = [run.partition(":") for run in arguments.runs or DEFAULT_POINTS]
    if unknown := {series for series, _, _ in runs} - DEFAULT_POINTS.keys():
        parser.error(f"there is no series {', '.join(sorted(unknown))}")
    bench = Bench(arguments)
    for series, _, given in runs:
        for point in [given] if given else DEFAULT_POINTS[series]:
            print(f"{series}:{point}", file=sys.stderr)
            bench.measure(series, point)
    print(table(bench.points()))
    if arguments.plot:
        arguments.plot.write_text(plot(f"{Path(arguments.model).name} on {arguments.text.name}", bench.points()))


if __name__ == "__main__":
    try:
        main()
    except (NybbleError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
