import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import nybble
from nybble.app.cli.options import AsJson, Model, for_base_model, with_options
from nybble.app.cli.report import print_table
from nybble.engine.options import EngineOptions
from nybble.quant.pipeline.engines import ENGINES
from nybble.quant.pipeline.options import (
    BUNDLED_KEYWORD,
    DEFAULT_GGUF_TYPE,
    DEFAULT_SAMPLES,
    DEFAULT_SEQ_LEN,
    DEVICES,
    FORMAT_NAMES,
    GGUF_TYPES,
    METHOD_NAMES,
)
from nybble.quant.pipeline.report import AccuracyReport

INTERRUPTED = 130


def _option(panel: str, help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel)


def quantize(
    model: Model,
    out: Annotated[
        str, typer.Argument(help="A new or empty folder, or a file whose name ends in .gguf.", show_default=False)
    ],
    for_engine: Annotated[
        str | None,
        _option("Output", f"Write the best format that this engine loads: {', '.join(ENGINES)}.", "--for"),
    ] = None,
    method: Annotated[str, _option("Weights", f"One of {', '.join(METHOD_NAMES)}.")] = "best",
    bits: Annotated[int | None, _option("Weights", "2, 3, 4 or 8. Default: 4.")] = None,
    group_size: Annotated[
        int | None,
        _option("Weights", "Weights per scale, or -1 for a row. Default: the largest of 128, 64, 32 that divides."),
    ] = None,
    sym: Annotated[
        bool | None,
        _option(
            "Weights", "Without or with zero points. Default: with, below 8 bits, if engines load them.", "--sym/--asym"
        ),
    ] = None,
    gguf_type: Annotated[
        str | None,
        _option("Weights", f"A GGUF file's recipe or type: {', '.join(GGUF_TYPES)}. Default: {DEFAULT_GGUF_TYPE}."),
    ] = None,
    target_size: Annotated[
        str | None, _option("Weights", "Choose each layer's bits so that the weights fit, such as 4.5GB.")
    ] = None,
    head_bits: Annotated[
        int | None, _option("Weights", "8 quantizes the head, and a tied embedding with it. Default: left alone.")
    ] = None,
    tuning_steps: Annotated[
        int | None, _option("Weights", "For each layer, with autoround. Default: 50 on a CPU, 200 on a GPU.")
    ] = None,
    format: Annotated[
        str | None, _option("Output", f"One of {', '.join(FORMAT_NAMES)}. The default suits the method.")
    ] = None,
    max_shard_size: Annotated[str, _option("Output", "The largest size of a weights file.")] = "4GB",
    calibration: Annotated[
        str | None,
        _option("Calibration", f"Text, JSONL, CSV or Parquet, or `{BUNDLED_KEYWORD}`. Default: the model's own text."),
    ] = None,
    samples: Annotated[
        int | None,
        _option(
            "Calibration",
            "How many windows' worth of tokens. Default: {cpu} on a CPU, {cuda} on a GPU.".format(**DEFAULT_SAMPLES),
        ),
    ] = None,
    seq_len: Annotated[int | None, _option("Calibration", f"Tokens in a window. Default: {DEFAULT_SEQ_LEN}.")] = None,
    seed: Annotated[int, _option("Calibration", "For the text that the model writes, and for tuning.")] = 0,
    device: Annotated[str, typer.Option(help=f"One of {', '.join(DEVICES)}.")] = "auto",
    threads: Annotated[
        int | None, typer.Option(help="CPU threads. Default: the cores that this process may use.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let a checkpoint's own tokenizer code run.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a quantized checkpoint and report what it cost. If interrupted, the same command continues."""
    options = dict(locals())  # the parameters above, which are named as nybble.quantize's keywords
    del options["as_json"]
    try:
        from nybble.app.cli.progress import show_progress

        with show_progress() as on_progress:
            report = nybble.quantize(**options, on_progress=on_progress)
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from the last finished layer.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    print_report(report, as_json)
    print(f"Wrote {out}. Try it with: nybble chat {shlex.quote(out)}", file=sys.stderr)


def print_report(report: AccuracyReport, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
        return
    if report.layers:
        print_table(*report.layer_table())
    print_table(None, report.rows())
    for note in report.notes:
        print(note)


@with_options
def evaluate(
    model: Model,
    against: Annotated[
        str, typer.Option(help="The base. It runs in float32, and so does its cache.", show_default=False)
    ],
    text: Annotated[Path, typer.Option(help="A text, JSONL, CSV or Parquet file.", show_default=False)],
    samples: Annotated[
        int, typer.Option(help="How many windows' worth of tokens, from the first that calibration did not see.")
    ] = 16,
    seq_len: Annotated[int | None, typer.Option(help=f"Tokens in a window. Default: {DEFAULT_SEQ_LEN}.")] = None,
    layers: Annotated[bool, typer.Option(help="Also measure the error of each layer.")] = True,
    as_json: AsJson = False,
    *,
    options: EngineOptions,
) -> None:
    """Measure perplexity, KL divergence and top-1 agreement against a base, with the model run as it is served."""
    from nybble.app.cli.progress import show_progress
    from nybble.app.quantize import evaluation

    with show_progress() as on_progress:
        report = evaluation.evaluate(
            model, against, text, for_base_model(options), samples, seq_len, layers, on_progress
        )
    print_report(report, as_json)
