"""`ovdet fit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from runtime.cli.options import BackendOption, BundleOption, DeviceOption, PresetOption
from runtime.cli.outputs import protect_existing, protect_inputs
from runtime.cli.sources import printable
from runtime.engine import Engine
from runtime.errors import InputError


def fit(
    data: Annotated[Path, Argument(help="The folder of a COCO, YOLO or Pascal VOC set.")],
    out: Annotated[Path, Option(help="The vocabulary to write, for --vocabulary.")] = Path("classes.npz"),
    labels: Annotated[str | None, Option(help="Its label file or folder, relative to DATA, if it has several.")] = None,
    seed: Annotated[int, Option(min=0, help="Seeds the views and the folds.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file that is there.")] = False,
    bundle: BundleOption = None,
    preset: PresetOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = 0,
) -> None:
    """Learn a set's classes from its labelled photos. A table of the expected gains goes to standard error."""
    if out.suffix != ".npz":  # so that it cannot replace a photo or a label file
        raise InputError(f"--out {out} must end in .npz.")
    protect_inputs([], [out])
    protect_existing([] if overwrite else [out])
    out.parent.mkdir(parents=True, exist_ok=True)
    with Engine(bundle, preset, backend, device) as engine:
        engine.fit(data, labels, seed=seed).save(out)
    typer.echo(f"The vocabulary is {printable(str(out))}", err=True)
