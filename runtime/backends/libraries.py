"""Imports inference libraries with their telemetry off, and describes the CPU."""

import os
import sys
import threading
from types import ModuleType

from llvmlite import binding

from runtime.optional import require

_OPENVINO_LOCK = threading.Lock()


def import_onnxruntime(extra: str = "cpu") -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    library = require("onnxruntime", extra)
    library.disable_telemetry_events()
    return library


def import_openvino() -> ModuleType:
    """OpenVINO without its model converter, which reports usage over the network when it is imported."""
    converter = "openvino.tools.ovc"
    with _OPENVINO_LOCK:
        if first := "openvino" not in sys.modules:
            sys.modules[converter] = None  # type: ignore[assignment]
        try:
            library = require("openvino", "cpu")
        finally:
            if first:
                sys.modules.pop(converter, None)
        library.Type.f32.to_dtype()  # every inference calls this, and two threads deadlock if both are first to
    return library


def cpu_name() -> str:
    return f"{binding.get_host_cpu_name()} CPU"


def cpu_features() -> set[str]:
    return {name for name, present in binding.get_host_cpu_features().items() if present}
