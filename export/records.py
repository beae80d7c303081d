"""Files of weights that ovdet trains, each with a record of its format and of how it was trained."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from runtime.errors import InputError


class WeightsFile(NamedTuple):
    """One kind of safetensors file."""

    key: str  # of the record in the file's metadata
    format: int
    description: str

    def save(self, path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        """Floating-point tensors are stored in half precision."""
        stored = {name: (n.half() if n.is_floating_point() else n).cpu().contiguous() for name, n in tensors.items()}
        save_file(stored, path, {self.key: json.dumps({"format": self.format, **record}, separators=(",", ":"))})

    def record(self, path: Path) -> dict[str, Any]:
        try:
            with safe_open(path, "np") as file:
                record: dict[str, Any] = json.loads(file.metadata()[self.key])
        except Exception as error:  # safetensors raises its own untyped errors
            raise InputError(f"{path} is not {self.description}: {error}") from error
        if record["format"] > self.format:
            raise InputError(f"{path} was trained by a newer ovdet. Upgrade ovdet to use it.")
        return record


HEAD_FILE = WeightsFile("ovdet", 1, "a head written by export/train_rpn.py")
ADAPTERS_FILE = WeightsFile("ovdet adapters", 1, "a file of adapters written by export/train_adapters.py")
