"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

BundleOption = Annotated[Path | None, Option(help="Bundle folder. Default: the per-user cache.")]
PresetOption = Annotated[str | None, Option(help="fast, balanced or accurate. Default: balanced, if it is built.")]
BackendOption = Annotated[str, Option(help="auto, tensorrt, cuda, openvino or cpu.")]
DeviceOption = Annotated[int, Option(min=0, help="The GPU's number.")]
ThresholdOption = Annotated[list[str] | None, Option(help="The lowest score: NUMBER, or NAME=NUMBER for a class.")]
TileOption = Annotated[int | None, Option(help="Also search tiles of this many pixels. 0 turns automatic tiling off.")]
ExclusiveOption = Annotated[bool, Option("--exclusive", help="Give each object only its best label.")]
