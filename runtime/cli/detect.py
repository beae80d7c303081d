"""`ovdet detect`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from tqdm import tqdm
from typer import Argument, Option

from runtime.bundle import digest
from runtime.cli.batch import Batch
from runtime.cli.classes import parse_classes, parse_inside, parse_thresholds
from runtime.cli.coco_results import CocoResults
from runtime.cli.dataset import DatasetFolder
from runtime.cli.journal import STANDARD_OUTPUT, Journal, has_results
from runtime.cli.options import (
    BackendOption,
    BundleOption,
    DeviceOption,
    ExclusiveOption,
    PresetOption,
    ThresholdOption,
    TileOption,
)
from runtime.cli.outputs import place_copies, protect_existing, protect_inputs
from runtime.cli.sources import find_sources
from runtime.datasets.coco import CocoSet
from runtime.engine import Engine
from runtime.errors import InputError
from runtime.media.video import RECONNECT_SECONDS
from runtime.results.tracking import Tracker
from runtime.vocabulary.vocabulary import Vocabulary


def detect(
    sources: Annotated[list[str], Argument(help="Images, folders, videos, camera numbers or URLs.")],
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help="A class to find. Repeat for more.")] = None,
    prompts: Annotated[Path | None, Option(help="A class file: one class a line, or a YAML or JSON list.")] = None,
    example: Annotated[
        list[str] | None, Option(help="A class by example: NAME=IMAGE or NAME=IMAGE@X1,Y1,X2,Y2.")
    ] = None,
    vocabulary: Annotated[Path | None, Option(help="A saved vocabulary. Any prompts come after its classes.")] = None,
    labels: Annotated[Path | None, Option(help="A COCO label file, in place of prompts; --coco uses its ids.")] = None,
    threshold: ThresholdOption = None,
    max_detections: Annotated[int, Option(min=1)] = 100,
    masks: Annotated[bool, Option("--masks", help="Add a mask to each detection.")] = False,
    tile: TileOption = None,
    exclusive: ExclusiveOption = False,
    inside: Annotated[list[str] | None, Option(help="Keep a class only within another: PART=PARENT.")] = None,
    track: Annotated[bool, Option("--track", help="Give each object in a video an id that stays with it.")] = False,
    save: Annotated[Path | None, Option(help="The annotated image or video, or a folder for several.")] = None,
    jsonl: Annotated[Path | None, Option(help="Write JSON Lines here; - is standard output.")] = None,
    coco: Annotated[Path | None, Option(help="Write COCO results here.")] = None,
    dataset: Annotated[Path | None, Option(help="Write a data set to this folder: the photos and labels.")] = None,
    format: Annotated[Literal["coco", "yolo", "voc"] | None, Option(help="The data set's. Default: coco.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the results that are there.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the files that are there.")] = False,
    reconnect: Annotated[float, Option(min=0, help="Seconds to keep trying a lost stream.")] = RECONNECT_SECONDS,
    bundle: BundleOption = None,
    preset: PresetOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = 0,
) -> None:
    """Find objects. With no prompts, label everything from the built-in vocabulary."""
    classes, example_files = parse_classes(prompt or [], prompts, example or [])
    parents = parse_inside(inside or [])
    if labels and (classes or vocabulary):
        raise InputError("--labels names the classes, so give no prompts and no --vocabulary with it.")
    if format and not dataset:
        raise InputError("--format is the format of a data set. Add --dataset and a folder.")
    lines = _journal_path(jsonl, coco, dataset, resume, overwrite)
    folder = DatasetFolder(dataset, format or "coco", overwrite) if dataset else None
    found = find_sources(sources, save)
    found = folder.inputs(found) if folder else found
    problems = [each.problem for each in found if each.problem]
    if problems and (overwrite or len(problems) == len(found)):  # a mistyped source must not cost earlier results
        raise problems[0]
    if track:
        if all(each.kind == "photo" for each in found):
            raise InputError("--track follows objects through a video, and the sources are all photos.")
        Tracker()  # a missing extra is reported before the models load
    outputs = [*(place_copies(found, save) if save else []), *filter(None, [lines, coco])]
    files = [each.address for each in found if isinstance(each.address, Path)]
    inputs = list(filter(None, [*files, *example_files, prompts, vocabulary, labels]))
    protect_inputs(inputs, outputs)
    if folder:
        folder.protect([*inputs, *outputs])
    resuming = resume and has_results(lines)
    if has_results(lines) and not (resume or overwrite):
        raise InputError(f"{lines} already has results. Add --resume to go on, or --overwrite to start again.")
    if not (resuming or overwrite):
        protect_existing(outputs)
    labelled = CocoSet.read(labels.parent, labels.absolute(), rescale=False) if labels else None
    results = CocoResults(coco, found, labelled) if coco else None

    with Engine(bundle, preset, backend, device) as engine:
        given = [Vocabulary.load(vocabulary)] if vocabulary else []
        if described := labelled.classes if labelled else classes:
            given.append(engine.vocabulary(described))
        wanted = engine.vocabulary(Vocabulary.joined(given) if len(given) > 1 else next(iter(given), None))
        settings: dict[str, Any] = {"threshold": parse_thresholds(threshold or [], wanted), "masks": masks}
        settings |= {"max_detections": max_detections, "tile": tile, "exclusive": exclusive, "inside": parents}
        search = partial(engine.detect, prompts=wanted, **settings)
        run = digest(engine.fingerprint(wanted), settings, track)[:8]
        journal = Journal(lines, run) if lines else None
        if journal and resuming:
            journal.resume(found)
        alone = len(found) == 1 and found[0].kind == "photo"
        with tqdm(total=len(found), unit="image", disable=alone or None) as progress:
            batch = Batch(search, run, journal, progress, reconnect, engine.concurrency, track)
            try:
                batch.run(found)
            finally:
                if journal:
                    journal.close()
                    if results and journal.started:
                        results.write(journal)
    if folder and journal and journal.started:
        folder.write(journal, found, wanted.names)
    raise typer.Exit(int(batch.failures > 0))


def _journal_path(
    jsonl: Path | None, coco: Path | None, dataset: Path | None, resume: bool, overwrite: bool
) -> Path | None:
    """Where the JSON Lines go. COCO results and data sets are made from them, so those always have some."""
    lines = jsonl or (coco and coco.with_name(f"{coco.name}.jsonl")) or (dataset and dataset / "detections.jsonl")
    is_file = lines is not None and lines != STANDARD_OUTPUT and (lines.is_file() or not lines.exists())
    if (coco or dataset) and not is_file:
        raise InputError(f"{'--coco' if coco else '--dataset'} needs --jsonl to be a file, or left out.")
    if resume and (overwrite or not is_file):
        raise InputError("--resume needs the --jsonl, --coco or --dataset of the earlier run, and no --overwrite.")
    return lines
