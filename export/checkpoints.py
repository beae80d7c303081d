"""Finds a checkpoint's files, on the Hugging Face Hub or in a local folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import httpx
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from runtime.bundle import checksum, digest
from runtime.errors import InputError

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# COCO numbers 91 classes, and has boxes for these 80.
COCO = {
    index: name
    for index, name in enumerate(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"])
    if index and name != "N/A"
}
_TEXT = ["*.json", "*.txt"]


def fetch(checkpoint: str) -> Path:
    """The folder that holds `checkpoint`. For a Hub checkpoint, the folder's name is its revision."""
    if Path(checkpoint).is_dir():
        return Path(checkpoint)
    try:
        folder = Path(snapshot_download(checkpoint, allow_patterns=_TEXT))
        is_open_clip = (folder / "open_clip_config.json").exists()
        weights = "open_clip_model.safetensors" if is_open_clip else "model*.safetensors"
        return Path(snapshot_download(checkpoint, allow_patterns=[*_TEXT, weights]))
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise InputError(
            f"Cannot get the checkpoint {checkpoint!r}: {error}\n"
            "Check the name, the connection and any proxy, or give a folder that holds the checkpoint."
        ) from error


def weights_digest(paths: Iterable[Path]) -> str:
    """A name for the weights in some files and checkpoint folders, which does not depend on where they lie."""
    files = []
    for path in paths:
        in_folder = sorted(path.glob("open_clip_model.safetensors")) or sorted(path.glob("*.safetensors"))
        files += in_folder if path.is_dir() else [path]
    return digest([checksum(file) for file in files])


def model_type(folder: Path) -> str:
    """The architecture that a transformers checkpoint names, or "" for another kind of folder."""
    config = folder / "config.json"
    return json.loads(config.read_bytes()).get("model_type", "") if config.exists() else ""


def load_pretrained(kind: Any, folder: Path, **settings: Any) -> Any:
    """A transformers model in fp32, frozen, with the plain attention that exports everywhere."""
    try:
        model, report = kind.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **settings
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {folder} with {kind.__name__}: {str(error).splitlines()[0]}") from error
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise InputError(f"{folder} lacks weights that its model needs, such as {min(report['missing_keys'])}.")
    return model.eval().requires_grad_(False)


def pixel_statistics(folder: Path) -> tuple[list[float], list[float]]:
    """The mean and standard deviation that a transformers checkpoint expects its pixels to be scaled by."""
    file = folder / "preprocessor_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    if not settings.get("do_normalize", True):
        return [0.0] * 3, [1.0] * 3
    return settings.get("image_mean", IMAGENET[0]), settings.get("image_std", IMAGENET[1])
