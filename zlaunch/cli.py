"""The command line: parse, call, print."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from zlaunch import __version__
from zlaunch.errors import Stopped, ZlaunchError
from zlaunch.screen.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"zlaunch {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune under DeepSpeed ZeRO-3 from one YAML spec, and end with a model that loads."""


@app.command(context_settings={"ignore_unknown_options": True})  # so that --lora_r=8 gets its "did you mean"
def train(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="The YAML spec.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Values that replace the spec's.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Move an earlier run in `output` aside.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """Train, then save and verify the result."""
    from zlaunch.commands import train as command

    with _reporting_errors(debug):
        command.train(spec, overrides or (), restart)


@contextmanager
def _reporting_errors(debug: bool) -> Iterator[None]:
    try:
        yield
    except (ZlaunchError, Stopped) as error:
        if debug:
            print(printable(traceback.format_exc()), file=sys.stderr)
        print(printable(str(error) if isinstance(error, Stopped) else f"Error: {error}"), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
