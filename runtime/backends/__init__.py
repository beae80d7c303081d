"""Chooses a backend for a bundle."""

import logging
import platform
from collections.abc import Callable

from runtime.backends.contract import Backend
from runtime.backends.cpu import OnnxRuntimeBackend, OpenVinoBackend
from runtime.backends.ort_cuda import OrtCudaBackend
from runtime.backends.trt import TensorRtBackend, engine_targets
from runtime.bundle import Bundle
from runtime.errors import BackendError

BACKENDS: dict[str, type[Backend]] = {
    each.name: each for each in (TensorRtBackend, OrtCudaBackend, OpenVinoBackend, OnnxRuntimeBackend)
}


def _candidates(bundle: Bundle) -> list[str]:
    """What `auto` tries, best first. On Arm, OpenVINO only simulates INT8."""
    on_cpu = ["cpu", "openvino"] if platform.machine().lower() in ("aarch64", "arm64") else ["openvino", "cpu"]
    return on_cpu if bundle.target == "cpu" else [*["tensorrt"] * bool(engine_targets(bundle)), "cuda", *on_cpu]


def open_backend(
    bundle: Bundle,
    backend: str | type[Backend] = "auto",
    device: int = 0,
    threads: int = 0,
    load: Callable[[Backend], None] | None = None,
) -> Backend:
    """The backend of that name or class, or for "auto" the best one that works on this machine.

    A backend that preloads is first given to `load`, and has not worked unless that returns.
    """

    def opened(kind: type[Backend]) -> Backend:
        chosen = kind(bundle, device, threads)
        try:
            if load and chosen.preload:
                load(chosen)
        except BaseException:
            chosen.close()
            raise
        return chosen

    if isinstance(backend, type):
        return opened(backend)
    if backend in BACKENDS:
        return opened(BACKENDS[backend])
    if backend != "auto":
        raise BackendError(f"There is no backend {backend!r}. Choose from: auto, {', '.join(BACKENDS)}.")
    reasons: list[str] = []
    for name in _candidates(bundle):
        try:
            chosen = opened(BACKENDS[name])
        except BackendError as error:
            reasons.append(f"{name}: {error}")
            continue
        if reasons and bundle.target != "cpu":
            logging.getLogger("ovdet").warning("Using the %s backend. %s", name, " ".join(reasons))
        return chosen
    raise BackendError("No backend can run this bundle here.\n" + "\n".join(reasons))
