"""Finds the neurons of the image tower's MLPs whose loss changes its answers least."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_MULTIPLE = 64  # matrix kernels work in blocks of this many neurons
_BOX_WORTH = 60  # logits, for an edge that moves across the checkpoint's whole square


class Neurons(NamedTuple):
    kept: Tensor  # their numbers, in order
    bias: Tensor  # the mean output of the others, which the MLP's bias takes over


def measure_neurons(
    network: nn.Module, layers: Sequence[nn.Module], batches: Iterable[tuple[Tensor, Tensor]], words: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and the Fisher information (L, N) of each input of the `layers`, for the scores and the boxes."""
    seen: list[Tensor] = []
    hooks = [each.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])) for each in layers]
    means, worths = [], []
    for batch in batches:
        boxes, embeddings, biases = network(*batch)
        logits = embeddings @ words.T + biases
        odds = (logits.detach() + 1.5).sigmoid()  # faint objects count too
        spreads = (odds * (1 - odds)).sqrt(), _BOX_WORTH * odds.amax(-1, keepdim=True).sqrt()
        noise = [spread * torch.randn_like(each) for each, spread in zip((logits, boxes), spreads, strict=True)]
        gradients = torch.autograd.grad((logits, boxes), seen, noise)
        means.append(torch.stack([each.detach().float().mean((0, 1)) for each in seen]))
        centres = torch.stack(means).mean(0)
        changes = ((each.detach() - centre) * own for each, centre, own in zip(seen, centres, gradients, strict=True))
        worths.append(torch.stack([each.square().sum((0, 1)) for each in changes]))
        seen.clear()
    for hook in hooks:
        hook.remove()
    return torch.stack(means).mean(0).cpu(), torch.stack(worths).mean(0).cpu()


def choose_neurons(weights: Sequence[Tensor], means: Tensor, worths: Tensor, share: float) -> list[Neurons]:
    """Leaves out about `share` of all neurons. `weights` are those of each MLP's second layer."""
    counts = (worths >= worths.quantile(share)).sum(1)
    counts = ((counts / _MULTIPLE).round().clamp(min=1) * _MULTIPLE).int()
    chosen = []
    for weight, mean, worth, count in zip(weights, means, worths, counts, strict=True):
        order = worth.argsort(descending=True)
        chosen.append(Neurons(order[:count].sort().values, weight[:, order[count:]] @ mean[order[count:]]))
    return chosen
