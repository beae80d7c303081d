"""Imports inference libraries with their telemetry off, and describes the CPU."""

import os
import sys
from types import ModuleType

from llvmlite import binding

from runtime.optional import require


def import_onnxruntime(extra: str = "cpu") -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    library = require("onnxruntime", extra)
    library.disable_telemetry_events()
    return library


def import_openvino() -> ModuleType:
    """OpenVINO without its model converter, which reports usage over the network when it is imported."""
    converter = "openvino.tools.ovc"
    if "openvino" in sys.modules:
        return require("openvino", "cpu")
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return require("openvino", "cpu")
    finally:
        sys.modules.pop(converter, None)


def cpu_name() -> str:
    return f"{binding.get_host_cpu_name()} CPU"


def cpu_features() -> set[str]:
    return {name for name, present in binding.get_host_cpu_features().items() if present}
