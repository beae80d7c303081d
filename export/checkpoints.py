"""Finds a checkpoint's files, on the Hugging Face Hub or in a local folder."""

import os
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from huggingface_hub import snapshot_download

from runtime.errors import InputError

_FILES = ["*.json", "*.txt", "*.safetensors"]


def fetch(checkpoint: str) -> Path:
    """The folder that holds `checkpoint`. For a Hub checkpoint, the folder's name is its revision."""
    if Path(checkpoint).is_dir():
        return Path(checkpoint)
    try:
        return Path(snapshot_download(checkpoint, allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot get the checkpoint {checkpoint!r}: {error}\n"
            "Check the name and the connection, or give a folder that holds the checkpoint."
        ) from error
