"""Imports inference libraries with their telemetry off, and describes the CPU."""

import importlib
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
    """OpenVINO. Its model converter reports usage when it is imported, so that waits until the host asks for it."""
    converter = "openvino.tools.ovc"

    def on_demand(name: str) -> object:
        if name not in ("convert_model", "tools"):
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        vars(library)["convert_model"] = importlib.import_module(converter).convert_model
        return vars(library)[name]

    with _OPENVINO_LOCK:
        if first := "openvino" not in sys.modules:
            sys.modules[converter] = None  # type: ignore[assignment]
        try:
            library = require("openvino", "cpu")
        finally:
            if first:
                sys.modules.pop(converter, None)
        if first:
            vars(library).setdefault("__getattr__", on_demand)
        library.Type.f32.to_dtype()  # every inference calls this, and two threads deadlock if both are first to
    return library


def cpu_name() -> str:
    return f"{binding.get_host_cpu_name()} CPU"


def cpu_features() -> set[str]:
    return {name for name, present in binding.get_host_cpu_features().items() if present}
