"""Resizes pictures on the GPU, straight into a graph's input, with the kernel in `draw.cu`."""

import ctypes
import math
import struct
import weakref
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import Any

import numpy as np

from runtime.gpu import Gpu
from runtime.media.device_arrays import DeviceArray, pooled, side_stream
from runtime.media.picture import Drawing, GpuPicture, Layout, Picture, Pixels
from runtime.optional import require

_JOB = struct.Struct("2P4q4f11i0P")  # the kernel's Job
_BLOCK = 256
_LEAST_STAGING = 1 << 20


@cache
def compile_kernel(capability: int) -> bytes:
    """Machine code for one compute capability, which unlike PTX also loads on a driver that is older than NVRTC."""
    nvrtc = require("cuda.bindings.nvrtc", "gpu")
    source, options = (files("runtime.backends") / "draw.cu").read_bytes(), [b"-arch=sm_%d" % capability]
    _, program = nvrtc.nvrtcCreateProgram(source, b"draw.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise RuntimeError(log.decode().strip("\0\n"))
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """The kernel, loaded on a GPU and checked there against Pillow. Its context must be current."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._module = gpu, gpu.call("cuModuleLoadData", compile_kernel(gpu.capability))
        self._function = gpu.call("cuModuleGetFunction", self._module, b"draw")
        noise = np.random.default_rng(0).integers(0, 256, (23, 37, 3), np.uint8)
        layout = Layout((16, 24), (8, 8 * 8 * 3), (1, 2, 3), patch=8, mirrored=True)
        picture, stream = Picture(noise, (37, 23)), side_stream(gpu.number)[1]
        expected, target = np.asarray(picture.laid_out(layout)), pooled(gpu.number, math.prod(layout.shape))
        with closing(Feeder(gpu, stream)) as feeder:
            feeder.feed(self, [GpuPicture(picture, self.render).laid_out(layout)], [target.address])
            found = target.download()
        if np.abs(found - expected.ravel().astype(int)).max() > 2:
            raise RuntimeError("the kernel's pixels differ from Pillow's")

    def launch(self, drawing: Drawing, source: DeviceArray, target: int, stream: int) -> None:
        layout, (left, top, right, bottom) = drawing.layout, drawing.window
        (width, height), count = layout.size, math.prod(layout.shape) // 3
        channels = source.shape[2] if len(source.shape) == 3 else 1
        step = source.strides[2] if channels > 1 else 0
        red, channel = (2 * step, -step) if source.bgr else (0, step)
        job = ctypes.create_string_buffer(
            _JOB.pack(
                *(source.address + red, target, *source.strides[:2], channel, 3 * step - red if channels == 4 else 0),
                *(left, top, (right - left) / width, (bottom - top) / height, source.shape[1], source.shape[0]),
                *(width, height, width if layout.patch else layout.shape[1], layout.patch, layout.mirrored, count),
                *layout.fill,
            )
        )
        arguments = ctypes.c_void_p(ctypes.addressof(job))
        threads = -(-count // _BLOCK), 1, 1, _BLOCK, 1, 1
        self.gpu.call("cuLaunchKernel", self._function, *threads, 0, stream, ctypes.addressof(arguments), 0)

    def render(self, drawing: Drawing) -> np.ndarray:
        """A drawing of a picture that is on the GPU, for the host to read."""
        source, target = drawing.picture.pixels, pooled(self.gpu.number, math.prod(drawing.shape))
        assert isinstance(source, DeviceArray)
        with self.gpu.current():
            self.launch(drawing, source, target.address, side_stream(self.gpu.number)[1])
        return target.download().reshape(drawing.shape)

    def close(self) -> None:
        self.gpu.call("cuModuleUnload", self._module)


class Feeder:
    """Fills a lane's inputs when some are drawings. All that comes from the host goes in one upload."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self._host, self._device = np.empty(0, np.uint8), 0
        self._uploaded: list[weakref.ref[Any]] = []  # a frame's later plans find its pixels still there

    def feed(self, kernel: Kernel, inputs: Sequence[Pixels], addresses: Sequence[int]) -> None:
        """Enqueue the work. The caller waits for the stream before it calls again."""
        call, drawn = self._gpu.call, [each.picture for each in inputs if isinstance(each, Drawing)]
        pictures = [each for each in dict.fromkeys(drawn) if not isinstance(each.pixels, DeviceArray)]
        plain = [
            (each, address) for each, address in zip(inputs, addresses, strict=True) if not isinstance(each, Drawing)
        ]
        sizes = [3 * math.prod(each.held) for each in pictures] + [each.nbytes for each, _ in plain]
        offsets = list(accumulate((-(-size // 16) * 16 for size in sizes), initial=0))
        self._reserve(offsets[-1])

        known, self._uploaded = self._uploaded, []
        first = len(pictures) if known == (current := list(map(weakref.ref, pictures))) else 0
        arrays = [np.asarray(each.pixels) for each in pictures[first:]] + [each for each, _ in plain]
        for array, offset in zip(arrays, offsets[first:], strict=False):
            np.copyto(np.ndarray(array.shape, array.dtype, self._host, offset), array)
        if arrays:
            start = offsets[first]
            call(
                "cuMemcpyHtoDAsync",
                self._device + start,
                self._host.ctypes.data + start,
                offsets[-1] - start,
                self._stream,
            )
        self._uploaded = current

        for (array, address), offset in zip(plain, offsets[len(pictures) :], strict=False):
            call("cuMemcpyDtoDAsync", address, self._device + offset, array.nbytes, self._stream)
        for each, address in zip(inputs, addresses, strict=True):
            if isinstance(each, Drawing):
                if not isinstance(source := each.picture.pixels, DeviceArray):
                    (width, height), start = each.picture.held, self._device + offsets[pictures.index(each.picture)]
                    source = DeviceArray(start, (height, width, 3), (3 * width, 3, 1), self._gpu.number, None)
                kernel.launch(each, source, address, self._stream)

    def _reserve(self, size: int) -> None:
        if size > self._host.size:
            self.close()
            size = max(size + size // 4, _LEAST_STAGING)
            self._device = int(self._gpu.call("cuMemAlloc", size))
            pinned = int(self._gpu.call("cuMemAllocHost", size))
            self._host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pinned))

    def close(self) -> None:
        host, device = self._host, self._device
        self._host, self._device, self._uploaded = np.empty(0, np.uint8), 0, []
        if device:
            self._gpu.call("cuMemFree", device)
        if host.size:
            self._gpu.call("cuMemFreeHost", host.ctypes.data)
