"""Fixed CUDA buffers on pycuda: a plan is one upload, one replay of a CUDA graph, and one download."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from runtime.backends.contract import Lane, Plan, Program
from runtime.backends.gpu_base import GpuBackend, GpuLane, has_drawing
from runtime.bundle import Bundle, Port
from runtime.gpu import NON_BLOCKING, Gpu
from runtime.media.picture import Pixels
from runtime.optional import require

Launch = Callable[[], None]  # enqueues one graph on its lane's stream
_ALIGNMENT = 256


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
    head: "_Chain | None"  # a captured chain that runs the first steps, ahead of the launches
    replay: Any = None  # the CUDA graph, if it was captured


class CudaLane(GpuLane):
    """A stream and its buffers. No address changes once it is handed out."""

    backend: "CudaBackend"

    def __init__(self, backend: "CudaBackend") -> None:
        self.stream = backend.driver.Stream(NON_BLOCKING)
        super().__init__(backend, self.stream.handle)
        self.scratch = 0  # the address of the memory that the steps work in, one at a time
        self._scratch_size, self._scratch_captured = 0, False
        self._allocations: dict[int, Any] = {}
        self._buffers: dict[tuple[str, int], int] = {}

    def allocate(self, size: int) -> int:
        allocation = self.backend.driver.mem_alloc(max(size, 1))
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def address(self, name: str, port: Port) -> int:
        if (name, size := port.nbytes) not in self._buffers:
            with self.backend.current():
                self._buffers[name, size] = self.allocate(size)
        return self._buffers[name, size]

    def reserve_scratch(self, size: int) -> None:
        """Make `scratch` at least this large. The old one is freed, unless a CUDA graph works in it."""
        if size > self._scratch_size:
            old, self.scratch = self.scratch, self.allocate(size)
            if old and not self._scratch_captured:
                self._allocations.pop(old).free()
            self._scratch_size, self._scratch_captured = size, False

    def release(self) -> None:
        super().release()
        for program in self._programs.values():
            if program.state.replay is not None:
                self.backend.gpu.call("cuGraphExecDestroy", program.state.replay)
            vars(program.state).clear()
        for allocation in self._allocations.values():
            allocation.free()

    def _store(self, name: str, array: np.ndarray) -> None:
        with self.backend.current():
            address = self.address(name, Port(array.shape, array.dtype.name))
            self.backend.driver.memcpy_htod_async(address, array, self.stream)
            self.stream.synchronize()

    def _prepare(self, program: Program) -> _Chain:
        plan, ports = program.plan, program.ports
        for step in plan.steps:  # before anything is allocated, since loading can fail
            self.backend.model(step.graph)
        head = self._captured_head(plan)
        with self.backend.current():
            inputs = head.state.inputs if head else _Arena(self, {name: ports[name] for name in plan.inputs})
            outputs = _Arena(self, {name: ports[name] for name in plan.outputs})
            addresses = inputs.addresses | outputs.addresses
            addresses |= {name: self.address(name, ports[name]) for name in ports if name not in addresses}
            launches = []
            for step in plan.steps[len(head.plan.steps) if head else 0 :]:
                graph = self.backend.bundle.graph(step.graph)
                bound = {port: addresses[step.tensor(port)] for port in graph.inputs | graph.outputs}
                launches.append(self.backend.bind(self, step.graph, bound))
        return _Chain(inputs, outputs, launches, head.state if head else None)

    def _captured_head(self, plan: Plan) -> Program | None:
        """A captured program that `plan` only adds to, as one for more classes does."""
        for other in self._programs.values():
            steps, inputs, outputs = other.plan
            begins = (plan.steps[: len(steps)], plan.inputs, plan.outputs[: len(outputs)]) == (steps, inputs, outputs)
            if (
                begins
                and other.state.replay is not None
                and other.ports.keys().isdisjoint(plan.outputs[len(outputs) :])
            ):
                return other
        return None

    def _execute(self, program: Program, inputs: tuple[Pixels, ...]) -> list[np.ndarray]:
        chain: _Chain = program.state
        driver = self.backend.driver
        with self.backend.current():
            try:
                if has_drawing(inputs):
                    self._draw(inputs, chain.inputs.addresses.values())
                else:
                    for view, array in zip(chain.inputs.views, inputs, strict=True):
                        view[...] = array
                    driver.memcpy_htod_async(chain.inputs.device, chain.inputs.host, self.stream)
                self._launch(chain)
                if chain.outputs.views:
                    driver.memcpy_dtoh_async(chain.outputs.host, chain.outputs.device, self.stream)
            finally:  # even after a failure, nothing may still be using the buffers
                self.stream.synchronize()
        return [view.copy() for view in chain.outputs.views]

    def _launch(self, chain: _Chain) -> None:
        call, handle = self.backend.gpu.call, self.stream.handle
        if chain.replay is not None:
            call("cuGraphLaunch", chain.replay, handle)
            return
        if head := chain.head:
            self._launch(head)
            call("cuMemcpyDtoDAsync", chain.outputs.device, head.outputs.device, head.outputs.host.size, handle)
        for launch in chain.launches:
            launch()

    def _capture(self, program: Program) -> None:
        chain, gpu, handle = program.state, self.backend.gpu, self.stream.handle
        with self.backend.current():
            self._launch(chain)  # libraries finish their set-up in a first run, which cannot be captured
            self.stream.synchronize()
            # In this mode, most of what the host program's other threads do leaves the capture alone.
            gpu.call("cuStreamBeginCapture", handle, gpu.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                self._launch(chain)
            finally:
                graph = gpu.call("cuStreamEndCapture", handle)
            try:
                chain.replay, self._scratch_captured = gpu.call("cuGraphInstantiate", graph, 0), True
            finally:
                gpu.call("cuGraphDestroy", graph)


@cache
def _primary_context(driver: Any, device: int) -> Any:
    """pycuda's own handle on the context that `Gpu.current` pushes. It keeps a stack of its own."""
    return driver.Device(device).retain_primary_context()


class CudaBackend(GpuBackend):
    """The buffers, streams and graph capture. A subclass says how a graph is enqueued."""

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0, extra: str = "tensorrt") -> None:
        super().__init__(bundle, Gpu(device, extra), threads)
        self.driver = require("pycuda.driver", extra)
        self.machine = str(self.gpu)
        with self.failures("finding the GPU"):
            self.driver.init()
            self._context = _primary_context(self.driver, device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Use pycuda from this thread, and leave the thread's own CUDA state as it was."""
        self._context.push()
        try:
            yield
        finally:
            self._context.pop()

    def _new_lane(self) -> Lane:
        with self.current():
            return CudaLane(self)

    def _release(self, lanes: list[CudaLane]) -> None:
        with self.current():  # pycuda leaks what is dropped while its context is not current
            super()._release(lanes)

    @abstractmethod
    def bind(self, lane: CudaLane, graph: str, addresses: dict[str, int]) -> Launch:
        """A function that enqueues `graph` on the lane's stream, with each port at its address."""
