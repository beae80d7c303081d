"""The ONNX Runtime CUDA backend: IOBinding on fixed buffers, with a CUDA graph for each step."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from runtime.backends.contract import Backend, Lane, Program
from runtime.backends.libraries import import_onnxruntime
from runtime.bundle import Bundle, Port
from runtime.errors import BackendError
from runtime.optional import require

_PROVIDER = "CUDAExecutionProvider"


def gpu_name(device: int) -> str:
    api = require("cuda.bindings.driver", "gpu")
    try:
        (status,) = api.cuInit(0)
    except Exception as error:  # the type depends on the version of cuda-bindings
        raise BackendError("There is no NVIDIA driver on this machine.") from error
    if status == api.CUresult.CUDA_SUCCESS:
        status, name = api.cuDeviceGetName(128, device)
    if status != api.CUresult.CUDA_SUCCESS:
        raise BackendError(f"There is no usable GPU number {device}: the driver says {status!r}.")
    return name.partition(b"\0")[0].decode()


class OrtCudaLane(Lane):
    backend: "OrtCudaBackend"

    def __init__(self, backend: "OrtCudaBackend") -> None:
        super().__init__(backend)
        self._buffers: dict[tuple[str, Port], Any] = {}

    def _allocate(self, port: Port) -> Any:
        value = self.backend.ort.OrtValue
        return value.ortvalue_from_shape_and_type(port.shape, np.dtype(port.dtype).type, "cuda", self.backend.device)

    def _buffer(self, name: str, port: Port) -> Any:
        if (name, port) not in self._buffers:
            self._buffers[name, port] = self._allocate(port)
        return self._buffers[name, port]

    def _store(self, name: str, array: np.ndarray) -> None:
        self.backend.on_gpu_thread(
            lambda: self._buffer(name, Port(array.shape, array.dtype.name)).update_inplace(array)
        )

    def _prepare(self, program: Program) -> Any:
        plan = program.plan
        sessions = [self.backend.model(step.graph) for step in plan.steps]

        def bind() -> tuple[dict[str, Any], list[tuple[Any, Any, Any]]]:
            tensors = {
                name: self._allocate(port) if name in plan.inputs + plan.outputs else self._buffer(name, port)
                for name, port in program.ports.items()
            }
            runs = []
            for step, session in zip(plan.steps, sessions, strict=True):
                graph, binding = self.backend.bundle.graph(step.graph), session.io_binding()
                for port in graph.inputs:
                    binding.bind_ortvalue_input(port, tensors[step.tensor(port)])
                for port in graph.outputs:
                    binding.bind_ortvalue_output(port, tensors[step.tensor(port)])
                options = self.backend.ort.RunOptions()
                options.add_run_config_entry("gpu_graph_id", str(next(self.backend.graph_ids)))
                runs.append((session, binding, options))
            return tensors, runs

        return self.backend.on_gpu_thread(bind)

    def _execute(self, program: Program, inputs: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        tensors, runs = program.state

        def run() -> list[np.ndarray]:
            for name, array in zip(program.plan.inputs, inputs, strict=True):
                tensors[name].update_inplace(np.ascontiguousarray(array))
            for session, binding, options in runs:
                session.run_with_iobinding(binding, options)
            return [tensors[name].numpy() for name in program.plan.outputs]

        return self.backend.on_gpu_thread(run)


class OrtCudaBackend(Backend):
    name = "cuda"
    preload = True

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0) -> None:
        super().__init__(bundle, device, threads)
        self.ort = import_onnxruntime("gpu")
        if _PROVIDER not in self.ort.get_available_providers():
            raise BackendError("This onnxruntime is the CPU build. Uninstall it and install ovdet[gpu].")
        # ONNX Runtime lists the provider even without a GPU, so ask the driver.
        self.machine = f"ONNX Runtime {self.ort.__version__}, {gpu_name(device)}"
        self.ort.preload_dlls()
        self.graph_ids = itertools.count(1)  # the lanes share sessions, so they must not share ids
        self._thread = ThreadPoolExecutor(1, "ovdet-cuda")

    def on_gpu_thread(self, work: Callable[[], Any]) -> Any:
        """ONNX Runtime keeps its CUDA graphs per thread and cannot replay them concurrently."""
        return self._thread.submit(work).result()

    def _load(self, graph: str) -> Any:
        options = self.ort.SessionOptions()
        options.log_severity_level = 3
        provider = (_PROVIDER, {"device_id": self.device, "enable_cuda_graph": 1, "use_tf32": 0})
        path = self.bundle.graph_file(graph)
        session = self.on_gpu_thread(lambda: self.ort.InferenceSession(path, options, [provider], enable_fallback=0))
        if session.get_providers()[0] != _PROVIDER:
            raise BackendError(
                f"ONNX Runtime put {graph!r} on the CPU because it cannot load its CUDA or cuDNN libraries. "
                "They come with ovdet[gpu]."
            )
        return session

    def _new_lane(self) -> Lane:
        return OrtCudaLane(self)

    def _release(self, lanes: list[Any]) -> None:
        super()._release(lanes)
        self._thread.shutdown()
