"""What a build is asked for."""

from dataclasses import dataclass
from pathlib import Path

HEAD = Path(__file__).parent / "assets" / "rpn.safetensors"
CLIP = "timm/resnet50_clip.openai"


@dataclass(frozen=True)
class BuildOptions:
    """`ovdet build --help` describes each field."""

    preset: str = "balanced"
    target: str = "auto"
    out: Path | None = None
    precision: str = "auto"
    size: int = 640
    masks: bool = True
    head: Path = HEAD
    clip: str = CLIP
    detector: str = "facebook/detr-resnet-50"
    detector_classes: Path | None = None
    open_detector: str = ""
    sam: str = "facebook/sam2.1-hiera-tiny"
    sam_size: int = 512
    labeller: str = "google/siglip-base-patch16-224"
    calibration: Path | None = None
    force: bool = False
