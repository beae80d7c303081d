"""A backend for a GPU that has PyTorch and pycuda but no TensorRT.

It runs the export's modules in FP16 on the runtime's own buffers, streams and CUDA graphs. Its figures are
those of PyTorch's kernels, never TensorRT's.
"""

from contextlib import AbstractContextManager
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from export.batches import takes_a_frame
from export.build import build
from export.graphs import GraphBuilder, describe
from export.spec import GraphSpec
from runtime.backends.cuda_buffers import CudaBackend, CudaLane, Launch
from runtime.bundle import Graph, Port


class TorchBackend(CudaBackend):
    name = "pytorch"
    modules: ClassVar[dict[str, nn.Module]]

    def _load(self, graph: str) -> Any:
        module = deepcopy(self.modules[graph]).cuda(self.device)  # the export keeps its models for reuse
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and self.bundle.graph(graph).precision == "fp16":
                layer.half().to(memory_format=torch.channels_last)
        torch.cuda.synchronize(self.device)
        return module

    def view(self, address: int, port: Port) -> Tensor:
        interface = {"shape": port.shape, "typestr": np.dtype(port.dtype).str, "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{self.device}")

    def on_stream(self, lane: CudaLane) -> AbstractContextManager:
        return torch.cuda.stream(torch.cuda.ExternalStream(lane.stream.handle, self.device))

    def bind(self, lane: CudaLane, graph: str, addresses: dict[str, int]) -> Launch:
        module, described = self.model(graph), self.bundle.graph(graph)
        inputs, outputs = (
            [self.view(addresses[name], port) for name, port in ports.items()]
            for ports in (described.inputs, described.outputs)
        )
        half = described.precision == "fp16" and inputs[0].is_cuda

        def launch() -> None:
            # PyTorch keeps a stream's freed blocks for that stream, so a replay finds its scratch memory unused.
            with self.on_stream(lane), torch.no_grad(), torch.autocast("cuda", enabled=half, cache_enabled=False):
                results = module(*inputs)
                for output, result in zip(outputs, [results] if len(outputs) == 1 else results, strict=True):
                    output.copy_(result)

        return launch


class CompiledBackend(TorchBackend):
    name = "torch.compile"

    def _load(self, graph: str) -> Any:
        module = super()._load(graph)
        return torch.compile(module, dynamic=False) if takes_a_frame(self.bundle.graph(graph)) else module


def torch_bundle(folder: Path, **options: Any) -> dict[str, nn.Module]:
    """Build a bundle that has probes but no graph files. Returns its graphs' modules, for `runner`."""
    modules = {}

    def described(builder: GraphBuilder, spec: GraphSpec, *_: Any) -> Graph:
        modules[spec.name] = spec.module
        return describe(spec, builder.folder, spec.gpu)

    with patch.object(GraphBuilder, "build", described):
        build(folder, target="cuda", masks=False, force=True, **options)
    return modules


def runner(base: type[TorchBackend], modules: dict[str, nn.Module]) -> type[TorchBackend]:
    return type("Runner", (base,), {"modules": modules})
