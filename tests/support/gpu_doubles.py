"""Stand-ins for the CUDA driver, TensorRT's runtime and ONNX Runtime's CUDA provider.

Device memory is host memory that starts as NaN, work on a stream happens only when the stream is waited for,
and an engine computes its real ONNX graph through the addresses that were bound. So a wrong address, size,
order or missing wait gives wrong boxes or an error, as on a GPU.
"""

import enum
import hashlib
import sys
import threading
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np

from runtime.backends.libraries import import_onnxruntime
from runtime.bundle import Bundle

onnxruntime = import_onnxruntime()


@cache
def _session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class Gpu:
    """The state behind all the doubles. `calls` counts what they were asked to do."""

    def __init__(self):
        self.calls, self.memory, self.streams = Counter(), {}, {}
        self.name, self.fault, self.devices = "Double GPU", None, []
        self._thread = threading.local()

    @property
    def contexts(self):
        return vars(self._thread).setdefault("stack", [])

    def use(self, call):
        assert self.contexts, f"{call} with no current context"
        self.calls[call] += 1

    def array(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        for start, block in list(self.memory.items()):
            if start <= address and address + size <= start + block.size:
                return block[address - start : address - start + size].view(dtype).reshape(shape)
        raise MemoryError(f"{size} bytes at {address:#x} are not allocated")

    def spoil(self, outputs):
        if self.fault == "nan":
            return [each * np.nan for each in outputs]
        return [each * 0.5 for each in outputs] if self.fault == "drift" else outputs


class _Stream:
    def __init__(self, gpu, flags):
        gpu.use("stream")
        assert flags == 1, "a blocking stream would wait for the host program's work"
        self.gpu, self.handle, self.queue, self.captured = gpu, id(self), [], None
        gpu.streams[self.handle] = self

    def enqueue(self, work):
        (self.queue if self.captured is None else self.captured).append(work)

    def synchronize(self):
        self.gpu.use("wait")
        assert self.captured is None, "a stream cannot be waited for during capture"
        queue, self.queue = self.queue, []
        for work in queue:
            work()


class _Allocation:
    def __init__(self, gpu, size):
        gpu.use("allocate")
        block = np.full(size + 256, 0xFF, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self.gpu, self.address = gpu, block.ctypes.data
        gpu.memory[self.address] = block

    def __int__(self):
        return self.address

    def free(self):
        self.gpu.use("free")
        del self.gpu.memory[self.address]


class _Device:
    def __init__(self, gpu, number):
        self.gpu, self.number = gpu, number

    def name(self):
        return self.gpu.name

    def retain_primary_context(self):
        gpu = self.gpu
        gpu.devices.append(self.number)
        return SimpleNamespace(push=lambda: gpu.contexts.append(self.number), pop=lambda: gpu.contexts.pop())


class PycudaDriver:
    def __init__(self, gpu):
        self.gpu = gpu
        self.Stream = lambda flags: _Stream(gpu, flags)
        self.mem_alloc = lambda size: _Allocation(gpu, size)
        self.Device = lambda number: _Device(gpu, number)
        self.Device.count = lambda: 2

    def init(self):
        self.gpu.calls["init"] += 1

    def get_driver_version(self):
        return 13000

    def pagelocked_empty(self, size, dtype):
        self.gpu.use("allocate")
        return np.full(size, 0xFF, dtype)

    def memcpy_htod_async(self, address, array, stream):
        self.gpu.use("upload")
        stream.enqueue(lambda: np.copyto(self.gpu.array(address, array.shape, array.dtype), array))

    def memcpy_dtoh_async(self, array, address, stream):
        self.gpu.use("download")
        stream.enqueue(lambda: np.copyto(array, self.gpu.array(address, array.shape, array.dtype)))


class CudaBindings:
    CUresult = enum.IntEnum("CUresult", ["CUDA_SUCCESS", "CUDA_ERROR_INVALID_DEVICE"], start=0)
    CUstreamCaptureMode = enum.Enum("CUstreamCaptureMode", ["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"])

    def __init__(self, gpu):
        self._gpu = gpu

    def cuInit(self, flags):
        return (0,)

    def cuDeviceGetName(self, length, device):
        return int(device > 1), self._gpu.name.encode().ljust(length, b"\0")

    def cuStreamBeginCapture(self, handle, mode):
        self._gpu.use("capture")
        self._gpu.streams[handle].captured = []
        return (0,)

    def cuStreamEndCapture(self, handle):
        stream = self._gpu.streams[handle]
        graph, stream.captured = stream.captured, None
        return 0, graph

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
        self._gpu.use("replay")
        if self._gpu.fault == "launch":
            return (1,)
        self._gpu.streams[handle].queue += replay
        return (0,)


class IExecutionContext:
    def __init__(self, gpu, path, graph):
        self._gpu, self._path, self._graph, self._addresses = gpu, path, graph, {}

    def set_device_memory(self, address, size):
        self._scratch = address, [size], np.uint8

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0 and name in self._graph.inputs | self._graph.outputs

    def execute_async_v3(self, handle):
        gpu, graph, addresses = self._gpu, self._graph, dict(self._addresses)
        gpu.use("enqueue")

        def compute():
            gpu.array(*self._scratch).fill(0xFF)
            inputs = {name: gpu.array(addresses[name], *port) for name, port in graph.inputs.items()}
            results = gpu.spoil(_session(self._path).run(list(graph.outputs), inputs))
            for (name, port), result in zip(graph.outputs.items(), results, strict=True):
                np.copyto(gpu.array(addresses[name], *port), result)

        gpu.streams[handle].enqueue(compute)
        return True


class ICudaEngine:
    device_memory_size_v2 = 4096

    def __init__(self, *state):
        self._state = state

    def create_execution_context(self, strategy):
        self._state[0].use("allocate")
        return IExecutionContext(*self._state)


class Runtime:
    def __init__(self, gpu, folder):
        bundle = Bundle.open(folder)
        self._gpu = gpu
        self._graphs = {
            part.checksums[f"{name}.engine"]: (folder / part.folder / f"{name}.onnx", graph)
            for part in bundle.parts.values()
            for name, graph in part.graphs.items()
        }

    def deserialize_cuda_engine(self, content):
        self._gpu.use("load")
        return ICudaEngine(self._gpu, *self._graphs[hashlib.sha256(content).hexdigest()])


class OrtValue:
    def __init__(self, gpu, shape, dtype):
        gpu.calls["allocate"] += 1
        self._gpu, self._array = gpu, np.full(shape, 99, dtype)

    def update_inplace(self, array):
        self._gpu.calls["upload"] += 1
        assert (array.shape, array.dtype) == (self._array.shape, self._array.dtype) and array.flags.c_contiguous
        np.copyto(self._array, array)

    def numpy(self):
        self._gpu.calls["download"] += 1
        return self._array.copy()


class IOBinding:
    def __init__(self):
        self._inputs, self._outputs = {}, {}

    def bind_ortvalue_input(self, name, value):
        self._inputs[name] = value._array

    def bind_ortvalue_output(self, name, value):
        self._outputs[name] = value._array


class InferenceSession:
    """Like the real one, it replays a graph id on the buffers and the thread that it first saw."""

    def __init__(self, gpu, path, providers):
        ((self._provider, settings),) = providers
        gpu.devices.append(settings["device_id"])
        self._gpu, self._path, self._captured = gpu, path, {}

    def get_providers(self):
        return ["CPUExecutionProvider" if self._gpu.fault == "libraries" else self._provider]

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, binding, options):
        if self._gpu.fault == "launch":
            raise RuntimeError("CUDA failure")
        key = options.get_run_config_entry("gpu_graph_id")
        binding, thread = self._captured.setdefault(key, (binding, threading.get_ident()))
        assert thread == threading.get_ident()
        results = self._gpu.spoil(_session(self._path).run(list(binding._outputs), binding._inputs))
        for array, result in zip(binding._outputs.values(), results, strict=True):
            np.copyto(array, result)


def install(monkeypatch, folder):
    """Put the doubles in place of the libraries, for the bundle in `folder`."""
    import tensorrt_rtx

    gpu = Gpu()
    monkeypatch.setitem(sys.modules, "pycuda.driver", PycudaDriver(gpu))
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", CudaBindings(gpu))
    monkeypatch.setattr(tensorrt_rtx, "Runtime", lambda logger: Runtime(gpu, folder))
    with_cuda = SimpleNamespace(**vars(onnxruntime))
    with_cuda.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with_cuda.preload_dlls = lambda: None
    with_cuda.InferenceSession = lambda path, options, providers, **_: InferenceSession(gpu, path, providers)
    with_cuda.OrtValue = SimpleNamespace(
        ortvalue_from_shape_and_type=lambda shape, dtype, place, device: OrtValue(gpu, shape, dtype)
    )
    monkeypatch.setitem(sys.modules, "onnxruntime", with_cuda)
    return gpu
