"""Small pieces that several export forms share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights

from runtime.bundle.shapes import REGIONS


class Normalize(nn.Module):
    """uint8 pixels (H, W, 3) or (B, H, W, 3) -> standardised floats (B, 3, H, W)."""

    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("gain", 1 / (255 * torch.tensor(std)))
        self.register_buffer("offset", -torch.tensor(mean) / torch.tensor(std))

    def forward(self, pixels: Tensor) -> Tensor:
        # TensorRT takes uint8 only as the input of a cast, so the cast comes first.
        rows, width = pixels.to(self.gain.dtype).flatten(-2), pixels.shape[-2]
        # Whole rows vectorize well, and a convolution reads them channels-last without a copy.
        scaled = rows * self.gain.repeat(width) + self.offset.repeat(width)
        return scaled.view(-1, *pixels.shape[-3:]).permute(0, 3, 1, 2)


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each batch norm, frozen ones too, into the convolution that is registered just before it."""
    for parent in list(network.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for (_, conv), (name, norm) in pairwise(children):
            if type(conv) is nn.Conv2d and type(norm).__name__.endswith("BatchNorm2d"):
                statistics = norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5)
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                setattr(parent, name, nn.Identity())
        for name, child in children:
            if isinstance(child, nn.AvgPool2d) and child.kernel_size == 1:
                setattr(parent, name, nn.Identity())


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """IoU of boxes (..., 4), x1 y1 x2 y2, that broadcast against each other."""
    ax1, ay1, ax2, ay2 = first.unbind(-1)
    bx1, by1, bx2, by2 = second.unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).relu()
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).relu()
    shared = width * height
    return shared / ((ax2 - ax1) * (ay2 - ay1) + ((bx2 - bx1) * (by2 - by1) + 1e-9) - shared)


def pick(rows: Tensor, index: Tensor) -> Tensor:
    """Rows `index` (B, K) of `rows` (B, N, C), as (B, K, C)."""
    if len(rows) == 1:  # a plain Gather in the graph, which is much faster than GatherElements
        return rows[0].index_select(0, index[0])[None]
    return rows.take_along_dim(index[..., None], 1)


def distinct_best(boxes: Tensor, scores: Tensor, count: int, overlap: float) -> Tensor:
    """Fixed-size NMS: indices (B, count) of the best boxes that no better box overlaps too much.

    `boxes` (B, N, 4) must be sorted by `scores` (B, N; 0 to 1), best first. When too few boxes
    are distinct, suppressed ones fill the end.
    """
    total = boxes.shape[1]
    better = torch.ones(total, total, device=boxes.device).tril(-1)
    worst = (overlaps(boxes[:, :, None], boxes[:, None]) * better).amax(-1)
    return (scores - (worst > overlap).float()).topk(count).indices


def shift_boxes(boxes: Tensor, shifts: Tensor) -> Tensor:
    """Move each edge of `boxes` (..., 4) by `shifts` (..., 4), given in box widths and heights."""
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes + shifts * torch.cat([size, size], -1)


def to_unit(boxes: Tensor, pixels: Tensor) -> Tensor:
    """Boxes (N, 4) in the pixels of an image (H, W, 3) -> from 0 to 1, clipped to the image."""
    height, width = pixels.shape[:2]
    sides = torch.stack([boxes.new_full((), side) for side in (width, height, width, height)])
    return (boxes / sides).clamp(0, 1)


def source_rows(boxes: Tensor, objectness: Tensor, known: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bring a source's outputs to exactly REGIONS rows: keep those highest in `order`, or add empty boxes."""
    if len(boxes) > REGIONS:
        best = order.topk(REGIONS).indices
        return boxes.index_select(0, best), objectness.index_select(0, best), known.index_select(0, best)
    missing = (0, 0, 0, REGIONS - len(boxes))
    return functional.pad(boxes, missing), functional.pad(objectness, missing), functional.pad(known, missing)
