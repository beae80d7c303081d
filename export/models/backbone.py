"""CLIP's ResNet as a detection backbone."""

import copy
from typing import Any

import open_clip
from torch import Tensor, nn

from export.models.layers import Normalize, fold_batch_norms


def load_clip(folder: str) -> Any:
    """The open_clip model that is saved in `folder`, frozen."""
    return open_clip.create_model(f"local-dir:{folder}").eval().requires_grad_(False)


class Backbone(nn.Module):
    """uint8 pixels (H, W, 3) or a batch of them -> the maps of layer2, layer3 and layer4, at strides 8, 16 and 32."""

    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.normalize: nn.Module = Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
        self.resnet = copy.deepcopy(visual).eval()
        del self.resnet.attnpool
        fold_batch_norms(self.resnet)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.resnet.layer2(self.resnet.layer1(self.resnet.stem(self.normalize(pixels))))
        middle = self.resnet.layer3(fine)
        return fine, middle, self.resnet.layer4(middle)
