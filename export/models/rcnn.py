"""A torchvision Faster R-CNN or Mask R-CNN, as a source of known and background boxes.

The networks are the library's. Its NMS and RoIAlign have data-dependent shapes or need a TensorRT plugin, so
they are redone here at fixed sizes: a box that the library would drop stays, with a score of zero.
"""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import clip_boxes_to_image

from export.models.layers import Normalize, fold_batch_norms, overlaps, source_rows, to_unit
from export.spec import SOURCE_OUTPUTS, GraphSpec, PartSpec, canvases, feed_pixels
from runtime.bundle.settings import SourceSettings
from runtime.errors import InputError

RCNN_NAMES = models.list_models(models.detection, include=["fasterrcnn*", "maskrcnn*"])
RPN_NMS = 0.9  # the cooperative paper's, so that more boxes reach the background class
_PAIRS = 1000  # pairs of a proposal and a known class that enter NMS
_PAPER_BOXES = 300
_PAPER_OUTPUTS = tuple(f"paper_{name}" for name in SOURCE_OUTPUTS)
_NMS_ROUNDS = 16


def _survivors(boxes: Tensor, valid: Tensor, overlap: float, class_ids: Tensor | None = None) -> Tensor:
    """Greedy NMS on sorted boxes (N, 4): 1 for each survivor, else 0. `valid` (N,) is 0 for absent boxes.

    Each round settles one more link of every chain of overlaps, so only a longer chain can come out wrong.
    """
    beaten_by = (overlaps(boxes[:, None], boxes) > overlap).float() * torch.ones(2 * [len(boxes)]).tril(-1)
    if class_ids is not None:
        beaten_by = beaten_by * (class_ids[:, None] == class_ids).float()
    alive = valid = valid[:, None]
    for _ in range(_NMS_ROUNDS):
        alive = valid * (beaten_by @ alive < 0.5).float()
    return alive[:, 0]


def _usable(boxes: Tensor, scores: Tensor, side: float, score: float) -> Tensor:
    return ((boxes[:, 2:] - boxes[:, :2]).amin(1) >= side).float() * (scores >= score).float()


def _best(scores: Tensor, count: int, *others: Tensor) -> tuple[Tensor, ...]:
    """The best `count` scores, and those rows of the `others`."""
    best, index = scores.topk(min(count, len(scores)))
    return best, *(each.index_select(0, index) for each in others)


def roi_align(maps: list[Tensor], boxes: Tensor, pool: Any, height: int) -> Tensor:
    """What the MultiScaleRoIAlign `pool` gives for `boxes` (P, 4), from one GridSample over all the maps."""
    shapes = torch.tensor([each.shape[:1:-1] for each in maps], dtype=torch.float32)  # width, height
    scales = 2 ** (shapes[:, 1:] / height).log2().round()
    tops = functional.pad(shapes[:, 1:].cumsum(0) - shapes[:, 1:], (1, 0))
    atlas = torch.cat([functional.pad(each, (0, maps[0].shape[3] - each.shape[3])) for each in maps], 2)
    size = (boxes[:, 2:] - boxes[:, :2]).prod(1, True).sqrt()
    # The box size from which each map but the first is used.
    starts = pool.canonical_scale / 2**pool.canonical_level / scales[1:, 0]
    level = (size >= starts * (1 - 1e-6)).float().sum(1).long()
    shape, scale, top = (each.index_select(0, level)[:, None] for each in (shapes, scales, tops))
    count = pool.output_size[0] * pool.sampling_ratio
    extent = ((boxes[:, None, 2:] - boxes[:, None, :2]) * scale).clamp(min=1)
    points = boxes[:, None, :2] * scale + extent * ((torch.arange(count)[:, None] + 0.5) / count)
    inside = torch.minimum(points, shape - 1) + top
    x, y = ((2 * inside + 1) / torch.tensor(atlas.shape[:1:-1]) - 1 - 9 * (points > shape).float()).unbind(2)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3).flatten(0, 1)[None]
    samples = functional.grid_sample(atlas, grid, align_corners=False)
    pooled = functional.avg_pool2d(samples, pool.sampling_ratio)[0]
    return pooled.unflatten(1, (len(boxes), -1)).transpose(0, 1)


class RcnnSource(nn.Module):
    """uint8 pixels (H, W, 3) -> a source's outputs, twice. A row is one known class's box, or a background box.

    In the first set the known boxes come first, and the RPN's objectness picks the background boxes. In the
    second, the cooperative paper's, background is one more class that shares the top 300 by its probability.
    """

    columns: Tensor

    def __init__(self, model: Any, columns: list[int]) -> None:
        super().__init__()
        self.model = model
        self.normalize = Normalize(model.transform.image_mean, model.transform.image_std)
        self.register_buffer("columns", torch.tensor(columns))
        fold_batch_norms(model.backbone)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        heads, image, size = self.model.roi_heads, self.normalize(pixels), pixels.shape[:2]
        maps = self.model.backbone(image)
        objectness, proposals = self._propose(image, list(maps.values()))
        levels = [each for name, each in maps.items() if name in heads.box_roi_pool.featmap_names]
        pooled = roi_align(levels, proposals, heads.box_roi_pool, size[0])
        logits, shifts = heads.box_predictor(heads.box_head(pooled))
        all_scores = logits.softmax(1) * (objectness > 0).float()[:, None]
        all_boxes = clip_boxes_to_image(heads.box_coder.decode(shifts, [proposals]), size)
        kinds = []
        for columns in (self.columns, torch.zeros(1, dtype=torch.int64)):
            scores, boxes, class_ids, cues = _best(
                all_scores.index_select(1, columns).flatten(),
                _PAIRS,
                all_boxes.index_select(1, columns).flatten(0, 1),
                columns.repeat(len(proposals)),
                torch.stack([1 - all_scores[:, 0], objectness], 1)[:, None].expand(-1, len(columns), -1).flatten(0, 1),
            )
            valid = _usable(boxes, scores, 1e-2, heads.score_thresh)
            alive = _survivors(boxes, valid, heads.nms_thresh, class_ids)
            kinds.append((scores * alive, to_unit(boxes, pixels) * alive[:, None], class_ids, cues, alive))
        scores, boxes, class_ids, cues, alive = (torch.cat(each) for each in zip(*kinds, strict=True))
        known = (class_ids[:, None] == self.columns).float() * scores[:, None]
        is_known = (class_ids > 0).float() * alive
        cue = (is_known * cues[:, 0] + (alive - is_known) * cues[:, 1])[:, None]
        order = is_known * (1 + scores) + (1 - is_known) * cue[:, 0]
        paper = _best(scores, _PAPER_BOXES, boxes, is_known[:, None], known)[1:]
        return *source_rows(boxes, cue, known, order), *paper

    def _propose(self, image: Tensor, maps: list[Tensor]) -> tuple[Tensor, ...]:
        """The RPN's objectness (P,) and boxes (P, 4)."""
        rpn, size = self.model.rpn, image.shape[2:]
        anchors = rpn.anchor_generator(ImageList(image, [size]), maps)[0]
        all_logits, all_shifts = rpn.head(maps)
        found = []
        for logits, shifts, own in zip(
            all_logits, all_shifts, anchors.split([each.numel() for each in all_logits]), strict=True
        ):
            rows = logits[0].permute(1, 2, 0).flatten(), shifts[0].permute(1, 2, 0).reshape(-1, 4)
            logits, shifts, own = _best(rows[0], rpn.pre_nms_top_n(), rows[1], own)
            boxes = clip_boxes_to_image(rpn.box_coder.decode_single(shifts, own), size)
            valid = _usable(boxes, logits.sigmoid(), rpn.min_size, rpn.score_thresh)
            found.append((logits.sigmoid() * _survivors(boxes, valid, RPN_NMS), boxes))
        scores, boxes = (torch.cat(each) for each in zip(*found, strict=True))
        return _best(scores, rpn.post_nms_top_n(), boxes)


def published_weights(name: str) -> Path:
    """The file of torchvision's own COCO weights, which it downloads if they are not on this machine."""
    weights = models.get_model_weights(name).DEFAULT
    path = Path(torch.hub.get_dir()) / "checkpoints" / weights.url.rsplit("/", 1)[1]
    try:
        if not path.exists():
            weights.get_state_dict(check_hash=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot download {weights.url}: {error}. Give a file: {name}=WEIGHTS.") from error
    return path


def _load(name: str, file: Path, classes: int) -> Any:
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
    try:
        saved: Any = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu")
        saved = saved.get("model", saved)  # as torchvision's training scripts save it
        if (count := len(saved["roi_heads.box_predictor.cls_score.bias"])) != classes:
            raise InputError(
                f"{file} has {count - 1} classes besides the background, and there are {classes - 1} names. "
                "List them with --detector-classes."
            )
        model.load_state_dict(saved)
    except (OSError, RuntimeError, KeyError, pickle.UnpicklingError, SafetensorError) as error:
        raise InputError(f"{file} is not the state_dict of a {name}: {str(error)[:300]}") from error
    return model


def rcnn_part(name: str, file: Path | None, classes: list[str] | None, size: int) -> PartSpec:
    """With no `file`, torchvision's own weights; with no `classes`, COCO's."""
    names = ["N/A", *(classes or models.get_model_weights(name).DEFAULT.meta["categories"][1:])]
    model = _load(name, file, len(names)) if file else models.get_model(name, weights="DEFAULT")
    columns = [index for index, each in enumerate(names) if each != "N/A"]
    module = RcnnSource(model.eval().requires_grad_(False), columns).eval()
    graphs = [
        GraphSpec(
            f"detector_{side}",
            module,
            partial(feed_pixels, canvas),
            (*SOURCE_OUTPUTS, *_PAPER_OUTPUTS),
            cpu=("int8",),
            family="detector",
            ranked=(SOURCE_OUTPUTS, _PAPER_OUTPUTS),
            unquantized=r"body\.conv1$|cls_|bbox_pred",
        )
        for side, canvas in canvases(size).items()
    ]
    return PartSpec(graphs, SourceSettings([names[index] for index in columns], ("objectness",), _PAPER_OUTPUTS))
