"""The `ovdet` command."""

import logging
import signal
import sys
from collections.abc import Sequence

import typer

from runtime.cli.build import build
from runtime.cli.detect import detect
from runtime.cli.doctor import doctor
from runtime.cli.evaluate import evaluate
from runtime.errors import OvdetError

app = typer.Typer(
    help="Find objects described in words.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(build)
app.command()(detect)
app.command("eval")(evaluate)
app.command()(doctor)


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
