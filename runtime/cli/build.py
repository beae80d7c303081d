"""`ovdet build`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from runtime.errors import InputError
from runtime.optional import require


def build(
    preset: Annotated[
        str | None,
        Option(help="fast, balanced or accurate; a bundle also serves the lighter ones.  [default: balanced]"),
    ] = None,
    target: Annotated[
        Literal["auto", "tensorrt", "tensorrt-rtx", "cuda", "cpu"] | None,
        Option(help="auto: the best that runs here.  [default: auto]"),
    ] = None,
    device: Annotated[int | None, Option(min=0, help="The number of the GPU to build on.  [default: 0]")] = None,
    out: Annotated[Path | None, Option(help="Bundle folder. Default: the per-user cache.")] = None,
    precision: Annotated[
        Literal["auto", "int8", "fp16", "fp32"] | None,
        Option(help="auto: INT8 on a CPU, FP16 on a GPU.  [default: auto]"),
    ] = None,
    batch: Annotated[int | None, Option(help="Frames that a GPU takes in one launch.  [default: 1]")] = None,
    size: Annotated[int | None, Option(help="The canvas's long side in pixels.  [default: 640]")] = None,
    masks: Annotated[bool | None, Option(help="Build SAM, for masks.  [default: masks]")] = None,
    head: Annotated[Path | None, Option(help="A head from export/train_rpn.py.")] = None,
    clip: Annotated[str | None, Option(help="Where CLIP RN50 is: Hub name or folder.")] = None,
    detector: Annotated[
        str | None, Option(help="A DETR-family checkpoint, a torchvision R-CNN's name, or NAME=WEIGHTS_FILE.")
    ] = None,
    detector_classes: Annotated[
        Path | None, Option(help="The class names of your own R-CNN, one a line, without the background.")
    ] = None,
    open_detector: Annotated[
        str | None, Option(help="An OWL-ViT or OWLv2 checkpoint, or a Grounding DINO for `accurate` to add.")
    ] = None,
    adapters: Annotated[
        Path | None, Option(help="The open detector's adapters, from export/train_adapters.py.  [default: ovdet's]")
    ] = None,
    no_adapters: Annotated[
        bool, Option("--no-adapters", help="Leave the adapters out. ovdet's have seen non-commercial photos.")
    ] = False,
    sam: Annotated[str | None, Option(help="A SAM or SAM 2 checkpoint.")] = None,
    sam_size: Annotated[int | None, Option(help="SAM 2's input side in pixels.  [default: 512]")] = None,
    labeller: Annotated[str | None, Option(help="A CLIP or SigLIP checkpoint for crops.")] = None,
    calibration: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Photos to measure INT8 ranges on.")
    ] = None,
    scores: Annotated[Path | None, Option(help="Score weights from export/fit_scores.py.")] = None,
    reset: Annotated[bool, Option("--reset", help="Forget the earlier build's options and parts.")] = False,
    force: Annotated[bool, Option("--force", help="Rebuild parts that are up to date too.")] = False,
) -> None:
    """Download the checkpoints and turn them into a bundle. A rebuild keeps the options that are not given."""
    given = {name: value for name, value in locals().items() if value is not None}
    if given.pop("no_adapters"):
        if adapters:
            raise InputError("Give --adapters or --no-adapters, not both.")
        given["adapters"] = False
    require("export.build", "export").build(**given)
