"""A backend for a GPU that has PyTorch and pycuda but no TensorRT.

It runs the export's modules in FP16 on the runtime's own buffers, streams and CUDA graphs. Its figures are
those of PyTorch's kernels, never TensorRT's.
"""

from contextlib import AbstractContextManager
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from export.graphs import describe
from export.options import BuildOptions
from export.parts import part_source
from runtime.backends.cuda_buffers import CudaBackend, CudaLane, Launch
from runtime.bundle import Bundle, Part, Port, checksum


class TorchBackend(CudaBackend):
    name = "pytorch"
    modules: ClassVar[dict[str, nn.Module]]
    compiled: ClassVar[tuple[str, ...]] = ()  # the graphs that torch.compile fuses first

    def _load(self, graph: str) -> Any:
        module = deepcopy(self.modules[graph]).cuda(self.device)  # the export keeps its models for reuse
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and self.bundle.graph(graph).precision == "fp16":
                layer.half().to(memory_format=torch.channels_last)
        torch.cuda.synchronize(self.device)
        return torch.compile(module, dynamic=False) if graph in self.compiled else module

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
    compiled = ("rpn_landscape", "regions_landscape", "match")


@torch.no_grad()
def torch_bundle(folder: Path, options: BuildOptions, base: type[TorchBackend] = TorchBackend) -> type[TorchBackend]:
    """Write a `fast` bundle that has probes but no graph files. Returns the backend that runs it."""
    bundle, modules = Bundle(folder, "cuda", {}), {}
    for name in ("text", "rpn"):
        spec = part_source(name, options).make(bundle)
        (folder / name).mkdir()
        for file, content in spec.files.items():
            (folder / name / file).write_bytes(content)
        graphs = {each.name: describe(each, folder / name, each.gpu) for each in spec.graphs}
        modules |= {each.name: each.module for each in spec.graphs}
        checksums = {file.name: checksum(file) for file in (folder / name).iterdir()}
        bundle.parts[name] = Part(name, name, options.clip, "", spec.info, graphs, checksums, {})
    bundle.save()
    return type("Runner", (base,), {"modules": modules})
