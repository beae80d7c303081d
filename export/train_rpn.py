"""Train the RPN head on a COCO-format folder: `python export/train_rpn.py DATA --out head.safetensors`."""

import math
import random
from pathlib import Path
from typing import Annotated

import torch
import typer

from export.checkpoints import fetch
from export.models.backbone import Backbone, load_clip
from export.models.rpn import RpnHead
from export.options import CLIP
from export.training.loop import train
from export.training.resuming import checkpoint_path
from export.training.teacher import add_teacher_boxes
from export.training.views import Views
from runtime.datasets.coco import CocoSet


def main(
    data: Annotated[Path, typer.Argument(help="Folder with images/ and the label file.")],
    out: Annotated[Path, typer.Option(help="The safetensors file to write.")],
    labels: Annotated[str, typer.Option(help="Label file, relative to DATA.")] = "instances.json",
    epochs: Annotated[int, typer.Option(min=1)] = 60,
    batch: Annotated[int, typer.Option(min=1)] = 32,
    holdout: Annotated[int, typer.Option(min=0, help="Images to keep back for fitting scores.")] = 0,
    holdout_source: Annotated[str, typer.Option(help="Keep back only images with this `source`.")] = "",
    teacher: Annotated[str, typer.Option(help="A DETR checkpoint that adds missing boxes.")] = "",
    clip: Annotated[str, typer.Option(help="open_clip RN50 checkpoint: Hub name or folder.")] = CLIP,
    seed: int = 0,
) -> None:
    """Train the head over the frozen backbone. Run the same command again to resume."""
    torch.manual_seed(seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dataset = CocoSet.read(data, labels)
    eligible = [image.id for image in dataset.images if holdout_source in ("", image.source)]
    if holdout > min(len(eligible), len(dataset.images) - 1):
        raise typer.BadParameter(f"only {len(eligible)} images could be kept back.", param_hint="--holdout")
    held = set(random.Random(seed).sample(eligible, holdout))
    images = [image for image in dataset.images if image.id not in held]
    if teacher:
        images = add_teacher_boxes(images, list(dataset.classes), fetch(teacher), device)
    record = {
        "settings": {"epochs": epochs, "batch": batch, "seed": seed, "teacher": bool(teacher)},
        "trained_on": sorted({image.path.stem for image in images}),
        "held_out": sorted(image.path.stem for image in dataset.images if image.id in held),
    }
    views = Views(images, math.ceil(epochs * len(images) / batch), batch, seed)
    backbone = Backbone(load_clip(str(fetch(clip))).visual)
    checkpoint = checkpoint_path(out, record)
    train(backbone, RpnHead(list(dataset.classes)), views, checkpoint, device).save(out, record)
    checkpoint.unlink(missing_ok=True)
    typer.echo(f"Wrote {out}. Build with it: ovdet build --head {out}")


if __name__ == "__main__":
    typer.run(main)
