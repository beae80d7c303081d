"""What this machine can build for."""

import logging

from runtime.backends.ort_cuda import import_onnxruntime_for
from runtime.backends.trt_library import TENSORRT_TARGETS, engine_versions, import_tensorrt
from runtime.errors import BackendError
from runtime.gpu import Gpu
from runtime.optional import require


def best_target(device: int = 0) -> str:
    """The fastest target whose libraries are installed and suit the GPU and its driver, or else "cpu"."""
    try:
        gpu = Gpu(device)
    except BackendError:
        if device:
            raise
        return "cpu"
    reasons = []
    for target in (*TENSORRT_TARGETS, "cuda"):
        try:
            if target == "cuda":
                import_onnxruntime_for(gpu)
            else:
                import_tensorrt(target, gpu)
                require("pycuda.driver", target)
            return target
        except BackendError as error:
            reasons.append(f"\n  {target}: {error}")
    logging.getLogger("ovdet").warning("Building for the CPU, since no target runs on %s.%s", gpu, "".join(reasons))
    return "cpu"


def builder_gpu(target: str, device: int) -> Gpu | None:
    """The GPU that a target's engines are built on. TensorRT-RTX needs none."""
    return Gpu(device, target) if target == "tensorrt" else None


def target_versions(target: str, device: int = 0) -> dict[str, str]:
    """What the target's engines, if it has any, are tied to."""
    return engine_versions(target, builder_gpu(target, device)) if target in TENSORRT_TARGETS else {}
