"""`ovdet serve`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from runtime.cli.options import BackendOption, BundleOption, DeviceOption, PresetOption
from runtime.engine import Engine
from runtime.errors import InputError
from runtime.optional import require


def serve(
    bundle: BundleOption = None,
    preset: PresetOption = None,
    vocabulary: Annotated[
        list[str] | None, Option(help="Offer a saved vocabulary: NAME=FILE. Repeat for more.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. Others than loopback need a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    token: Annotated[
        str | None, Option(envvar="OVDET_TOKEN", help="The bearer token. The variable keeps it out of `ps`.")
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone who can reach the address use it.")] = False,
    allow_host: Annotated[list[str] | None, Option(help="A host name to answer to when there is no token.")] = None,
    queue: Annotated[int, Option(min=0, help="How many requests may wait before the next gets 503.")] = 16,
    backend: BackendOption = "auto",
    device: DeviceOption = 0,
    threads: Annotated[int, Option(min=0, help="A CPU backend's threads. 0 means one for each core.")] = 0,
) -> None:
    """Serve detection over HTTP, with a page for trying prompts."""
    if token is not None and not re.fullmatch("[!-~]+", token := token.strip()):
        raise InputError("A token is made of ASCII letters, digits and punctuation, without spaces.")
    files: dict[str, Path] = {}
    for text in vocabulary or []:
        name, _, file = text.partition("=")
        if not name or not file or name in files:
            raise InputError(f"--vocabulary takes NAME=FILE, with each name once, not {text!r}.")
        files[name] = Path(file).expanduser()
    require("runtime.serve.server", "serve").serve(
        partial(Engine, bundle, preset, backend, device, threads),
        files,
        host=host,
        port=port,
        token=token,
        no_auth=no_auth,
        allowed_hosts=allow_host or [],
        queue=queue,
    )
