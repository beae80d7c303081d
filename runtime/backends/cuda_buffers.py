"""Fixed CUDA buffers on pycuda: a plan is one upload, one replay of a CUDA graph, and one download."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from runtime.backends.contract import Backend, Lane, Program
from runtime.bundle import Bundle, Port
from runtime.errors import BackendError
from runtime.optional import require

Launch = Callable[[], None]  # enqueues one graph on its lane's stream
_ALIGNMENT = 256
_NON_BLOCKING = 1  # a stream that never waits for the host program's default stream


class _Arena:
    """Tensors side by side in one pinned buffer and one device buffer, so that one copy moves them all."""

    def __init__(self, lane: "CudaLane", ports: Mapping[str, Port]) -> None:
        offsets = np.cumsum([0, *(-(-port.nbytes // _ALIGNMENT) * _ALIGNMENT for port in ports.values())]).tolist()
        self.host = lane.backend.driver.pagelocked_empty(max(offsets[-1], 1), np.uint8)
        self.device = lane.allocate(self.host.size)
        self.addresses = {name: self.device + offset for name, offset in zip(ports, offsets, strict=False)}
        self.views = [
            self.host[offset : offset + port.nbytes].view(port.dtype).reshape(port.shape)
            for port, offset in zip(ports.values(), offsets, strict=False)
        ]


@dataclass
class _Chain:
    inputs: _Arena
    outputs: _Arena
    launches: list[Launch]
    replay: Any = None  # the CUDA graph, once it is captured


class CudaLane(Lane):
    """A stream and its buffers. No address changes once it is handed out."""

    backend: "CudaBackend"

    def __init__(self, backend: "CudaBackend") -> None:
        super().__init__(backend)
        self.stream = backend.driver.Stream(_NON_BLOCKING)
        self._allocations: list[Any] = []
        self._buffers: dict[tuple[str, int], int] = {}

    def allocate(self, size: int) -> int:
        self._allocations.append(self.backend.driver.mem_alloc(max(size, 1)))
        return int(self._allocations[-1])

    def buffer(self, name: str, size: int) -> int:
        """The address of a tensor that stays on the device."""
        if (name, size) not in self._buffers:
            self._buffers[name, size] = self.allocate(size)
        return self._buffers[name, size]

    def release(self) -> None:
        for program in self._programs.values():
            if program.state.replay is not None:
                self.backend.call("cuGraphExecDestroy", program.state.replay)
            vars(program.state).clear()
        for allocation in self._allocations:
            allocation.free()

    def _store(self, name: str, array: np.ndarray) -> None:
        with self.backend.current():
            self.backend.driver.memcpy_htod_async(self.buffer(name, array.nbytes), array, self.stream)
            self.stream.synchronize()

    def _prepare(self, program: Program) -> _Chain:
        plan, ports = program.plan, program.ports
        for step in plan.steps:  # before anything is allocated, since loading can fail
            self.backend.model(step.graph)
        with self.backend.current():
            inputs, outputs = (_Arena(self, {name: ports[name] for name in names}) for names in plan[1:])
            addresses = inputs.addresses | outputs.addresses
            addresses |= {name: self.buffer(name, ports[name].nbytes) for name in ports if name not in addresses}
            launches = []
            for step in plan.steps:
                graph = self.backend.bundle.graph(step.graph)
                bound = {port: addresses[step.tensor(port)] for port in graph.inputs | graph.outputs}
                launches.append(self.backend.bind(self, step.graph, bound))
        return _Chain(inputs, outputs, launches)

    def _execute(self, program: Program, inputs: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        chain: _Chain = program.state
        for view, array in zip(chain.inputs.views, inputs, strict=True):
            np.copyto(view, array)
        driver = self.backend.driver
        with self.backend.current():
            try:
                driver.memcpy_htod_async(chain.inputs.device, chain.inputs.host, self.stream)
                if chain.replay is None:
                    chain.replay = self._capture(chain.launches)
                self.backend.call("cuGraphLaunch", chain.replay, self.stream.handle)
                if chain.outputs.views:
                    driver.memcpy_dtoh_async(chain.outputs.host, chain.outputs.device, self.stream)
            finally:  # even after a failure, nothing may still be using the buffers
                self.stream.synchronize()
        return [view.copy() for view in chain.outputs.views]

    def _capture(self, launches: list[Launch]) -> Any:
        for launch in launches:  # libraries finish their set-up in a first run, which cannot be captured
            launch()
        self.stream.synchronize()
        call, handle = self.backend.call, self.stream.handle
        call("cuStreamBeginCapture", handle, self.backend.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            for launch in launches:
                launch()
        finally:
            graph = call("cuStreamEndCapture", handle)
        try:
            return call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)


@cache
def _primary_context(driver: Any, device: int) -> Any:
    """The context that the whole process shares. It is never released: the host program may be using it."""
    return driver.Device(device).retain_primary_context()


class CudaBackend(Backend):
    """The buffers, streams and graph capture. A subclass says how a graph is enqueued."""

    preload = True

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0) -> None:
        super().__init__(bundle, device, threads)
        self.driver = require("pycuda.driver", "tensorrt")
        self.api = require("cuda.bindings.driver", "tensorrt")  # pycuda has no calls for CUDA graphs
        with self.failures("finding the GPU"):
            self.driver.init()
            if not 0 <= device < (count := self.driver.Device.count()):
                raise BackendError(f"There is no GPU number {device}: the driver sees {count}.")
            self.gpu = self.driver.Device(device).name()
            self._context = _primary_context(self.driver, device)
            self.machine = f"{self.gpu}, CUDA driver {self.driver.get_driver_version()}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Use the GPU from this thread, and leave the thread's own CUDA state as it was."""
        self._context.push()
        try:
            yield
        finally:
            self._context.pop()

    def call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function} returned {status!r}")
        return results[0] if results else None

    def _new_lane(self) -> Lane:
        with self.current():
            return CudaLane(self)

    def _release(self, lanes: list[CudaLane]) -> None:
        with self.current():  # pycuda leaks what is dropped while its context is not current
            for lane in lanes:
                lane.release()
            super()._release(lanes)

    @abstractmethod
    def bind(self, lane: CudaLane, graph: str, addresses: dict[str, int]) -> Launch:
        """A function that enqueues `graph` on the lane's stream, with each port at its address."""
