"""The trained head over the frozen backbone: a dense first stage, and a second that looks at each box.

Boxes are x1 y1 x2 y2 in the input's pixels.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from export.models.layers import distinct_best, pick, shift_boxes
from export.records import HEAD_FILE

STRIDES = (8, 16, 32)
BINS = 16  # a box edge is a distribution over this many distances from its cell, in strides
WIDTH = 128
SAMPLES = 6  # the second stage reads a SAMPLES x SAMPLES grid of features for each box
CANDIDATES = 600  # cells that enter NMS
PROPOSALS = 300  # boxes that leave it


class Dense(NamedTuple):
    """The first stage's view of a batch with N cells over all levels."""

    logits: Tensor  # (B, N) objectness
    edges: Tensor  # (B, N, 4 * BINS) logits of the distances to the left, top, right and bottom edge
    cells: Tensor  # (N, 3) centre x, centre y and stride
    pyramid: list[Tensor]  # (B, WIDTH, h, w) for each stride


class Refined(NamedTuple):
    """The second stage's view of R boxes. All but `boxes` are logits."""

    boxes: Tensor  # (B, R, 4)
    objectness: Tensor  # (B, R) the IoU with a labelled object; background is taught as 0
    fit: Tensor  # (B, R) the IoU given that an object is there; background is never taught
    known: Tensor  # (B, R, classes)


def _conv(inputs: int, outputs: int = WIDTH, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def _grid(feature: Tensor) -> Tensor:
    """Centres (h * w, 2) of a map's cells as x, y, in cells."""
    rows, columns = (torch.arange(size, device=feature.device) + 0.5 for size in feature.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


class _Context(nn.Module):
    """Self-attention over the coarsest map, so that a cell sees the whole of a large object."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, feature: Tensor) -> Tensor:
        tokens = feature.flatten(2).transpose(1, 2)
        rates = torch.logspace(0, -1.5, tokens.shape[-1] // 4, device=feature.device)
        angles = (_grid(feature)[..., None] * rates).flatten(1)
        position = torch.cat([angles.sin(), angles.cos()], 1).to(tokens.dtype)
        mixed = self.mix(self.norm(tokens) + position).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        query, key, value = mixed.chunk(3, 1)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return (tokens + self.feed(tokens)).transpose(1, 2).reshape(feature.shape)


class RpnHead(nn.Module):
    """Proposes boxes, refines them, and scores them for the classes that it was trained on."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = list(classes)
        self.dropout = nn.Dropout2d(0.1)
        self.lateral = nn.ModuleList([_conv(512, kernel=1), _conv(1024, kernel=1), _conv(2048, 256, 1)])
        self.context = _Context(256)
        self.top = _conv(256, kernel=1)
        self.down = nn.ModuleList([_conv(WIDTH), nn.Sequential(_conv(WIDTH), _conv(WIDTH))])
        self.shrink = nn.ModuleList([_conv(WIDTH, stride=2) for _ in range(2)])
        self.up = nn.ModuleList([_conv(WIDTH), nn.Sequential(_conv(WIDTH), _conv(WIDTH))])
        self.towers = nn.ModuleList([_conv(WIDTH) for _ in STRIDES])
        self.dense = nn.ModuleList([nn.Conv2d(WIDTH, 1 + 4 * BINS, 1) for _ in STRIDES])
        self.pooled = nn.Sequential(nn.Linear(SAMPLES**2 * WIDTH, 320), nn.LayerNorm(320), nn.ReLU())
        self.shape = nn.Linear(2, 320)
        self.locate = nn.Sequential(nn.Linear(320, 256), nn.ReLU(), nn.Linear(256, 5))
        self.name = nn.Sequential(
            nn.Linear(320 + WIDTH, 384), nn.ReLU(), nn.Dropout(0.2), nn.Linear(384, 1 + len(classes))
        )
        with torch.no_grad():  # start from "no object anywhere", which is nearly right
            for layer in self.dense:
                layer.get_parameter("bias")[0] = -5
            self.name[-1].get_parameter("bias")[1:] = -6

    def forward(self, maps: Sequence[Tensor]) -> Dense:
        """Run the first stage on the backbone's three maps."""
        fine, middle, coarse = (layer(self.dropout(each)) for layer, each in zip(self.lateral, maps, strict=True))
        coarse = self.top(self.context(coarse))
        middle = self.down[1](middle + functional.interpolate(coarse, scale_factor=2.0))
        fine = self.down[0](fine + functional.interpolate(middle, scale_factor=2.0))
        middle = self.up[0](middle + self.shrink[0](fine))
        coarse = self.up[1](coarse + self.shrink[1](middle))
        pyramid = [fine, middle, coarse]
        outputs, cells = [], []
        for feature, stride, tower, dense in zip(pyramid, STRIDES, self.towers, self.dense, strict=True):
            outputs.append(dense(tower(feature)).permute(0, 2, 3, 1).flatten(1, 2))
            cells.append(functional.pad(_grid(feature), (0, 1), value=1.0) * stride)
        joined = torch.cat(outputs, 1).float()
        return Dense(joined[..., 0], joined[..., 1:], torch.cat(cells), pyramid)

    def propose(self, dense: Dense) -> tuple[Tensor, Tensor]:
        """The best distinct boxes (B, PROPOSALS, 4) and their objectness (B, PROPOSALS), best first."""
        logits, best = dense.logits.topk(min(CANDIDATES, dense.logits.shape[1]))
        cells = dense.cells.index_select(0, best.flatten()).view(*best.shape, 3)
        boxes, scores = decode(pick(dense.edges, best), cells), logits.sigmoid()
        kept = distinct_best(boxes, scores, PROPOSALS, overlap=0.7)
        return pick(boxes, kept), scores.gather(1, kept)

    def refine(self, pyramid: Sequence[Tensor], boxes: Tensor) -> Refined:
        """Run the second stage on `boxes` (B, R, 4)."""
        log_size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=2.0).log()
        samples = _sample(pyramid, boxes, log_size.sum(-1)).to(pyramid[0].dtype)
        hidden = self.pooled(samples.flatten(2)) + self.shape((log_size - 4).to(samples.dtype))
        located = self.locate(hidden).float()
        inside = samples.unflatten(2, (SAMPLES, SAMPLES))[:, :, 1:-1, 1:-1].flatten(2, 3).mean(2)
        named = self.name(torch.cat([hidden, inside], -1)).float()
        moved = shift_boxes(boxes, 0.1 * located[..., :4])
        return Refined(moved, named[..., 0], located[..., 4], named[..., 1:])

    def save(self, path: Path, record: dict[str, Any]) -> None:
        """Write half-precision weights, with `record` saying how they were trained."""
        HEAD_FILE.save(path, self.state_dict(), {"classes": self.classes, **record})

    @classmethod
    def load(cls, path: Path) -> "RpnHead":
        head = cls(HEAD_FILE.record(path)["classes"])
        head.load_state_dict(load_file(path))
        return head.eval().requires_grad_(False)


def decode(edges: Tensor, cells: Tensor) -> Tensor:
    """Edge logits (..., 4 * BINS) at `cells` (..., 3) -> boxes (..., 4)."""
    steps = torch.arange(BINS, device=edges.device)
    reach = (edges.unflatten(-1, (4, BINS)).softmax(-1) * steps).sum(-1) * cells[..., 2:]
    return torch.cat([cells[..., :2] - reach[..., :2], cells[..., :2] + reach[..., 2:]], -1)


def _sample(pyramid: Sequence[Tensor], boxes: Tensor, log_area: Tensor) -> Tensor:
    """Bilinear samples (B, R, SAMPLES^2, WIDTH) from edge to edge of each box, on the level for its size.

    The levels are laid out as one map, so that one GridSample serves all boxes.
    """
    height, width = pyramid[0].shape[2:]
    lower = torch.cat([pyramid[1], functional.pad(pyramid[2], (0, width // 4, 0, height // 4))], 3)
    atlas = torch.cat([pyramid[0], lower], 2)
    large, huge = ((log_area > limit).float()[..., None] for limit in (9.0, 11.0))  # sides of 90 and 245 px
    shrink = 1 - 0.5 * large - 0.25 * huge
    steps = torch.linspace(0, 1, SAMPLES, device=boxes.device)

    def axis(low: Tensor, high: Tensor, cells: int, origin: Tensor, total: int) -> Tensor:
        position = (low + (high - low) * steps) * (shrink / STRIDES[0])
        return (torch.minimum(position.clamp(min=0.5), cells * shrink - 0.5) + origin) * (2 / total) - 1

    x1, y1, x2, y2 = boxes.chunk(4, -1)
    x = axis(x1, x2, width, huge * (width // 2), atlas.shape[3])
    y = axis(y1, y2, height, large * height, atlas.shape[2])
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), -1).flatten(2, 3)
    return functional.grid_sample(atlas.float(), grid, align_corners=False).permute(0, 2, 3, 1)
