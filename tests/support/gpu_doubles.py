"""Stand-ins for a GPU and the CUDA driver, and `install`, which puts every double in place.

Device memory is host memory that starts as NaN, work on a stream happens only when the stream is waited for,
and an engine computes its real ONNX graph through the addresses that were bound. So a wrong address, size,
order or missing wait gives wrong boxes or an error, as on a GPU.
"""

import ctypes
import enum
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np

from tests.support import gpu_library_doubles as libraries
from tests.support import host_kernel

onnxruntime = libraries.onnxruntime
_DEFAULT_STREAM = 1


class Gpu:
    """The state behind all the doubles. `calls` counts what they were asked to do, and `ran` the graphs."""

    def __init__(self):
        self.calls, self.ran, self.memory, self.pinned, self.streams = Counter(), Counter(), {}, {}, {}
        self.name, self.capability, self.driver, self.fault, self.devices = "Double GPU", 86, 13000, None, []
        self.owners = {}
        self._thread = threading.local()
        self.streams[_DEFAULT_STREAM] = Stream(self)

    @property
    def contexts(self):
        return vars(self._thread).setdefault("stack", [])

    def use(self, call):
        assert self.contexts, f"{call} with no current context"
        self.calls[call] += 1

    def allocate(self, size, device=None):
        block = np.full(size + 256, 0xFF, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block
        self.owners[block.ctypes.data] = self.contexts[-1] if device is None else device
        return block.ctypes.data

    def block(self, address, size=1):
        for start, block in list(self.memory.items()):
            if start <= address and address + size <= start + block.size:
                return start, block
        raise MemoryError(f"{size} bytes at {address:#x} are not allocated")

    def array(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        start, block = self.block(address, size)
        return block[address - start : address - start + size].view(dtype).reshape(shape)

    def spoil(self, outputs):
        if self.fault == "nan":
            return [each * np.nan for each in outputs]
        return [each * 0.5 for each in outputs] if self.fault == "drift" else outputs


class Stream:
    def __init__(self, gpu):
        self.gpu, self.handle, self.queue, self.captured, self.spoiled = gpu, id(self), [], None, False
        self._lock = threading.RLock()
        gpu.streams[self.handle] = self

    def enqueue(self, work):
        """Returns False if a capture is in progress and the host program has spoiled it."""
        self.spoiled = self.captured is not None and self.gpu.fault == "capture"
        (self.queue if self.captured is None else self.captured).append(work)
        return not self.spoiled

    def synchronize(self):
        self.gpu.use("wait")
        assert self.captured is None, "a stream cannot be waited for during capture"
        self.finish()

    def finish(self):
        with self._lock:
            while self.queue:
                self.queue.pop(0)()


def _new_stream(gpu, flags):
    gpu.use("stream")
    assert flags == 1, "a blocking stream would wait for the host program's work"
    return Stream(gpu)


class _Allocation:
    def __init__(self, gpu, size):
        gpu.use("allocate")
        self.gpu, self.address = gpu, gpu.allocate(size)

    def __int__(self):
        return self.address

    def free(self):
        self.gpu.use("free")
        del self.gpu.memory[self.address]


class PycudaDriver:
    def __init__(self, gpu):
        self.gpu = gpu
        self.Stream = lambda flags: _new_stream(gpu, flags)
        self.mem_alloc = lambda size: _Allocation(gpu, size)
        self.Device = lambda number: SimpleNamespace(retain_primary_context=lambda: self._context(number))

    def _context(self, number):
        gpu = self.gpu
        gpu.devices.append(number)
        return SimpleNamespace(push=lambda: gpu.contexts.append(number), pop=lambda: gpu.contexts.pop())

    def init(self):
        self.gpu.calls["init"] += 1

    def pagelocked_empty(self, size, dtype):
        self.gpu.use("allocate")
        return np.full(size, 0xFF, dtype)

    def memcpy_htod_async(self, address, array, stream):
        self.gpu.use("upload")
        stream.enqueue(lambda: np.copyto(self.gpu.array(address, array.shape, array.dtype), array))

    def memcpy_dtoh_async(self, array, address, stream):
        self.gpu.use("download")
        stream.enqueue(lambda: np.copyto(array, self.gpu.array(address, array.shape, array.dtype)))


def _on_host(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class CudaBindings:
    CUresult = enum.IntEnum("CUresult", ["CUDA_SUCCESS", "CUDA_ERROR_INVALID_VALUE"], start=0)
    CUstreamCaptureMode = enum.Enum("CUstreamCaptureMode", ["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"])
    CUdevice_attribute = enum.Enum(
        "CUdevice_attribute", [f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR")]
    )

    CUpointer_attribute = enum.Enum("CUpointer_attribute", ["CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"])

    def __init__(self, gpu):
        self._gpu = gpu

    def _stream(self, handle, call):
        self._gpu.use(call)
        return self._gpu.streams[handle]

    def _bytes(self, address, size):
        return self._gpu.array(address, [size], np.uint8)

    def cuInit(self, flags):
        if not self._gpu.driver:
            raise RuntimeError("Failed to dlopen libcuda.so.1")
        return (0,)

    def cuDriverGetVersion(self):
        return 0, self._gpu.driver

    def cuDeviceGetCount(self):
        return 0, 2

    def cuDeviceGetName(self, length, device):
        return 0, f"{self._gpu.name}{' 2' * device}".encode().ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return 0, divmod(self._gpu.capability, 10)[attribute.name.endswith("MINOR")]

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, device

    def cuCtxPushCurrent(self, context):
        self._gpu.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self._gpu.contexts.pop()

    def cuMemcpyDtoDAsync(self, target, source, size, handle):
        self._stream(handle, "copy").enqueue(lambda: np.copyto(self._bytes(target, size), self._bytes(source, size)))
        return (0,)

    def cuMemcpyHtoDAsync(self, target, source, size, handle):
        assert any(0 <= source - start <= block.size - size for start, block in list(self._gpu.pinned.items()))
        self._stream(handle, "upload").enqueue(lambda: np.copyto(self._bytes(target, size), _on_host(source, size)))
        return (0,)

    def cuMemcpyDtoHAsync(self, target, source, size, handle):
        stream = self._stream(handle, "download a frame" if size > 64 * 64 * 3 else "download a thumbnail")
        stream.enqueue(lambda: np.copyto(_on_host(target, size), self._bytes(source, size)))
        return (0,)

    def cuMemAlloc(self, size):
        return 0, int(_Allocation(self._gpu, size))

    def cuMemFree(self, address):
        self._gpu.use("free")
        del self._gpu.memory[address]
        return (0,)

    def cuMemAllocAsync(self, size, handle):
        self._gpu.use("borrow")
        return 0, self._gpu.allocate(size)

    def cuMemFreeAsync(self, address, handle):
        self._gpu.use("give back")
        del self._gpu.memory[address]
        return (0,)

    def cuMemAllocHost(self, size):
        self._gpu.use("allocate")
        block = np.full(size, 0xFF, np.uint8)
        self._gpu.pinned[block.ctypes.data] = block
        return 0, block.ctypes.data

    def cuMemFreeHost(self, address):
        del self._gpu.pinned[address]
        return (0,)

    def cuPointerGetAttribute(self, attribute, address):
        return 0, self._gpu.owners[self._gpu.block(address)[0]]

    def cuStreamCreate(self, flags):
        return 0, _new_stream(self._gpu, flags).handle

    def cuStreamSynchronize(self, handle):
        self._gpu.streams[handle].synchronize()
        return (0,)

    def cuStreamDestroy(self, handle):
        del self._gpu.streams[handle]
        return (0,)

    def cuModuleLoadData(self, image):
        self._gpu.use("load kernel")
        return (0, image) if image.startswith(b"\x7fELF") and self._gpu.fault != "no kernel" else (1, None)

    def cuModuleGetFunction(self, module, name):
        return int(b".text." + name not in module), name

    def cuModuleUnload(self, module):
        return (0,)

    def cuLaunchKernel(self, function, blocks, y, z, threads, block_y, block_z, shared, handle, arguments, extra):
        launch = host_kernel.launch(self._gpu, blocks, threads, arguments)
        self._stream(handle, "draw").enqueue((lambda: None) if self._gpu.fault == "wrong kernel" else launch)
        return (0,)

    def cuStreamBeginCapture(self, handle, mode):
        self._stream(handle, "capture").captured = []
        return (0,)

    def cuStreamEndCapture(self, handle):
        stream = self._gpu.streams[handle]
        graph, stream.captured = stream.captured, None
        return (1, None) if stream.spoiled else (0, graph)

    def cuGraphInstantiate(self, graph, flags):
        self._gpu.use("instantiate")
        return 0, list(graph)

    def cuGraphDestroy(self, graph):
        graph.clear()
        return (0,)

    def cuGraphExecDestroy(self, replay):
        self._gpu.use("destroy")
        replay.clear()
        return (0,)

    def cuGraphLaunch(self, replay, handle):
        stream = self._stream(handle, "replay")
        if self._gpu.fault == "launch":
            return (1,)
        stream.queue += replay
        return (0,)


def install(monkeypatch, folder):
    """Put the doubles in place of the libraries, for the bundle in `folder`. TensorRT-RTX keeps its real builder."""
    import cuda.bindings.nvrtc  # noqa: F401, the real one, which must be imported before the driver is replaced
    import tensorrt_rtx

    gpu = Gpu()
    monkeypatch.setitem(sys.modules, "pycuda.driver", PycudaDriver(gpu))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", CudaBindings(gpu))
    monkeypatch.setattr(tensorrt_rtx, "Runtime", lambda logger: libraries.Runtime(gpu, folder))
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "onnxruntime", libraries.onnxruntime_gpu(gpu))
    return gpu


def install_tensorrt(monkeypatch, gpu, version="10.3.0", cuda=0):
    """Add TensorRT proper: the system's own, or a wheel for that major version of CUDA."""
    from runtime.backends import trt_library

    real = trt_library.wheel_cuda
    monkeypatch.setattr(trt_library, "wheel_cuda", lambda target: cuda if target == "tensorrt" else real(target))
    monkeypatch.setitem(sys.modules, "tensorrt", libraries.tensorrt(gpu, version))
