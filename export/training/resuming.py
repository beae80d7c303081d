"""Checkpoints from which an interrupted training run goes on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from runtime.bundle import digest
from runtime.media.writing import replacing


def checkpoint_path(out: Path, record: object) -> Path:
    """The checkpoint of the run that writes `out`. A run with another `record` of settings starts afresh."""
    out.parent.mkdir(parents=True, exist_ok=True)
    return out.with_suffix(f".{digest(record)}.checkpoint")


def save_checkpoint(path: Path, state: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
    """`state` holds modules and optimizers, and `progress` plain values and tensors."""
    with replacing(path) as file:
        torch.save({"progress": progress} | {name: each.state_dict() for name, each in state.items()}, file)


def resume(path: Path, state: Mapping[str, Any]) -> dict[str, Any]:
    """Load `state` and return the progress, which is empty if there is no checkpoint."""
    if not path.exists():
        return {}
    saved = torch.load(path, "cpu")
    for name, each in state.items():
        each.load_state_dict(saved[name])
    return saved["progress"]
