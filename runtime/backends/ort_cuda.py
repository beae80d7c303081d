"""The ONNX Runtime CUDA backend: IOBinding on fixed buffers, with a CUDA graph for each step where that is safe."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from runtime.backends.contract import Lane, Program, Step
from runtime.backends.gpu_base import GpuBackend, GpuLane, has_drawing
from runtime.backends.libraries import import_onnxruntime
from runtime.bundle import Bundle, Port
from runtime.errors import BackendError
from runtime.gpu import NON_BLOCKING, Gpu
from runtime.media.picture import Pixels

_PROVIDER = "CUDAExecutionProvider"
_FIRST_TO_CAPTURE = (1, 30)  # before it, a second lane's capture overwrites tables that the first lane replays
_NO_GRAPH = -1  # the graph id that launches directly


def _extra(gpu: Gpu) -> str:
    return "gpu" if gpu.runs_cuda_13 else "gpu-cu12"


def import_onnxruntime_for(gpu: Gpu) -> ModuleType:
    """ONNX Runtime, once its CUDA provider is known to suit `gpu`. It lists that provider even where it cannot run."""
    ort = import_onnxruntime(_extra(gpu))
    if _PROVIDER not in ort.get_available_providers():
        raise BackendError(f"This onnxruntime is the CPU build. Uninstall it and install ovdet[{_extra(gpu)}].")
    needs = int((ort.cuda_version or "0").partition(".")[0])
    gpu.check_cuda("onnxruntime-gpu", needs, "install ovdet[gpu-cu12] in place of ovdet[gpu].")
    return ort


@dataclass
class _Run:
    """One step, bound to its buffers."""

    session: Any
    binding: Any
    options: Any

    def __call__(self) -> None:
        self.session.run_with_iobinding(self.binding, self.options)


class OrtCudaLane(GpuLane):
    backend: "OrtCudaBackend"

    def __init__(self, backend: "OrtCudaBackend") -> None:
        with backend.gpu.current():  # this stream is for drawing and copying: ONNX Runtime has its own
            super().__init__(backend, int(backend.gpu.call("cuStreamCreate", NON_BLOCKING)))
        self._buffers: dict[tuple[str, Port], Any] = {}

    def address(self, name: str, port: Port) -> int:
        return self._buffer(name, port).data_ptr()

    def release(self) -> None:
        super().release()
        self.backend.gpu.call("cuStreamDestroy", self._stream)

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

    def _prepare(self, program: Program) -> tuple[dict[str, Any], list[_Run]]:
        plan = program.plan
        for step in plan.steps:
            self.backend.model(step.graph)
        tensors = self.backend.on_gpu_thread(
            lambda: {
                name: self._allocate(port) if name in plan.inputs + plan.outputs else self._buffer(name, port)
                for name, port in program.ports.items()
            }
        )
        return tensors, [self._bind(step, tensors, _NO_GRAPH) for step in plan.steps]

    def _bind(self, step: Step, tensors: dict[str, Any], graph_id: int) -> _Run:
        graph, session = self.backend.bundle.graph(step.graph), self.backend.model(step.graph)

        def bind() -> _Run:
            run = _Run(session, session.io_binding(), self.backend.ort.RunOptions())
            for port in graph.inputs:
                run.binding.bind_ortvalue_input(port, tensors[step.tensor(port)])
            for port in graph.outputs:
                run.binding.bind_ortvalue_output(port, tensors[step.tensor(port)])
            run.options.add_run_config_entry("gpu_graph_id", str(graph_id))
            return run

        return self.backend.on_gpu_thread(bind)

    def _execute(self, program: Program, inputs: tuple[Pixels, ...]) -> list[np.ndarray]:
        tensors, runs = program.state
        uploads = dict(zip(program.plan.inputs, inputs, strict=True))
        if has_drawing(inputs):
            with (gpu := self.backend.gpu).current():
                try:
                    self._draw(inputs, (tensors[name].data_ptr() for name in uploads))
                finally:
                    gpu.call("cuStreamSynchronize", self._stream)
            uploads.clear()

        def run() -> list[np.ndarray]:
            for name, array in uploads.items():
                tensors[name].update_inplace(np.ascontiguousarray(array))
            for each in runs:
                each()
            return [tensors[name].numpy() for name in program.plan.outputs]

        self._follow_sessions(program)
        return self.backend.on_gpu_thread(run)

    def _follow_sessions(self, program: Program) -> None:
        """Leave the sessions that a failed capture has retired."""
        tensors, runs = program.state
        for index, step in enumerate(program.plan.steps):
            if step.graph in self.backend.retired and runs[index].session is not self.backend.model(step.graph):
                runs[index] = self._bind(step, tensors, _NO_GRAPH)

    def _capture(self, program: Program) -> None:
        tensors, runs = program.state
        for index, step in enumerate(program.plan.steps):
            if step.graph in self.backend.capturing:
                run = self._bind(step, tensors, next(self.backend.graph_ids))
                try:
                    self.backend.on_gpu_thread(run)  # the first run under a new id is the capture
                except Exception:
                    self.backend.retire(step.graph)
                    raise
                runs[index] = run


class OrtCudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0) -> None:
        super().__init__(bundle, Gpu(device), threads)
        self.ort = import_onnxruntime_for(self.gpu)
        self.machine = f"ONNX Runtime {self.ort.__version__}, {self.gpu}"
        self.ort.preload_dlls()
        self.graph_ids = itertools.count(1)  # the lanes share sessions, so they must not share ids
        self.capturing: set[str] = set()  # the graphs whose sessions can capture
        self.retired: set[str] = set()  # those whose first session failed to
        self._thread = ThreadPoolExecutor(1, "ovdet-cuda")

    def on_gpu_thread(self, work: Callable[[], Any]) -> Any:
        """ONNX Runtime keeps its CUDA graphs per thread and cannot replay them concurrently."""
        return self._thread.submit(work).result()

    def retire(self, graph: str) -> None:
        """Replace a session whose capture failed, since its stream may be left capturing."""
        self._models[graph] = self._session(graph, capture=False)
        self.capturing.discard(graph)
        self.retired.add(graph)

    def _load(self, graph: str) -> Any:
        version = tuple(map(int, self.ort.__version__.split(".")[:2]))
        # ONNX Runtime leaves some of INT8's nodes on the CPU, and a graph with such nodes cannot be captured.
        if version >= _FIRST_TO_CAPTURE and "int8" not in self.bundle.graph(graph).precision:
            try:
                session = self._session(graph, capture=True)
            except BackendError:
                raise
            except Exception as error:
                logging.getLogger("ovdet").warning("Launching %s without a CUDA graph: %s", graph, error)
            else:
                self.capturing.add(graph)
                return session
        return self._session(graph, capture=False)

    def _session(self, graph: str, *, capture: bool) -> Any:
        options = self.ort.SessionOptions()
        options.log_severity_level = 3
        provider = (_PROVIDER, {"device_id": self.device, "enable_cuda_graph": int(capture), "use_tf32": 0})
        path = self.bundle.graph_file(graph)
        session = self.on_gpu_thread(lambda: self.ort.InferenceSession(path, options, [provider], enable_fallback=0))
        if session.get_providers()[0] != _PROVIDER:
            raise BackendError(
                f"ONNX Runtime put {graph!r} on the CPU because it cannot load its CUDA or cuDNN libraries. "
                f"They come with ovdet[{_extra(self.gpu)}]."
            )
        return session

    def _new_lane(self) -> Lane:
        return OrtCudaLane(self)

    def _release(self, lanes: list[Any]) -> None:
        super()._release(lanes)
        self._thread.shutdown()
