"""Model-labelled boxes for objects that a set's labels leave out, so that they are not taught as background."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_convert
from tqdm import tqdm
from transformers import AutoModelForObjectDetection

from box_kernels import nms, pairwise_iou
from export.checkpoints import load_pretrained, pixel_statistics
from export.models.layers import Normalize
from export.training.scenes import open_photo
from runtime.datasets.coco import LabelledImage

_SURE, _POSSIBLE = 0.9, 0.6
_SAME_OBJECT = 0.5
_SIZE = (800, 608)


@torch.inference_mode()
def add_teacher_boxes(
    images: Sequence[LabelledImage], classes: list[str], folder: Path, device: torch.device
) -> list[LabelledImage]:
    """The images with the further boxes that the DETR in `folder` finds."""
    model = load_pretrained(AutoModelForObjectDetection, folder).to(device)
    normalize = Normalize(*pixel_statistics(folder)).to(device)
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    ours = torch.tensor([classes.index(name) if name in classes else -1 for name in names])

    def load(image: LabelledImage) -> tuple[np.ndarray, np.ndarray]:
        photo = open_photo(image.path)
        return np.array(photo.resized(_SIZE)), np.array(photo.size * 2, np.float32)

    loader = torch.utils.data.DataLoader(
        images,  # type: ignore[arg-type, var-annotated]
        batch_size=16,
        num_workers=torch.get_num_threads() // 2,
        collate_fn=lambda batch: torch.utils.data.default_collate([load(image) for image in batch]),
    )
    extended: list[LabelledImage] = []
    for pixels, sizes in tqdm(loader, "teacher", mininterval=5):
        output = model(normalize(pixels.to(device)))
        all_scores, all_ids = output.logits.softmax(-1)[..., :-1].cpu().max(-1)
        all_boxes = box_convert(output.pred_boxes.cpu(), "cxcywh", "xyxy").clamp(0, 1) * sizes[:, None]
        for boxes, scores, ids in zip(all_boxes, all_scores, ours[all_ids], strict=True):
            likely = (each[scores > _POSSIBLE].numpy() for each in (boxes, scores, ids))
            extended.append(with_detections(images[len(extended)], *likely, explained=0.3))
    return extended


def with_detections(
    image: LabelledImage, boxes: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, *, explained: float
) -> LabelledImage:
    """Adds a detector's boxes: as objects where it is sure, and else as areas to ignore.

    A box is left out if its IoU with a label reaches `explained`, or if its class id is -1.
    """
    kept = nms(boxes, scores, _SAME_OBJECT)
    kept = kept[(pairwise_iou(boxes[kept], image.boxes).max(1, initial=0) < explained) & (class_ids[kept] >= 0)]
    return replace(
        image,
        boxes=np.concatenate([image.boxes, boxes[kept]]),
        class_ids=np.concatenate([image.class_ids, class_ids[kept]]),
        crowd=np.concatenate([image.crowd, scores[kept] < _SURE]),
    )
