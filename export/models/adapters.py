"""Adapters: a small file of changes to the open detector's image tower, which the build merges into its weights.

For a parameter or buffer NAME of `OwlImage`, the file holds its difference as NAME, or a low-rank one as NAME.up times
NAME.down. `blocks.N.kept` lists the neurons that remain in that block's MLP, and the differences are to what remains.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def keep_neurons(mlp: Any, kept: Tensor) -> None:
    first, second = mlp.fc1, mlp.fc2
    first.weight, first.bias = nn.Parameter(first.weight[kept], False), nn.Parameter(first.bias[kept], False)
    second.weight = nn.Parameter(second.weight[:, kept], False)
    first.out_features = second.in_features = len(kept)


def merge(image: Any, adapters: Mapping[str, Tensor]) -> None:
    """Change an `OwlImage` in place."""
    for number, mlp in enumerate(image.mlps):
        keep_neurons(mlp, adapters[f"blocks.{number}.kept"].long())
    for name, tensor in image.state_dict().items():
        if name in adapters:
            tensor += adapters[name]
        elif f"{name}.up" in adapters:
            tensor += adapters[f"{name}.up"].float() @ adapters[f"{name}.down"].float()
