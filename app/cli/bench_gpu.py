import argparse
import importlib.util
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from nybble.errors import OptionError

OUT_HELP = "The folder for report.md and report.json."
DTYPES = ("float16", "bfloat16", "float32")


def gpu(context: typer.Context) -> None:
    """Check the Triton kernels, graphs and overlap on this GPU, and time serving."""
    run_gpu(context.args)


def run_gpu(arguments: Sequence[str]) -> None:
    """Newer versions of typer parse with pydantic, which a bare GPU machine may lack."""
    parser = argparse.ArgumentParser("nybble bench gpu", description=gpu.__doc__, allow_abbrev=False)
    parser.add_argument("--compile-only", action="store_true", help="With no GPU: check every launch's machine code.")
    parser.add_argument("--smoke", action="store_true", help="With no GPU: run a tiny shape in the interpreter.")
    parser.add_argument("--target", action="append", help="Compile for this GPU, such as sm_90. Default: all.")
    parser.add_argument("--shape", action="append", help="Compile only 1b, 8b, gpt-oss, qwen3.5, gemma4 or ops.")
    parser.add_argument("--weights", action="append", help="Compile or time this type of weight, such as int4 or q4_k.")
    parser.add_argument("--only", action="append", help="Run this section, such as streams or moe. Default: all.")
    parser.add_argument("--dtype", default="float16", help="The type of activations. Default: float16.")
    parser.add_argument("--out", type=Path, default="gpu-report", help=f"{OUT_HELP} Default: gpu-report.")
    args = parser.parse_args(arguments)
    if args.compile_only and args.smoke:
        raise OptionError("Give --compile-only or --smoke, and not both.")
    if (args.target or args.shape) and not args.compile_only:
        raise OptionError("--target and --shape choose what --compile-only compiles. Add that option.")
    if args.only and args.compile_only:
        raise OptionError("--only chooses sections that run, and --compile-only runs none. Leave one of them out.")
    _need_triton()
    _check("--dtype", [args.dtype], DTYPES)
    if args.smoke:
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    from nybble.app.bench.gpu.compile_only import MODELS, OPS, compile_sections
    from nybble.app.bench.gpu.report import publish
    from nybble.app.bench.gpu.shapes import FULL, SMOKE
    from nybble.app.bench.gpu.suite import CHECKS, TIMINGS, run_suite
    from nybble.kernels.examples import ALL_TYPES
    from nybble.kernels.triton.device import GPUS

    weights = _check("--weights", args.weights or [], ALL_TYPES)
    if args.compile_only:
        targets = _check("--target", args.target or [*GPUS], GPUS)
        shapes = _check("--shape", args.shape or [*MODELS, OPS], [*MODELS, OPS])
        publish(compile_sections(targets, shapes, weights, args.dtype), args.out)
    else:
        sections = [*CHECKS, *TIMINGS]
        chosen = _check("--only", args.only or sections, sections)
        if weights and "linear" not in chosen:
            raise OptionError("--weights chooses what the section `linear` times. Add --only linear.")
        scale = SMOKE if args.smoke else FULL
        run_suite(replace(scale, timed_types=(*weights,)) if weights else scale, args.dtype, chosen, args.out)


def kernels(
    model: Annotated[str | None, typer.Argument(help="Its layers' shapes are used. Default: Llama-3.1-8B's.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Find this GPU's best tiles and crossings.")] = False,
    quantization: Annotated[str | None, typer.Option(help="As the model will be served.")] = None,
    dtype: Annotated[str, typer.Option(help="As the model will be served.")] = "auto",
    out: Annotated[Path, typer.Option(help=OUT_HELP)] = Path("kernels-report"),
) -> None:
    """Time the linear kernels on this GPU beside torch's."""
    _need_triton()
    _check("--dtype", [dtype], ("auto", *DTYPES))
    from nybble.app.bench.gpu.report import publish
    from nybble.app.bench.gpu.suite import kernel_sections

    publish(kernel_sections(model, quantization, dtype, tune), out)


def _need_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise OptionError("This command needs the triton package: pip install triton.")


def _check(flag: str, given: list[str], known: Collection[str]) -> list[str]:
    if unknown := [value for value in given if value not in known]:
        raise OptionError(f"{flag} must be one of {', '.join(known)}, not {unknown[0]!r}.")
    return list(dict.fromkeys(given))
