"""A Hugging Face detector of the DETR family, as a source of known and background boxes."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import AutoModelForObjectDetection

from export.checkpoints import COCO, load_pretrained, pixel_statistics
from export.models.layers import Normalize, fold_batch_norms, source_rows
from export.spec import SOURCE_OUTPUTS, GraphSpec, PartSpec, canvases, feed_pixels
from runtime.bundle.settings import SourceSettings
from runtime.errors import InputError

# Each canvas against --size. DETR was trained on larger pictures than CLIP, and has no level finer than stride 32.
_ZOOMS = {"detector": 1.1, "detector_large": 1.4}


class DetrSource(nn.Module):
    """uint8 pixels (H, W, 3) -> a source's outputs, for the classes at `columns` of the model's logits."""

    columns: Tensor

    def __init__(self, model: Any, normalize: Normalize, columns: list[int]) -> None:
        super().__init__()
        self.model, self.normalize = model, normalize
        self.register_buffer("columns", torch.tensor(columns))
        fold_batch_norms(model)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output = self.model(pixel_values=self.normalize(pixels))
        logits = output.logits[0].float()
        if logits.shape[1] > self.model.config.num_labels:  # a softmax whose last class is "no object"
            probabilities = logits.softmax(1)
            objectness = probabilities[:, :-1].sum(1, keepdim=True)
        else:
            probabilities = logits.sigmoid()
            objectness = probabilities.amax(1, keepdim=True)
        boxes = box_convert(output.pred_boxes[0].float(), "cxcywh", "xyxy").clamp(0, 1)
        return source_rows(boxes, objectness, probabilities.index_select(1, self.columns), objectness[:, 0])


def trained_names(labels: dict[int, str]) -> dict[int, str]:
    """A checkpoint's `id2label`, less the classes that it never saw.

    Configs often name all of COCO's 91 classes, those without boxes too, such as "hat" and "door".
    """
    if len(labels) == 91 and labels.items() >= COCO.items():
        return COCO
    return {index: name for index, name in sorted(labels.items()) if name.strip() not in ("N/A", "")}


def detr_part(folder: Path, size: int, large: bool) -> PartSpec:
    """`large` adds the graphs for a second, larger canvas."""
    model = load_pretrained(AutoModelForObjectDetection, folder)
    names = trained_names(model.config.id2label)
    if all(name.startswith("LABEL_") for name in names.values()):
        raise InputError(f"The detector in {folder} has no class names. Set id2label in its config.json.")
    module = DetrSource(model, Normalize(*pixel_statistics(folder)), list(names)).eval()
    graphs = [
        GraphSpec(
            f"{prefix}_{side}",
            module,
            partial(feed_pixels, canvas),
            SOURCE_OUTPUTS,
            cpu=("int8",),
            family="detector",
            ranked=(SOURCE_OUTPUTS,),
            # Boxes are read from where attention falls, so rounding queries and keys moves them.
            unquantized=r"decoder.*attn|[qk]_proj|classifier|predictor|bbox|score",
        )
        for prefix in (_ZOOMS if large else ["detector"])
        for side, canvas in canvases(round(size * _ZOOMS[prefix] / 32) * 32).items()
    ]
    return PartSpec(graphs, SourceSettings(list(names.values()), ("objectness",), SOURCE_OUTPUTS))
