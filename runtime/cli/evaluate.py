"""`ovdet eval`."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from typer import Argument, Option

from runtime.cli.classes import parse_thresholds
from runtime.cli.options import (
    BackendOption,
    BundleOption,
    DeviceOption,
    ExclusiveOption,
    PresetOption,
    ThresholdOption,
    TileOption,
)
from runtime.cli.outputs import protect_existing, protect_inputs
from runtime.cli.sources import printable
from runtime.engine import Engine
from runtime.errors import InputError
from runtime.vocabulary.vocabulary import Vocabulary


def evaluate(
    data: Annotated[Path, Argument(help="The folder of a COCO, YOLO or Pascal VOC set.")],
    labels: Annotated[str | None, Option(help="Its label file or folder, relative to DATA, if it has several.")] = None,
    vocabulary: Annotated[Path | None, Option(help="A saved vocabulary, in place of the set's class names.")] = None,
    threshold: ThresholdOption = None,
    tile: TileOption = None,
    exclusive: ExclusiveOption = False,
    report: Annotated[Path | None, Option(help="Write a page with curves and drawn mistakes to this folder.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the files that are there.")] = False,
    bundle: BundleOption = None,
    preset: PresetOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = 0,
) -> None:
    """Score a labelled set. The figures go to standard output as JSON, and a table of the classes to standard error."""
    from runtime.datasets import class_names, evaluation, per_class, reading  # their libraries are slow to import
    from runtime.datasets.report import report_files, write_report

    dataset = reading.read_dataset(data, labels, split="val")
    if report:
        if report.exists() and not report.is_dir():
            raise InputError(f"--report {report} is a file. Give a folder.")
        protect_inputs(filter(None, [*(image.path for image in dataset.images), vocabulary]), report_files(report))
        protect_existing([] if overwrite else report_files(report))
    saved, positions = Vocabulary.load(vocabulary) if vocabulary else None, np.arange(len(dataset.classes))
    if saved:
        dataset, positions = class_names.shared_classes(dataset, saved.names)

    with Engine(bundle, preset, backend, device) as engine:
        dataset, wanted = evaluation.unseen(dataset, engine.bundle), engine.vocabulary(saved or dataset.classes)
        floors = engine.thresholds(wanted, parse_thresholds(threshold or [], wanted))
        thresholds = np.array([floors[positions == index].min() for index in range(len(dataset.classes))])
        found = evaluation.search(engine, dataset, wanted, tile=tile, exclusive=exclusive)
        results = [class_names.renumbered(each, positions) for each in found]
        figures = evaluation.score(engine, dataset, results, thresholds)
    judged = per_class.judge(dataset, results)
    classes = per_class.by_class(dataset, judged, thresholds)
    typer.echo(json.dumps(figures | {"classes": {each.name: each.figures() for each in classes}}, indent=2))
    typer.echo(_aligned(per_class.table_rows(classes)), err=True)
    if report:
        title = f"{vocabulary.name if vocabulary else 'Class names'} on {data.resolve().name}"
        page = write_report(report, title, figures, classes, judged, list(dataset.classes), thresholds)
        typer.echo(f"The report is {printable(str(page))}", err=True)


def _aligned(rows: list[list[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
