"""The CPU backends: ONNX Runtime, and OpenVINO, which is faster where it is available."""

import os
from abc import abstractmethod
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from runtime.backends.contract import Backend, Lane, Program
from runtime.backends.libraries import cpu_features, cpu_name, import_onnxruntime, import_openvino
from runtime.bundle import Bundle, digest
from runtime.bundle.probe import Arrays
from runtime.cache import cache_folder
from runtime.media.picture import Pixels

Call = Callable[[Arrays], Sequence[np.ndarray]]  # inputs by port -> new arrays, in the order of the outputs


def compiled_folder(part_folder: str) -> Path:
    """Where OpenVINO keeps a part's compiled graphs."""
    return cache_folder() / "openvino" / part_folder


def _machine(library: str) -> str:
    return f"{library}, {cpu_name()} ({digest(sorted(cpu_features()))[:6]})"


def _allowed_cores() -> int:
    """The cores that this process is confined to, which ONNX Runtime would not respect, or 0 for all."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if allowed == os.cpu_count() else allowed


class HostLane(Lane):
    """Tensors are NumPy arrays, passed from one graph to the next."""

    backend: "HostBackend"

    def __init__(self, backend: "HostBackend") -> None:
        super().__init__(backend)
        self._tensors: Arrays = {}
        self._calls: dict[str, Call] = {}

    def _store(self, name: str, array: np.ndarray) -> None:
        self._tensors[name] = array

    def _prepare(self, program: Program) -> list[tuple[Call, dict[str, str], list[str]]]:
        steps = []
        for step in program.plan.steps:
            graph = self.backend.bundle.graph(step.graph)
            if step.graph not in self._calls:
                self._calls[step.graph] = self.backend.caller(step.graph)
            reads = {port: step.tensor(port) for port in graph.inputs}
            steps.append((self._calls[step.graph], reads, [step.tensor(port) for port in graph.outputs]))
        return steps

    def _execute(self, program: Program, inputs: tuple[Pixels, ...]) -> list[np.ndarray]:
        plan = program.plan
        private = dict(zip(plan.inputs, map(np.ascontiguousarray, inputs), strict=True))
        visible = ChainMap(private, self._tensors)
        for call, reads, writes in program.state:
            results = call({port: visible[tensor] for port, tensor in reads.items()})
            for tensor, result in zip(writes, results, strict=True):
                (private if tensor in plan.outputs else self._tensors)[tensor] = result
        return [private[name] for name in plan.outputs]


class HostBackend(Backend):
    def _new_lane(self) -> Lane:
        return HostLane(self)

    @abstractmethod
    def caller(self, graph: str) -> Call:
        """A function that runs `graph`, for one lane's use."""


class OnnxRuntimeBackend(HostBackend):
    name = "cpu"

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0) -> None:
        super().__init__(bundle, device, threads)
        self._ort = import_onnxruntime()
        self.machine = _machine(f"ONNX Runtime {self._ort.__version__}")

    def _load(self, graph: str) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = self.threads or _allowed_cores()
        # Each session has its own threads, which must not spin while the next graph runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # MatMulAddFusion turns a ViT's INT8 products into a Gemm with a float bias, which then runs in fp32.
        path, providers = self.bundle.graph_file(graph), ["CPUExecutionProvider"]
        return self._ort.InferenceSession(path, options, providers, disabled_optimizers=["MatMulAddFusion"])

    def caller(self, graph: str) -> Call:
        session, outputs = self.model(graph), list(self.bundle.graph(graph).outputs)
        return lambda inputs: session.run(outputs, inputs)


class OpenVinoBackend(HostBackend):
    name = "openvino"

    def __init__(self, bundle: Bundle, device: int = 0, threads: int = 0) -> None:
        super().__init__(bundle, device, threads)
        library = import_openvino()
        self._core = library.Core()
        self.machine = _machine(f"OpenVINO {library.__version__.split('-')[0]}")

    def _load(self, graph: str) -> Any:
        bf16 = self.bundle.graph(graph).precision.endswith("bf16") and "avx512bf16" in cpu_features()
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
            "INFERENCE_NUM_THREADS": self.threads,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "ENABLE_CPU_PINNING": False,  # the cores belong to the host program
        }
        with suppress(OSError):
            compiled = compiled_folder(self.bundle.part_of(graph).folder)
            compiled.mkdir(parents=True, exist_ok=True)
            settings["CACHE_DIR"] = str(compiled)
        return self._core.compile_model(self.bundle.graph_file(graph), "CPU", settings)

    def caller(self, graph: str) -> Call:
        request = self.model(graph).create_infer_request()
        return lambda inputs: request.infer(inputs, share_inputs=True).to_tuple()
