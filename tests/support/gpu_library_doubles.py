"""Stand-ins for TensorRT and ONNX Runtime's CUDA provider, which compute real ONNX graphs on a `gpu_doubles.Gpu`."""

import hashlib
import json
import threading
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
from cachetools import LRUCache

from runtime.backends.libraries import import_onnxruntime
from runtime.bundle import Port

onnxruntime = import_onnxruntime()
_answers, _answers_lock = LRUCache(128), threading.Lock()


@cache
def _session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _ports(values):
    kinds = {"tensor(float)": "float32", "tensor(double)": "float64"}
    return {each.name: Port(tuple(each.shape), kinds.get(each.type, each.type[7:-1])) for each in values}


def _compute(gpu, path, inputs):
    """A graph's outputs by name. They are remembered, since every lane warms up on the same inputs."""
    gpu.ran[path.stem] += 1
    session = _session(path.resolve())
    key = path.resolve(), *(hashlib.sha1(inputs[name]).digest() for name in sorted(inputs))
    with _answers_lock:
        if key not in _answers:
            _answers[key] = session.run(None, inputs)
        return dict(zip(_ports(session.get_outputs()), gpu.spoil(_answers[key]), strict=True))


class IExecutionContext:
    def __init__(self, gpu, path, scratch_size):
        session = _session(path.resolve())
        self._gpu, self._path, self._scratch_size, self._addresses = gpu, path, scratch_size, {}
        self._inputs, self._outputs = _ports(session.get_inputs()), _ports(session.get_outputs())

    def set_device_memory(self, address, size):
        assert size >= self._scratch_size
        self._scratch = address, [size], np.uint8

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0 and name in self._inputs | self._outputs

    def execute_async_v3(self, handle):
        gpu, addresses, scratch = self._gpu, dict(self._addresses), self._scratch
        gpu.use("enqueue")

        def compute():
            gpu.array(*scratch).fill(0xFF)
            inputs = {name: gpu.array(addresses[name], *port) for name, port in self._inputs.items()}
            for name, result in _compute(gpu, self._path, inputs).items():
                np.copyto(gpu.array(addresses[name], *self._outputs[name]), result)

        return gpu.streams[handle].enqueue(compute)


class IRuntimeCache:
    _kernels = b""

    def deserialize(self, content):
        self._kernels = content if content.startswith(b"kernels") else b""
        return bool(self._kernels)

    def serialize(self):
        return memoryview(self._kernels)


class IRuntimeConfig:
    _cache = _strategy = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, runtime_cache):
        self._cache = runtime_cache
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class ICudaEngine:
    def __init__(self, gpu, path):
        self._gpu, self._path = gpu, path

    @property
    def device_memory_size_v2(self):
        return self._path.stat().st_size | 1  # it differs from graph to graph, and no tensor has an odd size

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, setting):
        self._gpu.use("allocate")
        config = setting if isinstance(setting, IRuntimeConfig) else SimpleNamespace(_cache=None, _strategy=setting)
        assert config._strategy.name == "USER_MANAGED"
        if not (config._cache and config._cache._kernels):
            self._gpu.calls["compile kernels"] += 1
            if config._cache:
                config._cache._kernels = b"kernels of " + self._path.name.encode()
        return IExecutionContext(self._gpu, self._path, self.device_memory_size_v2)


class Runtime:
    """Finds the graph of a real TensorRT-RTX engine by comparing it with the bundle's files."""

    def __init__(self, gpu, folder):
        self._gpu, self._folder = gpu, folder

    def deserialize_cuda_engine(self, content):
        self._gpu.use("load")
        if self._gpu.fault == "load":
            return None
        if self._folder is None:
            path, *made_on = json.loads(content)
            return ICudaEngine(self._gpu, Path(path)) if made_on == [self._gpu.name, self._gpu.contexts[-1]] else None
        for file in (each for part in self._folder.iterdir() for each in part.glob("*.engine")):
            if file.stat().st_size == len(content) and file.read_bytes() == content:
                return ICudaEngine(self._gpu, file.with_name(file.name.partition(".")[0] + ".onnx"))
        return None


def tensorrt(gpu, version):
    """TensorRT proper. Its builder needs a GPU, and its engines load only on the one that they were made on."""
    import tensorrt_rtx

    def create_network(flags):
        assert flags == 1 << int(tensorrt_rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return []

    def builder(logger):
        gpu.use("build")
        return SimpleNamespace(
            create_network=create_network,
            create_builder_config=lambda: SimpleNamespace(clear_flag=lambda flag: None),
            build_serialized_network=lambda network, _: json.dumps([*network, gpu.name, gpu.contexts[-1]]).encode(),
        )

    library = ModuleType("tensorrt")
    for name in ("Logger", "BuilderFlag", "NetworkDefinitionCreationFlag", "ExecutionContextAllocationStrategy"):
        setattr(library, name, getattr(tensorrt_rtx, name))
    library.__version__, library.Builder, library.Runtime = version, builder, lambda logger: Runtime(gpu, None)
    library.OnnxParser = lambda network, _: SimpleNamespace(parse_from_file=lambda path: not network.append(path))
    return library


class OrtValue:
    def __init__(self, gpu, shape, dtype, device):
        gpu.calls["allocate"] += 1
        self._gpu, self._address = gpu, gpu.allocate(Port(shape, dtype).nbytes, device)
        self._array = gpu.array(self._address, shape, dtype)

    def __del__(self):
        del self._gpu.memory[self._address]

    def data_ptr(self):
        return self._address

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
    """Like the real one, it captures a graph id's first run, and replays it on those buffers and that thread."""

    def __init__(self, gpu, path, providers):
        ((self._provider, settings),) = providers
        gpu.devices.append(settings["device_id"])
        self._gpu, self._path, self._captured = gpu, path, {}
        self._captures, self._spoiled = settings["enable_cuda_graph"], False
        if self._captures and (gpu.fault == "cpu nodes" or b"QuantizeLinear" in path.read_bytes()):
            raise RuntimeError("This session cannot use the graph capture feature: some nodes are on the CPU")

    def get_providers(self):
        return ["CPUExecutionProvider" if self._gpu.fault == "libraries" else self._provider]

    def io_binding(self):
        return IOBinding()

    def run_with_iobinding(self, binding, options):
        gpu, key = self._gpu, options.get_run_config_entry("gpu_graph_id")
        if self._captures and key != "-1":
            gpu.calls["replay" if key in self._captured else "capture"] += 1
            self._spoiled |= key not in self._captured and gpu.fault == "capture"
            binding, thread = self._captured.setdefault(key, (binding, threading.get_ident()))
            assert thread == threading.get_ident()
        else:
            gpu.calls["enqueue"] += 1
        if gpu.fault == "launch" or self._spoiled:
            raise RuntimeError("CUDA failure")
        for name, result in _compute(gpu, self._path, binding._inputs).items():
            np.copyto(binding._outputs[name], result)


def onnxruntime_gpu(gpu):
    library = SimpleNamespace(**vars(onnxruntime))
    library.__version__, library.cuda_version = "1.32.0", "13.0"
    library.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    library.preload_dlls = lambda: None
    library.InferenceSession = lambda path, options, providers, **_: (
        onnxruntime.InferenceSession(path, options, providers)
        if providers == ["CPUExecutionProvider"]
        else InferenceSession(gpu, path, providers)
    )
    library.OrtValue = SimpleNamespace(
        ortvalue_from_shape_and_type=lambda shape, dtype, place, device: OrtValue(gpu, shape, dtype, device)
    )
    return library
