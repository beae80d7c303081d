"""The `ovdet` command."""

import logging
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from runtime.cli.build import build
from runtime.cli.compile import compile_engines
from runtime.cli.detect import detect
from runtime.cli.doctor import doctor
from runtime.cli.evaluate import evaluate
from runtime.cli.fit import fit
from runtime.cli.serve import serve
from runtime.errors import OvdetError

app = typer.Typer(
    help="Find objects described in words.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(build)
app.command("compile")(compile_engines)
app.command()(detect)
app.command()(fit)
app.command("eval")(evaluate)
app.command()(serve)
app.command()(doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import

        typer.echo(f"ovdet {version('ovdet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """The options that come before a command."""


def main(arguments: Sequence[str] | None = None) -> None:
    log = logging.getLogger("ovdet")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that open files are finished
    try:
        app(arguments, prog_name="ovdet")
    except (OvdetError, OSError) as error:
        sys.exit(f"ovdet: {error}")
