"""The twin of a graph that takes a frame: it takes several, each at ports of its own."""

from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor, nn

from export.spec import GraphSpec, sample_photos
from runtime.backends.batching import in_slot, twin
from runtime.bundle import Graph


class Batched(nn.Module):
    """Takes the first frame's inputs, then the second's and so on, and returns their outputs in the same way."""

    def __init__(self, module: nn.Module, frames: int) -> None:
        super().__init__()
        self.batched, self.frames = module, frames

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # All that TensorRT can do with uint8 is to cast it.
        widened = [each.float() if each.dtype == torch.uint8 else each for each in inputs]
        count = len(inputs) // self.frames
        results = torch.vmap(self.batched)(*(torch.stack(widened[port::count]) for port in range(count)))
        results = [results] if isinstance(results, Tensor) else results
        return tuple(each[slot] for slot in range(self.frames) for each in results)


def takes_a_frame(graph: Graph) -> bool:
    return next(iter(graph.inputs)) in ("pixels", "patches")


def batch_spec(spec: GraphSpec, frames: int) -> GraphSpec:
    def feed(first: Image.Image) -> dict[str, Tensor]:
        photos = [first, *sample_photos()[1:]]  # so that the probe notices if slots are mixed up
        fed = [spec.feed(photos[slot % len(photos)]) for slot in range(frames)]
        return {in_slot(name, slot): each.clone() for slot in range(frames) for name, each in fed[slot].items()}

    def slots(names: tuple[str, ...]) -> list[tuple[str, ...]]:
        return [tuple(in_slot(name, slot) for name in names) for slot in range(frames)]

    return replace(
        spec,
        name=twin(spec.name),
        module=Batched(spec.module, frames).eval(),
        feed=feed,
        outputs=sum(slots(spec.outputs), ()),
        ranked=tuple(each for group in spec.ranked for each in slots(group)),
        family=spec.family or spec.name,
    )
