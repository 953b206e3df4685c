import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nybble.app.bench.report import Row, table, writing_in
from nybble.app.cli.bench_gpu import gpu, kernels
from nybble.app.cli.bench_serve import serve
from nybble.app.cli.options import AsJson, OptionalModel, for_base_model, model_or_default, with_options
from nybble.app.cli.report import print_table
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError

if TYPE_CHECKING:
    from nybble.engine.engine import Engine

bench = typer.Typer(help="Measure speed on this machine.", no_args_is_help=True)

AgainstTransformers = Annotated[
    bool, typer.Option("--against-transformers", help="Time transformers too, taking turns on the same work.")
]
DEFAULT_BATCH_SIZES, DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN = (1, 16), 32, 64


@bench.command()
@with_options
def latency(
    model: OptionalModel = None,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="Streams at once; may be repeated. Default: 1 and 16.")
    ] = None,
    input_len: Annotated[int | None, typer.Option(min=1, help="Tokens in a prompt. Default: 32.")] = None,
    output_len: Annotated[int | None, typer.Option(min=2, help="Tokens to generate for each. Default: 64.")] = None,
    num_iters: Annotated[int, typer.Option(min=1, help="Runs, of which the median is shown.")] = 3,
    against_transformers: AgainstTransformers = False,
    against_llama_cpp: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take turns with the llama.cpp that is built in this folder.")
    ] = None,
    as_json: AsJson = False,
    *,
    options: EngineOptions,
) -> None:
    """Time to first token, and tokens per second while decoding."""
    from nybble.app.bench.speed import measure_latency, start_systems

    model, options = model_or_default(model, for_base_model(_from_scratch(options)))
    is_chosen = bool(batch_size or input_len or output_len)
    input_len, output_len = input_len or DEFAULT_INPUT_LEN, output_len or DEFAULT_OUTPUT_LEN
    if against_llama_cpp:
        from nybble.app.bench.llama_cpp.comparison import compare
        from nybble.app.bench.llama_cpp.programs import STANDARD_SCENARIOS, scenarios_of

        if against_transformers:
            raise OptionError("Give one baseline at a time: --against-transformers or --against-llama-cpp.")
        scenarios = scenarios_of(batch_size or [1], input_len, output_len) if is_chosen else STANDARD_SCENARIOS
        engine, setting, rows = compare(model, options, against_llama_cpp, scenarios, num_iters)
        _report(model, engine, setting | {"num_iters": num_iters}, rows, as_json)
        return
    engine, systems = start_systems(model, options, against_transformers)
    max_num_seqs = engine.info.limits.max_num_seqs
    sizes = batch_size or sorted({min(size, max_num_seqs) for size in DEFAULT_BATCH_SIZES})
    if max(sizes) > max_num_seqs:
        raise OptionError(f"--batch-size {max(sizes)} is above --max-num-seqs, which is {max_num_seqs}.")
    rows = [row for size in sizes for row in measure_latency(engine, systems, size, input_len, output_len, num_iters)]
    _report(model, engine, {"input_len": input_len, "output_len": output_len, "num_iters": num_iters}, rows, as_json)


@bench.command()
@with_options
def throughput(
    model: OptionalModel = None,
    num_prompts: Annotated[int, typer.Option(min=1, help="Requests, which all arrive at once.")] = 32,
    input_len: Annotated[int, typer.Option(min=1, help="Tokens in a prompt.")] = 128,
    output_len: Annotated[int, typer.Option(min=2, help="Tokens to generate for each.")] = 64,
    against_transformers: AgainstTransformers = False,
    as_json: AsJson = False,
    *,
    options: EngineOptions,
) -> None:
    """Requests and tokens per second, for many requests of mixed lengths."""
    from nybble.app.bench.speed import measure_throughput, start_systems

    model, options = model_or_default(model, for_base_model(_from_scratch(options)))
    engine, systems = start_systems(model, options, against_transformers)
    rows = list(measure_throughput(engine, systems, num_prompts, input_len, output_len))
    work = {"num_prompts": num_prompts, "input_len": input_len, "output_len": output_len}
    _report(model, engine, work, rows, as_json)


@bench.command()
@with_options
def paging(
    model: Annotated[str | None, typer.Argument(help="Adds the experiments that run this model.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run just this experiment; may be repeated.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Your own trace: JSON lines with input_len, output_len.")] = None,
    num_requests: Annotated[int | None, typer.Option(min=1, help="In each trace.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the plots.")] = Path("paging-plots"),
    as_json: AsJson = False,
    *,
    options: EngineOptions,
) -> None:
    """The experiments of the PagedAttention paper, on this scheduler and block pool."""
    from nybble.app.bench.paging.suite import run_suite
    from nybble.app.bench.plots import draw_experiment

    results = {}
    options = _from_scratch(options) if model else options
    for experiment in run_suite(model, options, only or [], trace, num_requests):
        results[experiment.name] = {"title": experiment.title, "how": experiment.how, "rows": experiment.rows}
        if not as_json:
            print_table(*table(experiment.rows), f"{experiment.title} ({experiment.how})")
        with writing_in(out, f"plots to {out}"):
            draw_experiment(experiment, out)
    print(json.dumps(results, indent=2) if as_json else f"The plots are in {out}.")


bench.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(gpu)
bench.command()(kernels)
bench.command()(serve)


def _from_scratch(options: EngineOptions) -> EngineOptions:
    """The option may come from a config file that `serve` shares."""
    if options.has_disk_cache:
        warnings.warn("A benchmark computes its prompts, so it does without --prefix-cache-dir.", stacklevel=2)
    # A model's own head is left out unless it is asked for: what it gains depends on the text.
    return replace(options.without_disk_cache(), speculative_model=options.speculative_model or "none")


def _report(model: str, engine: "Engine", work: Row, rows: list[Row], as_json: bool) -> None:
    from nybble.app.bench.speed import hardware

    stats = engine.stats()
    setting = {"model": model, "weights": engine.info.weights, "hardware": hardware(engine)}
    setting |= {key: stats[key] for key in ("backend", "weight_bytes", "kv_cache_dtype")} | work
    if as_json:
        print(json.dumps(setting | {"results": rows}, indent=2))
        return
    print_table(None, setting.items())
    print_table(*table(rows))
