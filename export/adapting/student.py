"""The open detector's image tower with adapters that learn."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from export.adapting.pruning import Neurons, choose_neurons, measure_neurons
from export.adapting.views import Views
from export.models.adapters import keep_neurons
from export.models.owl import OwlImage, load_image_tower
from runtime.backends.libraries import cpu_features
from runtime.pipeline.patches import Patches

_RANK = 32
_FROZEN = 1 / 3  # the share of the blocks, from the first, that need no gradients
_PRUNING_BATCHES = 64
_GAIN = 2  # of the product of the two factors


class _LowRank(nn.Module):
    """A linear layer whose weights are frozen, but for a low-rank difference."""

    weight: Tensor

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape
        self.register_buffer("weight", layer.weight.to(dtype), persistent=False)
        self.bias = layer.bias
        self.down = nn.Parameter(torch.randn(_RANK, inputs) / (3 * inputs) ** 0.5)
        self.up = nn.Parameter(torch.zeros(outputs, _RANK))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).to(self.weight.dtype)
        outputs = functional.linear(rows, self.weight, self.bias)
        outputs.addmm_(rows @ self.down.T, self.up.T.to(outputs.dtype), alpha=_GAIN)
        return outputs.unflatten(0, inputs.shape[:-1])


class Student(nn.Module):
    """The later blocks' matrices learn at a low rank. Their norms and biases, and the heads, learn in full."""

    def __init__(self, plain: OwlImage, neurons: Sequence[Neurons], dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self._kept = dtype, [each.kept for each in neurons]
        self.image = image = copy.deepcopy(plain)
        for mlp, own in zip(image.mlps, neurons, strict=True):
            keep_neurons(mlp, own.kept)
        self._start = {name: each.clone() for name, each in image.state_dict().items() if _in_full(name, each)}
        for mlp, own in zip(image.mlps, neurons, strict=True):
            mlp.fc2.bias.data += own.bias
        first = round(_FROZEN * len(image.blocks))
        for layer in image.blocks[:first].modules():
            if isinstance(layer, nn.Linear):
                layer.weight.data = layer.weight.to(dtype)
        for block in image.blocks[first:]:
            for owner, name in ((block, "qkv"), (block, "out"), (block.mlp, "fc1"), (block.mlp, "fc2")):
                setattr(owner, name, _LowRank(getattr(owner, name), dtype))
        for module in (image.blocks[first:], image.last_norm, image.norm, image.box_head, image.class_head):
            module.requires_grad_(True)

    @property
    def device(self) -> torch.device:
        return self.image.anchors.device

    def forward(self, patches: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        patches, places = patches.to(self.device), places.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.image.predict(self.image.blocks(self.image.tokens(patches, places)), places)

    def adapters(self) -> dict[str, Tensor]:
        """What has been learnt, as `export.models.adapters` lays it out."""
        tensors = {name: (each.cpu() - start) * gain for name, each, start, gain in self._learnt()}
        return tensors | {f"blocks.{number}.kept": each.short() for number, each in enumerate(self._kept)}

    def go_on_from(self, adapters: Mapping[str, Tensor]) -> None:
        for name, each, start, gain in self._learnt():
            each.copy_(start + adapters[name].float() / gain)

    def _learnt(self) -> Iterator[tuple[str, Tensor, Tensor | float, float]]:
        """Each tensor that learns: its name in a file, itself, the value that stands for no change, and its gain."""
        for name, each in self.image.state_dict().items():
            layer, _, last = name.rpartition(".")
            if last in ("up", "down"):
                yield f"{layer}.weight.{last}", each, 0, _GAIN if last == "up" else 1
            elif name in self._start:
                yield name, each, self._start[name], 1


def new_student(
    folder: Path, adapters: Mapping[str, Tensor] | None, prune: float, views: Views, count: int, words: Tensor
) -> Student:
    """The checkpoint with these `adapters`, or else less the share `prune` of its neurons that `views` need least."""
    plain = load_image_tower(folder)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" or "avx512bf16" in cpu_features() else torch.float32
    weights, nothing = [mlp.fc2.weight for mlp in plain.mlps], torch.zeros(())
    if adapters:
        student = Student(
            plain, [Neurons(adapters[f"blocks.{n}.kept"].long(), nothing) for n in range(len(weights))], dtype
        )
        student.go_on_from(adapters)
        return student.to(device)
    whole = Student(plain, [Neurons(torch.arange(each.shape[1]), nothing) for each in weights], dtype).to(device)
    whole.image.first_norm.requires_grad_(True)  # so that gradients reach every block
    batches = (
        stacked([views.view(4 * batch + n, count).patches for n in range(4)]) for batch in range(_PRUNING_BATCHES)
    )
    measured = measure_neurons(whole, [mlp.fc2 for mlp in whole.image.mlps], batches, words.to(device))
    return Student(plain, choose_neurons(weights, *measured, prune), dtype).to(device)


def stacked(cut: Sequence[Patches]) -> tuple[Tensor, Tensor]:
    """A batch for the student."""
    return torch.tensor(np.array([each.pixels for each in cut])), torch.tensor(np.array([each.places for each in cut]))


def _in_full(name: str, tensor: Tensor) -> bool:
    return tensor.ndim == 1 or "_head." in name
