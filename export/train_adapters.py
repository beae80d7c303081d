"""Train the open detector's adapters: `python export/train_adapters.py DATA --out adapters.safetensors`."""

import logging
import math
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from safetensors.torch import load_file

from export.adapting.loop import VIEWS_A_STEP, train
from export.adapting.losses import Losses
from export.adapting.photos import gather, teaching_words
from export.adapting.student import new_student
from export.adapting.teacher import Teacher
from export.adapting.validation import held_out_ap
from export.adapting.views import Views
from export.checkpoints import weights_digest
from export.options import HEAD, BuildOptions
from export.parts import open_detector_files
from export.records import ADAPTERS_FILE, HEAD_FILE
from export.training.resuming import checkpoint_path, resume
from runtime import Engine, OvdetError

log = logging.getLogger("ovdet")

# Grids are shares of the checkpoint's square, which for B/32 has 576 patches. Training takes turns on
# three, each for a share of the steps, and what it learns carries over to the graphs' grids.
_TURNS = {272 / 576: 0.68, 374 / 576: 0.26, 1.0: 0.06}
_EPOCHS = 6


def main(
    out: Annotated[Path, typer.Option(help="The safetensors file to write.")],
    data: Annotated[list[Path] | None, typer.Argument(help="COCO, YOLO or VOC sets: folders or label files.")] = None,
    unlabelled: Annotated[list[Path] | None, typer.Option(help="A folder of plain photos. Repeatable.")] = None,
    check: Annotated[list[Path] | None, typer.Option(help="A set that is all held out. Repeatable.")] = None,
    holdout: Annotated[int, typer.Option(min=0, help="Photos to hold out from each set, up to half of it.")] = 20,
    captions: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Further words to teach: one sentence a line.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help=f"Default: {_EPOCHS} views of each photo.")] = None,
    prune: Annotated[
        float, typer.Option(min=0, max=0.9, help="The share of MLP neurons to remove, if the bundle has no adapters.")
    ] = 0.2,
    bundle: Annotated[Path | None, typer.Option(help="An `accurate` bundle: the teacher, and the start.")] = None,
    seed: int = 0,
) -> None:
    """Teach the small grids what the bundle's largest one sees, and what the labels say. Run it again to resume."""
    if out.suffix != ".safetensors":  # so that it cannot replace a photo or a label file
        raise typer.BadParameter("it must end in .safetensors.", param_hint="--out")
    torch.manual_seed(seed)
    course = gather(data or [], unlabelled or [], check or [], holdout, set(HEAD_FILE.record(HEAD)["trained_on"]))
    with Engine(bundle, "accurate") as engine:
        folder, *start = files = open_detector_files(BuildOptions.from_record(engine.bundle.manifest.options))
        if (weights := weights_digest(files)) != engine.bundle.part("owl").weights:
            raise typer.BadParameter("its open detector's weights have changed. Build it again.", param_hint="--bundle")
        teacher = Teacher(engine)
        classes = course.classes | {name: [name] for name in teacher.trained if name not in course.classes}
        words = teacher.words(teaching_words(classes, captions))
        held_out = {name: (each, teacher.words([*each.classes.values()])) for name, each in course.held_out.items()}
        views = Views(teacher.lessons(course.photos, list(classes), words), words, teacher.settings, seed)

    steps = steps or math.ceil(_EPOCHS * len(course.photos) / VIEWS_A_STEP)
    earlier = [stem for file in start for stem in ADAPTERS_FILE.record(file)["trained_on"]]
    record = {
        "checkpoint": teacher.settings.text.model,  # the digest of the weights without adapters
        "settings": {"start": weights, "steps": steps, "prune": prune, "words": len(words), "seed": seed},
        "trained_on": sorted({each.image.path.stem for each in course.photos}.union(earlier)),
    }
    grids = [(round(share * teacher.settings.side**2), turns) for share, turns in _TURNS.items()]
    smallest, checkpoint = grids[0][0], checkpoint_path(out, record)
    losses = Losses(torch.from_numpy(words), len(classes))
    adapters = resume(checkpoint, {}).get("adapters") or (load_file(start[0]) if start else None)
    student = new_student(folder, adapters, prune, views, smallest, losses.words)

    def judge() -> float:
        figures = {name: held_out_ap(student, *each, teacher.settings, smallest) for name, each in held_out.items()}
        for name, figure in figures.items():
            log.info("AP on the photos held out from %s: %.1f", name, figure)
        return float(np.mean([*figures.values()] or 0))

    ADAPTERS_FILE.save(out, train(student, losses.to(student.device), views, grids, steps, judge, checkpoint), record)
    checkpoint.unlink(missing_ok=True)
    typer.echo(f"Wrote {out}. Build with it: ovdet build --adapters {out} --calibration PHOTOS")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        typer.run(main)
    except OvdetError as error:
        raise SystemExit(str(error)) from error
