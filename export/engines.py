"""ONNX -> a serialized engine, with TensorRT or TensorRT-RTX."""

from pathlib import Path

from runtime.backends.trt import import_tensorrt, tensorrt_logger
from runtime.errors import BackendError


def build_engine(onnx_file: Path, target: str) -> None:
    """Write `<graph>.engine` beside `onnx_file`. The network is strongly typed: the file sets the precision."""
    trt = import_tensorrt(target)
    logger = tensorrt_logger(trt)
    builder = trt.Builder(logger)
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
    onnx_file.with_suffix(".engine").write_bytes(engine)
