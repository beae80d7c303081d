"""CLIP's attention pool over RoIAligned regions, without ever forming a region's features.

RoIAlign is a weighted sum of cells, and the pool's key and value projections are linear. So the map is
projected once, and a region's 50 tokens exist only as weights over its N cells and the 50 position embeddings.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LOGIT_SCALE = 100.0  # CLIP's logit for a cosine of 1
_SHIFT = 20.0  # logits reach 100 at most, and exp(100 - 20) fits in fp32
_BINS = 7
_TOKENS = _BINS**2 + 1


class CellProjection(nn.Module):
    """The part that all regions share: layer4's map -> its cells, their keys and their values, each (N, 2048)."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        width = pool.k_proj.in_features
        self.keys, self.values = (nn.Conv2d(width, width, 1, bias=False) for _ in range(2))
        self.keys.weight = nn.Parameter(pool.k_proj.weight[..., None, None].clone(), False)
        self.values.weight = nn.Parameter(pool.v_proj.weight[..., None, None].clone(), False)

    def forward(self, feature: Tensor) -> tuple[Tensor, ...]:
        # Convolutions work channels-last, so this order of steps moves no memory.
        return tuple(
            each.permute(0, 2, 3, 1).flatten(0, 2) for each in (feature, self.keys(feature), self.values(feature))
        )


def _bin_weights(low: Tensor, high: Tensor, cells: int) -> Tensor:
    """RoIAlign's weights along one axis, (R, 7, cells), for two samples a bin and edges from 0 to 1."""
    steps = (torch.arange(2 * _BINS, device=low.device) + 0.5) / (2 * _BINS)
    samples = ((low + (high - low) * steps) * cells - 0.5).clamp(0, cells - 1)
    weights = (1 - (samples[..., None] - torch.arange(cells, device=low.device)).abs()).relu()
    return weights.unflatten(1, (_BINS, 2)).mean(2)


class RegionHead(nn.Module):
    """CellProjection's outputs and boxes (R, 4; 0 to 1) -> unit embeddings (R, 1024).

    Also returns the regions' logits (R, B) against `background_words` (1024, B).
    """

    position: Tensor
    position_keys: Tensor
    position_values: Tensor

    def __init__(self, pool: Any, columns: int, rows: int) -> None:
        super().__init__()
        self.columns, self.rows, self.heads = columns, rows, pool.num_heads
        self.query, self.out = pool.q_proj, pool.c_proj
        self.register_buffer("position", pool.positional_embedding[0] @ pool.q_proj.weight.T)
        self.register_buffer("position_keys", pool.k_proj(pool.positional_embedding))
        self.register_buffer("position_values", pool.v_proj(pool.positional_embedding))

    def forward(
        self, cells: Tensor, keys: Tensor, values: Tensor, boxes: Tensor, background_words: Tensor
    ) -> tuple[Tensor, Tensor]:
        x1, y1, x2, y2 = boxes.chunk(4, 1)
        across, down = _bin_weights(x1, x2, self.columns), _bin_weights(y1, y2, self.rows)
        # Token 0 is the mean of the bins, so it too is a row of weights times a column of weights.
        across = torch.cat([across.mean(1, True), across.repeat(1, _BINS, 1)], 1)
        down = torch.cat([down.mean(1, True), down[:, :, None].expand(-1, -1, _BINS, -1).flatten(1, 2)], 1)
        weights = (down[..., None] * across[:, :, None]).flatten(2)
        identity = torch.eye(_TOKENS, device=boxes.device).expand(len(boxes), -1, -1)
        tokens = torch.cat([weights, identity], 2)  # (R, 50, N + 50)
        heads, width = self.heads, keys.shape[1] // self.heads
        keys, values = (
            torch.cat(pair).unflatten(1, (heads, width)).transpose(0, 1)  # (heads, N + 50, 64)
            for pair in ((keys, self.position_keys), (values, self.position_values))
        )
        query = (self.query(weights[:, 0] @ cells) + self.position) * width**-0.5
        per_cell = (query.unflatten(1, (heads, width)).transpose(0, 1) @ keys.transpose(1, 2)).transpose(0, 1)
        attention = (per_cell @ tokens.transpose(1, 2)).softmax(-1)
        pooled = (attention @ tokens).transpose(0, 1) @ values
        embeddings = functional.normalize(self.out(pooled.transpose(0, 1).flatten(1)).float(), dim=1)
        return embeddings, (LOGIT_SCALE * embeddings) @ background_words


class Match(nn.Module):
    """Scores R regions against one chunk of C classes.

    `words` (1024, C) holds the classes' embeddings, and `rivals` (B, C) is 1 where a background word competes
    with a class. Returns (2, R, C): each class's logit, and the log-sum of its rivals' logits.
    """

    def forward(self, embeddings: Tensor, background: Tensor, words: Tensor, rivals: Tensor) -> Tensor:
        against = ((background - _SHIFT).exp() @ rivals).clamp(min=1e-30).log() + _SHIFT
        return torch.stack([(LOGIT_SCALE * embeddings) @ words, against])
