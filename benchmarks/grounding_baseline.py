"""Grounding DINO as the cooperative paper's authors run it: the whole model again for every caption."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from export.checkpoints import IMAGENET


@torch.inference_mode()
def ground(model: Any, tokenizer: Any, pixels: np.ndarray, groups: Sequence[Sequence[str]]) -> tuple[Tensor, ...]:
    """The boxes, scores and class numbers of the best 300 pairs. Each group of names is one caption."""
    image = ((torch.tensor(pixels) / 255 - torch.tensor(IMAGENET[0])) / torch.tensor(IMAGENET[1])).permute(2, 0, 1)
    boxes, scores = [], []
    for names in groups:
        tokens = tokenizer("".join(f"{name} . " for name in names), return_tensors="pt").input_ids
        output = model(pixel_values=image[None], input_ids=tokens)
        by_token, start = output.logits[0].sigmoid(), 1
        for name in names:
            length = len(tokenizer.tokenize(name))
            scores.append(by_token[:, start : start + length].mean(1))
            boxes.append(output.pred_boxes[0])
            start += length + 1
    best, index = torch.cat(scores).topk(300)
    corners = box_convert(torch.cat(boxes)[index], "cxcywh", "xyxy").clamp(0, 1)
    return corners * torch.tensor(pixels.shape[1::-1] * 2), best, index // len(scores[0])
