"""What the head's two stages are taught. Every tensor has a fixed shape, so a GPU never waits for the host."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from export.models.layers import overlaps, pick, shift_boxes
from export.models.rpn import BINS, Dense, Refined, decode
from export.training.views import IGNORED

_CELLS_PER_OBJECT = 10


def _quality_focal(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy against a soft target, turned down where the prediction is already close."""
    loss = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return loss * (logits.sigmoid() - target).square()


def _reach(points: Tensor, boxes: Tensor) -> Tensor:
    """Distances (..., 4) from points (..., 2) to the left, top, right and bottom edge; negative outside."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def _assign(dense: Dense, predicted: Tensor, boxes: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give each object the cells inside it that already predict it best.

    Returns each cell's object (B, N), its target objectness (B, N), and whether it is taught (B, N).
    """
    inside = _reach(dense.cells[:, :2], boxes[:, :, None]).amin(-1) > -2
    iou = overlaps(boxes[:, :, None], predicted[:, None]) * (inside & (class_ids >= 0)[..., None])
    merit = dense.logits.sigmoid().sqrt()[:, None] * iou**6
    chosen = merit >= merit.topk(_CELLS_PER_OBJECT).values[..., -1:].clamp(min=1e-30)
    owner = (iou * chosen).argmax(1)
    chosen &= owner[:, None] == torch.arange(boxes.shape[1], device=owner.device)[:, None]
    merit = merit * chosen
    target = (merit / (merit.amax(2, True) + 1e-30) * (iou * chosen).amax(2, True)).amax(1)
    return owner, target, (target > 0) | ~(inside & (class_ids == IGNORED)[..., None]).any(1)


def dense_loss(dense: Dense, class_logits: Tensor, boxes: Tensor, class_ids: Tensor) -> Tensor:
    """The first stage's loss. `class_logits` (B, N, classes) come from a layer that only training has."""
    predicted = decode(dense.edges, dense.cells)
    with torch.no_grad():
        owner, target, taught = _assign(dense, predicted, boxes, class_ids)
        wanted = pick(boxes, owner)
        steps = (_reach(dense.cells[:, :2], wanted) / dense.cells[:, 2:]).clamp(0, BINS - 1)
        spread = (1 - (steps[..., None] - torch.arange(BINS, device=steps.device)).abs()).relu()
    objectness = functional.binary_cross_entropy_with_logits(dense.logits, target, taught.float(), reduction="sum")
    edges = -(dense.edges.unflatten(-1, (4, BINS)).log_softmax(-1) * spread).sum(-1).mean(-1)
    box = generalized_box_iou_loss(predicted, wanted)
    naming = functional.cross_entropy(
        class_logits.flatten(0, 1),
        class_ids.gather(1, owner).clamp(min=0).flatten(),
        reduction="none",
        label_smoothing=0.1,
    ).view_as(target)
    return (objectness + ((5 * box + edges + 0.5 * naming) * target).sum()) / target.sum().clamp(min=1)


def with_near_misses(proposals: Tensor, boxes: Tensor, class_ids: Tensor, count: int = 48) -> Tensor:
    """Append `count` disturbed true boxes: on its own training images the first stage errs too little."""
    chosen = pick(boxes, torch.multinomial((class_ids >= 0) + 1e-9, count, replacement=True))
    return torch.cat([proposals, shift_boxes(chosen, 0.14 * torch.randn_like(chosen).clamp(-2.5, 2.5))], 1)


def refined_loss(refined: Refined, proposals: Tensor, boxes: Tensor, class_ids: Tensor) -> Tensor:
    """The second stage's loss on `proposals` (B, R, 4)."""
    with torch.no_grad():
        before, owner = (overlaps(proposals[:, :, None], boxes[:, None]) * (class_ids >= 0)[:, None]).max(2)
        wanted = pick(boxes, owner)
        after = overlaps(refined.boxes, wanted).clamp(0, 1)
        positive, near = before > 0.5, before > 0.3
        centres = (proposals[..., :2] + proposals[..., 2:]) / 2
        inside = _reach(centres[:, :, None], boxes[:, None]).amin(-1) > 0
        taught = near | ~(inside & (class_ids == IGNORED)[:, None]).any(2)
        target = after * positive
        classes = torch.arange(refined.known.shape[-1], device=owner.device)
        known_target = (class_ids.gather(1, owner)[..., None] == classes) * target[..., None]
    scores = _quality_focal(refined.objectness, target) + _quality_focal(refined.known, known_target).sum(-1)
    fit = functional.binary_cross_entropy_with_logits(refined.fit, after, reduction="none")
    box = generalized_box_iou_loss(refined.boxes, wanted)
    total = 3 * (scores * taught).sum() + 3 * (fit * near).sum() + 5 * (box * (before > 0.4)).sum()
    return total / positive.sum().clamp(min=1)
