"""Chooses a backend for a bundle."""

import logging

from runtime.backends.contract import Backend
from runtime.backends.cpu import OnnxRuntimeBackend, OpenVinoBackend
from runtime.backends.ort_cuda import OrtCudaBackend
from runtime.backends.trt import TensorRtBackend
from runtime.bundle import Bundle
from runtime.errors import BackendError

BACKENDS: dict[str, type[Backend]] = {
    each.name: each for each in (TensorRtBackend, OrtCudaBackend, OpenVinoBackend, OnnxRuntimeBackend)
}
# What `auto` tries for each build target, best first.
_AUTO = {
    "tensorrt": ("tensorrt", "cuda", "openvino", "cpu"),
    "tensorrt-rtx": ("tensorrt", "cuda", "openvino", "cpu"),
    "cuda": ("cuda", "openvino", "cpu"),
    "cpu": ("openvino", "cpu"),
}


def open_backend(bundle: Bundle, backend: str | type[Backend] = "auto", device: int = 0, threads: int = 0) -> Backend:
    """The backend of that name or class, or for "auto" the best one that this machine has."""
    if isinstance(backend, type):
        return backend(bundle, device, threads)
    if backend in BACKENDS:
        return BACKENDS[backend](bundle, device, threads)
    if backend != "auto":
        raise BackendError(f"There is no backend {backend!r}. Choose from: auto, {', '.join(BACKENDS)}.")
    reasons: list[str] = []
    for name in _AUTO[bundle.target]:
        try:
            chosen = BACKENDS[name](bundle, device, threads)
        except BackendError as error:
            reasons.append(f"{name}: {error}")
            continue
        if reasons and bundle.target != "cpu":
            logging.getLogger("ovdet").warning("Using the %s backend. %s", name, " ".join(reasons))
        return chosen
    raise BackendError("No backend can run this bundle here.\n" + "\n".join(reasons))
