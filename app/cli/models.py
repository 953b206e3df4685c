"""`nybble pull`, `list` and `rm`."""

import json
import logging
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nybble.app.cli.options import AsJson
from nybble.app.cli.serve import check_models_folder, models_folder
from nybble.display import format_bytes, printable, progress_bar
from nybble.errors import OptionError

if TYPE_CHECKING:
    from nybble.app.hosting.inventory import StoredModel

log = logging.getLogger(__name__)

DownloadDir = Annotated[Path | None, typer.Option(help="Where downloads are kept. Default: the Hugging Face cache.")]
ModelsDir = Annotated[
    Path | None, typer.Option(help="The models folder. Default: in your data folder.", callback=check_models_folder)
]


def pull(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or org/model:QUANT for a GGUF file.")],
    revision: Annotated[str | None, typer.Option(help="A branch, a tag or a commit. Default: main.")] = None,
    download_dir: DownloadDir = None,
    trust_remote_code: Annotated[bool, typer.Option(help="Run the tokenizer's own code, to check it.")] = False,
) -> None:
    """Download a model, or update or repair its cached copy. An interrupted download goes on where it stopped."""
    from nybble.app.hosting.download import Progress, download_model
    from nybble.models.checkpoint.hub_cache import hub_name_in

    name, bar = hub_name_in(model) or model, None

    def draw(progress: Progress) -> None:
        nonlocal bar
        num_bytes, total_bytes = progress
        if bar is None:
            bar = shown.enter_context(progress_bar(total_bytes, "B", initial=num_bytes, desc="Downloading"))
        bar.update(num_bytes - bar.n)

    log.info("Checking %s.", printable(name))
    with ExitStack() as shown:
        source = download_model(name, trust_remote_code, draw, revision, download_dir)
    if source.modelfile:
        print(f"{source.name} is in Ollama's store, from where nybble serves it. `ollama pull` updates it.")
        return
    place = source.path(source.gguf_name) if source.gguf_name else source.folder
    print(printable(f"{source.name} is in {place}"))


def list_command(models_dir: ModelsDir = None, download_dir: DownloadDir = None, as_json: AsJson = False) -> None:
    """List the models in the models folder, the Hugging Face cache and Ollama's store."""
    from nybble.app.hosting.inventory import list_models

    def note(problem: str) -> None:
        log.info("Left out: %s", printable(problem))

    models = list_models(models_folder(models_dir), download_dir, note)
    if as_json:
        records = [asdict(model) | {"modified": model.modified.isoformat()} for model in models]
        print(json.dumps(records, indent=2, default=str))
    elif models:
        _print_columns([("NAME", "FORMAT", "SIZE", "MODIFIED", "PATH"), *map(_row, models)])
    else:
        log.info("There are no models on this machine. `nybble pull MODEL` downloads one.")


def remove(
    model: Annotated[str, typer.Argument(help="Its name, as `nybble list` gives it.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    revision: Annotated[str | None, typer.Option(help="Remove only this one. Default: every cached revision.")] = None,
    models_dir: ModelsDir = None,
    download_dir: DownloadDir = None,
) -> None:
    """Remove a model from the models folder or the Hugging Face cache, with its copy in the weights cache."""
    from nybble.app.hosting.removal import plan_removal

    removal = plan_removal(model, models_folder(models_dir), download_dir, revision)
    name, size = printable(removal.name), format_bytes(removal.num_bytes)
    converted = " and its quantized copy in the weights cache" if removal.converted else ""
    if not yes:
        print(f"Remove {name} (at {printable(str(removal.location))}){converted}? That frees {size}. [y/N] ", end="")
        sys.stdout.flush()
        answer = sys.stdin.readline()
        if not answer:
            print()
            raise OptionError("Nothing was removed, as there was no answer. --yes removes without asking.")
        if answer.strip().lower() not in ("y", "yes"):
            print("Nothing was removed.")
            raise typer.Exit(1)
    removal.carry_out()
    print(f"Removed {name}{converted}. That freed {size}.")


def _row(model: "StoredModel") -> tuple[str, ...]:
    name = f"{model.name} --revision {model.revision}" if model.revision else model.name
    modified = f"{model.modified.astimezone():%Y-%m-%d}"
    kind = model.quantization if model.base is None else "LoRA"
    cells = name, f"{model.format} {kind}", format_bytes(model.size_bytes), modified, str(model.path)
    return tuple(map(printable, cells))


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    """One line for each row, however long. A table that wraps would break the names and paths that people copy."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
