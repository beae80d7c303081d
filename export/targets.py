"""What this machine can build for."""

from contextlib import suppress

from runtime.backends.libraries import import_onnxruntime
from runtime.backends.ort_cuda import gpu_name
from runtime.backends.trt import TENSORRT_TARGETS, import_tensorrt
from runtime.errors import BackendError
from runtime.optional import require


def best_target() -> str:
    """The fastest target that has both its libraries and a GPU here, or else "cpu"."""
    for target in TENSORRT_TARGETS:
        with suppress(BackendError):
            gpu_name(0)
            require("pycuda.driver", target)
            import_tensorrt(target)
            return target
    with suppress(BackendError):
        gpu_name(0)
        if "CUDAExecutionProvider" in import_onnxruntime("gpu").get_available_providers():
            return "cuda"
    return "cpu"


def target_versions(target: str) -> dict[str, str]:
    """What an engine is tied to: the library's version and, for TensorRT proper, the GPU."""
    if target not in TENSORRT_TARGETS:
        return {}
    versions = {target: import_tensorrt(target).__version__}
    return versions | {"gpu": gpu_name(0)} if target == "tensorrt" else versions
