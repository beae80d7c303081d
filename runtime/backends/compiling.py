"""Turns a bundle's GPU graphs into TensorRT engines for this machine. It needs no torch, checkpoint or network."""

import logging
from contextlib import closing

from runtime.backends.trt import TensorRtBackend
from runtime.backends.trt_library import build_engine, engine_versions
from runtime.bundle import Bundle, Manifest, Part, checksum
from runtime.bundle.engines import engine_name, fitting_set, new_set, record_file, save_set
from runtime.errors import BackendError, BundleError
from runtime.gpu import Gpu

log = logging.getLogger("ovdet")


def compile_bundle(bundle: Bundle, target: str, device: int = 0, force: bool = False) -> None:
    """Add the engines that are missing. A part's engines join the bundle only once their probes have passed."""
    if bundle.target == "cpu":
        raise BundleError(
            f"The bundle at {bundle.folder} holds graphs for a CPU. Export the GPU's, on any machine, with: "
            f"{bundle.build_command('--target cuda')}"
        )
    gpu = _gpu(target, device)
    versions = engine_versions(target, gpu)
    for name, part in bundle.parts.items():
        found = fitting_set(bundle, part, target, versions[target], versions.get("gpu", ""))
        if found and not force and bundle.is_whole(found):
            log.info("%s: kept, since it has engines for this machine", name)
            continue
        log.info("%s: compiling", name)
        engines, folder = new_set(part, versions), bundle.folder / part.folder
        record_file(bundle, engines).unlink(missing_ok=True)
        for graph in part.graphs:
            file = folder / engine_name(engines, graph)
            build_engine(bundle.graph_file(graph), file, target, gpu)
            engines.checksums[file.name] = checksum(file)
        if gpu:
            _check(bundle, engines, target, device)
        save_set(bundle, engines)
    log.info("The bundle at %s has engines for %s %s.", bundle.folder, target, versions[target])


def _gpu(target: str, device: int) -> Gpu | None:
    try:
        return Gpu(device, target)
    except BackendError as error:
        if target == "tensorrt" or device:
            raise
        log.warning("%s The engines' probes will run when they first load.", error)
        return None


def _check(bundle: Bundle, engines: Part, target: str, device: int) -> None:
    alone = Bundle(bundle.folder, Manifest(target, {"": engines}))
    with closing(TensorRtBackend(alone, device, targets=[target])) as backend, backend.lane() as lane:
        for graph in engines.graphs:
            log.info("  %s: error %.2g against PyTorch", graph, backend.check(graph, lane))
