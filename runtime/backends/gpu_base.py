"""What the GPU backends share: capture at load, batches, and resizing on the GPU."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from runtime.backends.batching import Batcher
from runtime.backends.contract import Backend, Lane, Plan, Program
from runtime.backends.drawing import Feeder, Kernel
from runtime.bundle import Bundle, Port
from runtime.errors import BackendError, ImageError
from runtime.gpu import Gpu
from runtime.media.device_arrays import DeviceArray
from runtime.media.picture import Drawing, GpuPicture, Picture, Pixels

log = logging.getLogger("ovdet")

_LARGEST_UPLOAD = 9_000_000  # pixels, which is a 4K frame. A larger picture would pin too much of the host's memory.


class GpuLane(Lane):
    backend: "GpuBackend"

    def __init__(self, backend: "GpuBackend", stream: int) -> None:
        super().__init__(backend)
        self._stream, self._feeder = stream, Feeder(backend.gpu, stream)

    def run(self, plan: Plan, *inputs: Pixels) -> list[np.ndarray]:
        batcher = self.backend.batcher
        outputs = batcher.run(self, plan, inputs) if batcher else None
        return super().run(plan, *inputs) if outputs is None else outputs

    def used(self) -> Iterator[tuple[Plan, dict[str, Port]]]:
        """The plans that calls have run here, each with its tensors."""
        return ((plan, self._programs[plan].ports) for plan in list(self._used))

    def capture(self) -> None:
        """Turn the plans that have run into CUDA graphs. One that fails, like any later plan, is launched directly."""
        for plan in self._used:
            try:
                with self.backend.failures(plan):
                    self._capture(self._programs[plan])
            except BackendError as error:
                log.warning("Launching without a CUDA graph, which is slower. %s", error)

    def copy_out(self, copies: Iterable[tuple[str, "GpuLane", str, Port]]) -> None:
        """Copy tensors, each to a tensor of another lane, and wait for that."""
        gpu = self.backend.gpu
        with self.backend.failures("a copy between lanes"), gpu.current():
            try:
                for name, other, there, port in copies:
                    addresses = other.address(there, port), self.address(name, port)
                    gpu.call("cuMemcpyDtoDAsync", *addresses, port.nbytes, self._stream)
            finally:
                gpu.call("cuStreamSynchronize", self._stream)

    def release(self) -> None:
        """Free the lane's memory. The GPU's context is current."""
        self._feeder.close()

    def _draw(self, inputs: tuple[Pixels, ...], addresses: Iterable[int]) -> None:
        assert self.backend.kernel is not None
        self._feeder.feed(self.backend.kernel, inputs, list(addresses))

    @abstractmethod
    def address(self, name: str, port: Port) -> int:
        """Where a tensor that stays in the lane lies."""

    @abstractmethod
    def _capture(self, program: Program) -> None:
        """Make later runs of the program replay a CUDA graph."""


def has_drawing(inputs: tuple[Pixels, ...]) -> bool:
    return any(isinstance(each, Drawing) for each in inputs)


class GpuBackend(Backend):
    preload = True

    def __init__(self, bundle: Bundle, gpu: Gpu, threads: int = 0) -> None:
        self._frames = max(graph.frames for part in bundle.parts.values() for graph in part.graphs.values())
        self.lanes = Backend.lanes * self._frames  # one batch fills while another runs
        super().__init__(bundle, gpu.number, threads)
        self.gpu = gpu
        self.batcher: Batcher | None = None
        self._batch_lanes: list[Any] = []

    @property
    def busy(self) -> int:
        """The number of lanes that are borrowed."""
        return self.lanes - self._free.qsize()

    @cached_property
    def kernel(self) -> Kernel | None:
        try:
            with self.gpu.current():
                return Kernel(self.gpu)
        except Exception as error:  # a missing NVRTC raises a different type in each version of cuda-bindings
            log.warning("Resizing on the host, which is slower, since the GPU's kernel does not work: %s", error)
            return None

    def placed(self, picture: Picture) -> Picture:
        if isinstance(pixels := picture.pixels, DeviceArray):
            if pixels.device != self.device:
                raise ImageError(
                    f"The image is on GPU {pixels.device}, and this Engine uses GPU {self.device}. "
                    f"Move the image, or make the Engine with device={pixels.device}."
                )
        elif math.prod(picture.held) > _LARGEST_UPLOAD:
            return picture
        return GpuPicture(picture, self.kernel.render) if self.kernel else picture

    def expect(self, calls: int) -> None:
        if self.batcher:
            self.batcher.expect(calls)

    def finish_loading(self, lanes: list[Any]) -> None:
        """The host program's own CUDA calls can spoil a capture, so none happens after this."""
        batcher = None
        if self._frames > 1:
            with self.failures("setting up"):
                self._batch_lanes += (self._new_lane() for _ in range(Backend.lanes))
            batcher = Batcher(self._frames, self._batch_lanes)
            batcher.load(lanes[0])
        for lane in lanes + self._batch_lanes:
            lane.capture()
        self.batcher = batcher

    def _release(self, lanes: list[Any]) -> None:
        lanes, self._batch_lanes, self.batcher = lanes + self._batch_lanes, [], None
        with self.gpu.current():
            for lane in lanes:
                lane.release()
            if kernel := vars(self).pop("kernel", None):
                kernel.close()
        super()._release(lanes)
