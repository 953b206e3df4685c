import sys
from importlib.metadata import version
from typing import Annotated

import typer

from nybble.app.cli.bench import bench
from nybble.app.cli.bench_gpu import run_gpu
from nybble.app.cli.chat import chat
from nybble.app.cli.evaluate import evaluate
from nybble.app.cli.inspect import inspect
from nybble.app.cli.quantize import quantize
from nybble.app.cli.serve import serve
from nybble.app.console import set_up_console
from nybble.errors import NybbleError

app = typer.Typer(name="nybble", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(chat)
app.command()(quantize)
app.command("eval")(evaluate)
app.command()(inspect)
app.add_typer(bench, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nybble {version('nybble')}")
        raise typer.Exit


@app.callback()
def nybble(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve, chat with and quantize language models on one GPU or one small machine."""


def main() -> None:
    set_up_console()
    try:
        if sys.argv[1:3] == ["bench", "gpu"]:
            run_gpu(sys.argv[3:])
        else:
            app(prog_name="nybble")
    except NybbleError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
