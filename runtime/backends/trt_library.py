"""TensorRT and TensorRT-RTX as libraries: whether one can run here, and how it turns ONNX into an engine."""

from contextlib import nullcontext
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from typing import Any

from runtime.errors import BackendError
from runtime.gpu import Gpu
from runtime.optional import require

TENSORRT_TARGETS = ("tensorrt", "tensorrt-rtx")
_RTX_CAPABILITIES = (80, 86, 89, 120, 121)  # it lists Turing too, but has no fp32 matrix product there
_JETSON_CAPABILITIES = (87, 110)


def tensorrt_extra(gpu: Gpu) -> str:
    """The extra that brings TensorRT proper for this machine."""
    if gpu.capability in _JETSON_CAPABILITIES:
        return "tensorrt-system"
    return "tensorrt" if gpu.runs_cuda_13 else "tensorrt-cu12"


def wheel_cuda(target: str) -> int:
    """The major version of CUDA that the installed wheel needs, or 0 for the system's own TensorRT."""
    names = {major: f"{target.replace('-', '_')}_cu{major}_libs" for major in (12, 13)}
    return next((major for major, name in names.items() if any(distributions(name=name))), 0)


def import_tensorrt(target: str, gpu: Gpu | None) -> ModuleType:
    """The target's library, once it is known to suit `gpu`. Only TensorRT-RTX's builder works without one."""
    module = target.replace("-", "_")
    if gpu is None:
        return require(module, target)
    extra = tensorrt_extra(gpu)
    fix = f"uninstall {target}, install ovdet[{extra}] and use --target tensorrt."
    if target == "tensorrt-rtx" and gpu.capability not in _RTX_CAPABILITIES:
        raise BackendError(f"TensorRT-RTX cannot run these graphs on {gpu}. Instead, {fix}")
    if gpu.capability < 70:
        raise BackendError(f"TensorRT does not support {gpu}. Install ovdet[gpu-cu12] and use --target cuda.")
    trt = require(module, extra if target == "tensorrt" else target)
    gpu.check_cuda(target, wheel_cuda(target), fix)
    if target == "tensorrt":
        version = tuple(map(int, trt.__version__.split(".")[:2]))
        if version < (10, 3):
            raise BackendError(f"TensorRT {trt.__version__} is too old. Install 10.3 or later (JetPack 6.1 or later).")
        if version >= (10, 5) and gpu.capability < 75:
            raise BackendError(f"TensorRT left out {gpu} from 10.5. Install ovdet[gpu-cu12] and use --target cuda.")
    return trt


def engine_versions(target: str, gpu: Gpu | None) -> dict[str, str]:
    """What an engine is tied to: the library's version and, for TensorRT proper, the model of GPU."""
    versions = {target: import_tensorrt(target, gpu).__version__}
    return versions | {"gpu": gpu.name} if gpu and target == "tensorrt" else versions


@cache
def tensorrt_logger(trt: ModuleType) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one and it lives on."""
    return trt.Logger(trt.Logger.ERROR)


def build_engine(onnx_file: Path, engine_file: Path, target: str, gpu: Gpu | None) -> None:
    trt = import_tensorrt(target, gpu)
    with gpu.current() if gpu else nullcontext():
        engine_file.write_bytes(_serialized(trt, onnx_file, target))


def _serialized(trt: ModuleType, onnx_file: Path, target: str) -> Any:
    """The network is strongly typed, so the file sets the precision."""
    logger = tensorrt_logger(trt)
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # "factory function returned nullptr"
        raise BackendError(f"{target} cannot start. It may be for a newer CUDA than the driver has.") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(onnx_file)):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BackendError(f"{target} cannot read {onnx_file.name}: {errors}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # what the graph keeps in fp32 needs all its bits
    if target == "tensorrt-rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # so that the runtime can capture it
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise BackendError(f"{target} cannot build {onnx_file.name}; its own messages are above.")
    return engine
