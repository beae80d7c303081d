"""`ovdet eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from runtime.cli.options import BackendOption, BundleOption, DeviceOption, PresetOption, TileOption
from runtime.datasets.coco import CocoSet
from runtime.datasets.layout import DEFAULT_LABELS
from runtime.engine import Engine


def evaluate(
    data: Annotated[Path, typer.Argument(help="Folder with the photos and the label file.")],
    labels: Annotated[str, typer.Option(help="COCO or LVIS label file, relative to DATA.")] = DEFAULT_LABELS,
    bundle: BundleOption = None,
    preset: PresetOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = 0,
    tile: TileOption = None,
) -> None:
    """Score a bundle on a labelled set, and print the figures as JSON. LVIS labels get LVIS's protocol."""
    from runtime.datasets import evaluation  # its COCO library is slow to import

    dataset = CocoSet.read(data, labels)
    with Engine(bundle, preset, backend, device) as engine:
        typer.echo(json.dumps(evaluation.evaluate(engine, dataset, tile=tile), indent=2))
