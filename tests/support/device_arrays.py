"""Arrays on a `gpu_doubles.Gpu`, whose pixels arrive only once their producer's stream has been waited for."""

import numpy as np

from tests.support.gpu_doubles import Stream


class OnGpu:
    """`view` makes a strided view of the memory, such as a crop. Nothing here lets NumPy read it."""

    def __init__(self, gpu, pixels, view=lambda array: array, device=0):
        self._stream, self._gpu, self._device = Stream(gpu), gpu, device
        self._memory = gpu.array(gpu.allocate(pixels.nbytes, device), pixels.shape, pixels.dtype)
        self._view = view(self._memory)
        self.refill(pixels)

    def refill(self, pixels):
        self._memory.view(np.uint8).fill(0xFF)
        self._stream.enqueue(lambda: np.copyto(self._memory, pixels))
        return self


class WithInterface(OnGpu):
    @property
    def __cuda_array_interface__(self):
        interface = self._view.__array_interface__
        return {key: interface[key] for key in ("shape", "typestr", "data", "strides")} | {
            "version": 3,
            "stream": self._stream.handle,
        }


class WithOldInterface(WithInterface):
    """Version 2 names no stream, so its producer works on the default one."""

    def refill(self, pixels):
        self._stream = self._gpu.streams[1]
        return super().refill(pixels)

    @property
    def __cuda_array_interface__(self):
        return {key: value for key, value in super().__cuda_array_interface__.items() if key != "stream"} | {
            "version": 2
        }


class WithDlpack(OnGpu):
    """The capsule is NumPy's own, so its layout is the real one."""

    def __dlpack_device__(self):
        return 2, self._device

    def __dlpack__(self, *, stream):
        self._gpu.streams[stream].enqueue(self._stream.finish)
        return self._view.__dlpack__()
