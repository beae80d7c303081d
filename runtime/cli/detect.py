"""`ovdet detect`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm
from typer import Argument, Option

from runtime.bundle import digest
from runtime.cli.batch import Batch
from runtime.cli.options import BackendOption, BundleOption, DeviceOption, PresetOption, TileOption
from runtime.cli.results import STANDARD_OUTPUT, Journal
from runtime.cli.sources import find_sources, protect
from runtime.datasets.coco import CocoSet
from runtime.engine import Engine, Threshold
from runtime.errors import InputError
from runtime.media.video import partial_path
from runtime.vocabulary.class_files import read_prompts
from runtime.vocabulary.prompts import Description, Example
from runtime.vocabulary.vocabulary import Vocabulary


def detect(
    sources: Annotated[list[str], Argument(help="Images, folders, videos, camera numbers or stream URLs.")],
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help="A class to find. Repeat for more.")] = None,
    prompts: Annotated[Path | None, Option(help="A file with one class a line: name, synonym, synonym.")] = None,
    example: Annotated[
        list[str] | None, Option(help="A class by example: NAME=IMAGE or NAME=IMAGE@X1,Y1,X2,Y2.")
    ] = None,
    vocabulary: Annotated[Path | None, Option(help="A saved vocabulary, in place of prompts.")] = None,
    labels: Annotated[Path | None, Option(help="A COCO label file, in place of prompts; --coco uses its ids.")] = None,
    threshold: Annotated[list[str] | None, Option(help="The lowest score: NUMBER, or NAME=NUMBER for a class.")] = None,
    max_detections: Annotated[int, Option(min=1)] = 100,
    masks: Annotated[bool, Option("--masks", help="Add a mask to each detection.")] = False,
    tile: TileOption = None,
    save: Annotated[Path | None, Option(help="The annotated image or video, or a folder for several.")] = None,
    jsonl: Annotated[Path | None, Option(help="Write JSON Lines here; - is standard output.")] = None,
    coco: Annotated[Path | None, Option(help="Write COCO results here.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the results that are there.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the results that are there.")] = False,
    bundle: BundleOption = None,
    preset: PresetOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = 0,
) -> None:
    """Find objects. With no prompts, label everything from the built-in vocabulary."""
    classes, example_files = _classes(prompt or [], prompts, example or [])
    if bool(classes) + bool(vocabulary) + bool(labels) > 1:
        raise InputError("Give prompts, --vocabulary or --labels, not more than one of them.")
    if coco and jsonl == STANDARD_OUTPUT:
        raise InputError("--coco needs --jsonl to be a file, or left out.")
    lines = jsonl or (coco and coco.with_name(f"{coco.name}.jsonl"))
    if resume and (overwrite or lines in (None, STANDARD_OUTPUT)):
        raise InputError("--resume needs the --jsonl or --coco file of the earlier run, and no --overwrite.")
    if coco and lines and coco.exists() and not lines.exists() and not overwrite:
        raise InputError(f"{coco} is already there. Add --overwrite to replace it.")
    found = find_sources(sources, save)
    files = [each.address for each in found if isinstance(each.address, Path)]
    written = [each.saved for each in found] + [
        partial_path(each.saved) for each in found if each.saved and each.is_video
    ]
    protect(filter(None, [*files, *example_files, prompts, vocabulary, labels]), filter(None, [*written, lines, coco]))
    dataset = CocoSet.read(labels.parent, labels.name) if labels else None

    with Engine(bundle, preset, backend, device) as engine:
        wanted = engine.vocabulary(
            Vocabulary.load(vocabulary) if vocabulary else dataset.classes if dataset else classes or None
        )
        settings = {"threshold": _thresholds(threshold or [], wanted), "max_detections": max_detections}
        search = partial(engine.detect, prompts=wanted, masks=masks, tile=tile, **settings)  # type: ignore[arg-type]
        run = digest(wanted.names, wanted.phrases, example, engine.preset.name, settings, masks, tile)[:8]
        journal = Journal(lines, run, resume=resume, overwrite=overwrite) if lines else None
        alone = len(found) == 1 and not found[0].is_video
        with tqdm(total=len(found), unit="image", disable=alone or None) as progress:
            batch = Batch(search, journal, progress)
            try:
                batch.run(found)
            finally:
                if journal:
                    journal.close()
                    if coco:
                        journal.write_coco(coco, dataset)
    raise typer.Exit(int(batch.failures > 0))


def _classes(
    names: list[str], file: Path | None, examples: list[str]
) -> tuple[dict[str, list[Description]], list[Path]]:
    """The classes that the options describe, and the example images that they read."""
    classes: dict[str, list[Description]] = {name: [name] for name in names}
    for name, synonyms in (read_prompts(file) if file else {}).items():
        classes.setdefault(name, []).extend(synonyms)
    images = []
    for text in examples:
        parsed = re.fullmatch(r"(.+?)=(.+?)(?:@((?:-?\d+(?:\.\d*)?, ?){3}\d+(?:\.\d*)?))?", text)
        if not parsed:
            raise InputError(f"--example takes NAME=IMAGE or NAME=IMAGE@X1,Y1,X2,Y2, not {text!r}.")
        images.append(Path(parsed[2]))
        box = [float(edge) for edge in parsed[3].split(",")] if parsed[3] else None
        classes.setdefault(parsed[1], []).append(Example(images[-1], box))
    return classes, images


def _thresholds(texts: list[str], vocabulary: Vocabulary) -> Threshold:
    try:
        values = {name: float(number) for name, _, number in (text.rpartition("=") for text in texts)}
    except ValueError as error:
        raise InputError(f"--threshold takes NUMBER or NAME=NUMBER, such as 0.4 or cat=0.4: {error}") from error
    general = values.pop("", None)
    if not values:
        return general
    return values if general is None else dict.fromkeys(vocabulary.names, general) | values
