"""What a build is asked for, and how a rebuild remembers it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from runtime.errors import InputError

HEAD = Path(__file__).parent / "assets" / "rpn.safetensors"
ADAPTERS = HEAD.with_name("adapters.safetensors")
CLIP = "timm/resnet50_clip.openai"
DETR = "facebook/detr-resnet-50"
OWL = "google/owlvit-base-patch32"
SIZE = 640
_PATHS = ("head", "adapters", "detector_classes", "calibration")
_CHECKPOINTS = ("clip", "detector", "open_detector", "sam", "labeller")


@dataclass(frozen=True)
class BuildOptions:
    """`ovdet build --help` describes each field."""

    preset: str = "balanced"
    target: str = "auto"
    device: int = 0
    precision: str = "auto"
    batch: int = 1
    size: int = SIZE
    masks: bool = True
    head: Path = HEAD
    clip: str = CLIP
    detector: str = DETR
    detector_classes: Path | None = None
    open_detector: str = OWL
    adapters: Path | Literal[False] = ADAPTERS
    sam: str = "facebook/sam2.1-hiera-tiny"
    sam_size: int = 512
    labeller: str = "google/siglip-base-patch16-224"
    calibration: Path | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "BuildOptions":
        values: dict[str, Any] = {name: Path(n) if name in _PATHS and n else n for name, n in record.items()}
        options = cls(**values)
        options._check()
        return options

    @property
    def own_clip(self) -> bool:
        """Whether the user brought a head or a CLIP, which `fast` then runs in place of the open detector."""
        return (self.head, self.clip) != (HEAD, CLIP)

    def _check(self) -> None:
        if not 1 <= self.batch <= 32:
            raise InputError(f"--batch must be from 1 to 32, not {self.batch}.")
        if self.size % 32 or not 256 <= self.size <= 1600:
            raise InputError(f"--size must be a multiple of 32 from 256 to 1600, not {self.size}.")
        if self.sam_size % 64 or not 256 <= self.sam_size <= 1024:
            raise InputError(f"--sam-size must be a multiple of 64 from 256 to 1024, not {self.sam_size}.")


def merged(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The record of an earlier build's options with the `given` ones laid over it. Its paths work from any folder."""
    record = dict(earlier)
    if "detector" in given:  # the class names belonged to the earlier detector
        record.pop("detector_classes", None)
    if "open_detector" in given and record.get("adapters"):  # and the adapters to the earlier open detector
        del record["adapters"]
    for name, value in given.items():
        if name in _PATHS and value:
            value = str(Path(value).absolute())
        elif name in _CHECKPOINTS:
            architecture, equals, file = ("", "", value) if Path(value).exists() else value.rpartition("=")
            value = architecture + equals + (str(Path(file).absolute()) if Path(file).exists() else file)
        record[name] = value
    return record


def flags(record: Mapping[str, Any]) -> str:
    """A record of options as it would be typed."""
    words = {name.replace("_", "-"): value for name, value in record.items()}
    return " ".join(
        f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name} {value}"
        for name, value in words.items()
    )
