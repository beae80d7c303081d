"""The TensorRT backend, for both TensorRT and TensorRT-RTX."""

from functools import cache
from types import ModuleType
from typing import Any

from runtime.backends.cuda_buffers import CudaBackend, CudaLane, Launch
from runtime.bundle import Bundle
from runtime.errors import BackendError
from runtime.optional import require

TENSORRT_TARGETS = ("tensorrt", "tensorrt-rtx")


def import_tensorrt(target: str) -> ModuleType:
    return require(target.replace("-", "_"), target)


@cache
def tensorrt_logger(trt: ModuleType) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one and it lives on."""
    return trt.Logger(trt.Logger.ERROR)


class TensorRtBackend(CudaBackend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0) -> None:
        if bundle.target not in TENSORRT_TARGETS:
            raise BackendError(
                f"The bundle was built for {bundle.target} and has no TensorRT engines. "
                f"Build them with: {bundle.build_command('--target tensorrt')}"
            )
        self._trt = import_tensorrt(bundle.target)
        super().__init__(bundle, device, threads)
        self.machine = f"{bundle.target} {self._trt.__version__}, {self.machine}"
        with self.failures("setting up"), self.current():
            self._runtime = self._trt.Runtime(tensorrt_logger(self._trt))

    def _load(self, graph: str) -> Any:
        target, built = self.bundle.target, self.bundle.part_of(graph).versions
        rebuild = f"Rebuild on this machine with: {self.bundle.build_command(f'--target {target}')}"
        if built[target] != self._trt.__version__:
            raise BackendError(
                f"The engine {graph!r} was made for {target} {built[target]}, "
                f"and this is {self._trt.__version__}. {rebuild}"
            )
        if built.get("gpu", self.gpu) != self.gpu:  # TensorRT-RTX engines name no GPU: they are portable
            raise BackendError(f"The engine {graph!r} was made for {built['gpu']}, and this is {self.gpu}. {rebuild}")
        with self.current():
            engine = self._runtime.deserialize_cuda_engine(self.bundle.graph_file(graph, ".engine").read_bytes())
        if engine is None:
            raise BackendError(f"The engine {graph!r} does not load on {self.machine}. {rebuild}")
        return engine

    def bind(self, lane: CudaLane, graph: str, addresses: dict[str, int]) -> Launch:
        # A captured CUDA graph relies on its context's state, so each step has a context that never changes.
        # The steps of a lane run one at a time, so they can share scratch memory.
        engine = self.model(graph)
        context = engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None:
            raise BackendError(f"TensorRT cannot make a context for {graph!r}. The GPU may be out of memory.")
        size = engine.device_memory_size_v2
        context.set_device_memory(lane.buffer("scratch", size), size)
        for port, address in addresses.items():
            if not context.set_tensor_address(port, address):
                raise BackendError(f"TensorRT refused the address of {port!r} in {graph!r}.")
        stream = lane.stream.handle

        def launch() -> None:
            if not context.execute_async_v3(stream):
                raise BackendError(f"TensorRT failed to run {graph!r}; its own message is above.")

        return launch

    def _release(self, lanes: list[CudaLane]) -> None:
        with self.current():
            super()._release(lanes)
            del self._runtime  # it must outlive its engines
