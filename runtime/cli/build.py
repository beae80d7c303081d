"""`ovdet build`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from runtime.optional import require


def build(
    preset: Annotated[
        Literal["fast", "balanced", "accurate"], Option(help="A bundle also serves the lighter presets.")
    ] = "balanced",
    target: Annotated[
        Literal["auto", "tensorrt", "tensorrt-rtx", "cuda", "cpu"], Option(help="auto: the best that runs here.")
    ] = "auto",
    out: Annotated[Path | None, Option(help="Bundle folder. Default: the per-user cache.")] = None,
    precision: Annotated[
        Literal["auto", "int8", "fp16", "fp32"], Option(help="auto: INT8 on a CPU and FP16 on a GPU.")
    ] = "auto",
    size: Annotated[int | None, Option(help="The canvas's long side in pixels.  [default: 640]")] = None,
    masks: Annotated[bool, Option(help="Build SAM, for masks.")] = True,
    head: Annotated[Path | None, Option(help="A head from export/train_rpn.py.")] = None,
    clip: Annotated[str | None, Option(help="Where CLIP RN50 is: Hub name or folder.")] = None,
    detector: Annotated[
        str | None, Option(help="A DETR-family checkpoint, a torchvision R-CNN's name, or NAME=WEIGHTS_FILE.")
    ] = None,
    detector_classes: Annotated[
        Path | None, Option(help="The class names of your own R-CNN, one a line, without the background.")
    ] = None,
    open_detector: Annotated[str | None, Option(help="A Grounding DINO checkpoint for `accurate` to add.")] = None,
    sam: Annotated[str | None, Option(help="A SAM or SAM 2 checkpoint.")] = None,
    sam_size: Annotated[int | None, Option(help="SAM 2's input side in pixels.  [default: 512]")] = None,
    labeller: Annotated[str | None, Option(help="A CLIP or SigLIP checkpoint for crops.")] = None,
    calibration: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Photos to measure INT8 ranges on.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Rebuild parts that are up to date too.")] = False,
) -> None:
    """Download the checkpoints and turn them into a bundle."""
    given = {name: value for name, value in locals().items() if value is not None}
    builder = require("export.build", "export")
    builder.build(builder.BuildOptions(**given))
