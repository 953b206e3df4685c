"""The commands under their names, and the short ones whole."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from nybble.app.chat.template_option import read_chat_template
from nybble.app.cli.bench import bench
from nybble.app.cli.bench_gpu import gpu
from nybble.app.cli.bench_serve import serve as bench_serve
from nybble.app.cli.doctor import doctor
from nybble.app.cli.models import list_command, pull, remove
from nybble.app.cli.options import (
    AsJson,
    ChatTemplate,
    Model,
    OptionalModel,
    SectionedCommand,
    for_base_model,
    model_or_default,
    with_options,
)
from nybble.app.cli.quantize import evaluate, quantize
from nybble.app.cli.report import print_table
from nybble.app.cli.serve import serve
from nybble.app.cli.settings import ConfiguredCommand
from nybble.display import format_bytes, printable
from nybble.engine.options import EngineOptions
from nybble.errors import EngineError, RequestError
from nybble.user_folders import expand_user


@with_options
def chat(
    model: OptionalModel = None,
    system: Annotated[str, typer.Option(help="The system prompt.", show_default=False)] = "",
    temperature: Annotated[float | None, typer.Option(help="Default: the model's, or 0.7.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the model's, or 0.9.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer. Default: no limit.")] = None,
    chat_template: ChatTemplate = None,
    *,
    options: EngineOptions,
) -> None:
    """Chat in the terminal."""
    from nybble.app.conversation import chat_params
    from nybble.app.terminal import TerminalChat
    from nybble.engine.engine import Engine
    from nybble.engine.sampling_params import SamplingParams

    given: dict = {key: value for key, value in (("temperature", temperature), ("top_p", top_p)) if value is not None}
    SamplingParams(**given, max_tokens=max_tokens)  # refuses a bad value before the model is loaded
    engine = Engine(*model_or_default(model, for_base_model(options)), read_chat_template(chat_template))
    TerminalChat(engine, system, chat_params(engine.info, **given, max_tokens=max_tokens)).run()


@with_options
def batch(
    model: Model,
    requests: Annotated[
        Path, typer.Argument(metavar="IN", help="JSONL: custom_id, method, url and body on each line.")
    ],
    results: Annotated[Path, typer.Argument(metavar="OUT", help="JSONL. If it is there, the run resumes from it.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, whatever OUT holds.")] = False,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the results.")] = None,
    chat_template: ChatTemplate = None,
    engine_timeout: Annotated[
        float, typer.Option(min=2, help="Restart an engine whose step takes more seconds.")
    ] = 600,
    as_json: AsJson = False,
    *,
    options: EngineOptions,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    from nybble.app.batch.run import run_batch
    from nybble.app.hosting.catalog import ModelEntry

    entry = ModelEntry(served_model_name or model, model, options, read_chat_template(chat_template))
    counts = run_batch(entry, expand_user(requests), expand_user(results), overwrite, engine_timeout)
    summary = (
        "{requests:,} requests: {answered:,} answered now, {resumed:,} before, {failed:,} refused. "
        "{prompt_tokens:,} prompt tokens, {cached_tokens:,} of them cached, and {generated_tokens:,} generated."
    )
    print(json.dumps(counts, indent=2) if as_json else summary.format_map(counts))
    if counts["unfinished"]:
        raise EngineError(
            f"The engine failed on {counts['unfinished']:,} requests. {results} says why. Rerun to retry."
        )
    if counts["failed"]:
        raise RequestError(
            f"{counts['failed']:,} of the requests were refused. {results} says why. Correct them, and rerun."
        )


@with_options
def inspect(model: Model, as_json: AsJson = False, *, options: EngineOptions) -> None:
    """Show a checkpoint's format, kernels and memory, without loading or downloading its weights."""
    from nybble.app.inspection import inspect_model

    facts = inspect_model(model, options)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    stored = "unquantized" if facts["format"] == "plain" else facts["format"]
    online = f", quantized to {facts['converted_to']} on load" if facts["converted_to"] else ""
    fitting = f"{facts['max_model_len']:,} tokens, of the model's {facts['context_length']:,}"
    if note := facts.get("context_note"):
        fitting += f". {note}"
    rows = [
        (
            "Model",
            f"{model} ({facts['family']}, {facts['model_impl']}, {facts['num_weights'] / 1e6:,.1f} million weights)",
        ),
        ("Format", f"{stored}, {format_bytes(facts['stored_bytes'])}{online}"),
        *([("Written by", facts["tool"])] if facts["tool"] else []),
        (
            "Bits per weight",
            f"{facts['bits_per_weight']}; {facts['bits_per_weight_with_head']} with embedding and head",
        ),
        ("Back end", f"{facts['backend']} ({facts['hardware']})"),
        ("Weights in memory", format_bytes(facts["weight_bytes"])),
        *_task_rows(facts),
        ("Context that fits", f"None. {facts['problem']}" if facts["problem"] else fitting),
    ]
    print_table(None, rows)
    print_table(("Layer", "Count", "Type", "Kernel"), [list(layer.values()) for layer in facts["layers"]])
    if facts["gguf_types"]:
        print_table(("GGUF type", "Tensors", "In the file", "In memory"), list(map(_type_row, facts["gguf_types"])))


def _task_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    needed, free = format_bytes(facts["memory_needed_bytes"]), format_bytes(facts["free_bytes"])
    if facts["task"] == "generate":
        return [
            *([("Offloaded", facts["offload"])] if facts["offload"] else []),
            ("Memory needed", f"{needed} and the KV cache; {free} is free"),
            ("KV cache", f"{facts['kv_cache_dtype']}, {format_bytes(facts['kv_cache_bytes_per_token'])} per token"),
            *([("Takes", "text and images")] if facts["takes_images"] else []),
            *([("Drafts with", facts["speculative_model"])] if facts["speculative_model"] != "none" else []),
        ]
    embeddings = f"embeddings of {facts['dimensions']:,} values, pooled by {' and '.join(facts['pooling'])}"
    return [
        ("Memory needed", f"{needed}; {free} is free"),
        ("Makes", embeddings if facts["task"] == "embed" else "a score for each query and document"),
        *([("Prompts", printable(", ".join(facts["prompts"])))] if facts["prompts"] else []),
    ]


def _type_row(size: dict[str, Any]) -> list[object]:
    stored, held = size["stored_bytes"], size["memory_bytes"]
    growth = f" ({held / stored:.2f} times the file)" if held > 1.005 * stored else ""
    return [size["type"], size["count"], format_bytes(stored), format_bytes(held) + growth]


commands = typer.Typer(add_completion=False, rich_markup_mode=None)
commands.command(cls=ConfiguredCommand)(serve)
commands.command(cls=ConfiguredCommand)(chat)
commands.command(cls=ConfiguredCommand)(batch)
commands.command(cls=ConfiguredCommand)(pull)
commands.command("list", cls=ConfiguredCommand)(list_command)
commands.command("rm", cls=ConfiguredCommand)(remove)
commands.command(cls=ConfiguredCommand)(quantize)
commands.command("eval", cls=ConfiguredCommand)(evaluate)
commands.command(cls=ConfiguredCommand)(inspect)
commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(doctor)
commands.add_typer(bench, name="bench")
for command in bench.registered_commands:
    # One has its own parser, and the other's options are a client's.
    command.cls = SectionedCommand if command.callback in (gpu, bench_serve) else ConfiguredCommand
