"""The `rpn` preset's backbone and head, as DUCE's authors would run them: open_clip, torchvision and scikit-learn."""

from collections.abc import Sequence

import numpy as np
import open_clip
import torch
from PIL import Image
from sklearn.cluster import DBSCAN
from torch.nn import functional
from torchvision.ops import nms, roi_align

from export.checkpoints import fetch
from export.models.backbone import load_clip
from export.models.rpn import CANDIDATES, RpnHead, decode
from export.options import CLIP, HEAD

_PROPOSALS = 250


class Baseline:
    """The prompts are encoded once, as an Engine's are. On a GPU the networks run in FP16."""

    @torch.inference_mode()
    def __init__(self, names: Sequence[str], clip: str = CLIP, device: str = "cpu") -> None:
        self.names, self.device = names, device
        self.dtype = torch.float32 if device == "cpu" else torch.float16
        self.clip = load_clip(str(fetch(clip))).to(device)
        tokens = open_clip.tokenize([f"this is a photo of a {name}" for name in [*names, "background"]])
        self.words = self.clip.encode_text(tokens.to(device), normalize=True).to(self.dtype)
        self.net, self.head = self.clip.visual.to(self.dtype), RpnHead.load(HEAD).to(device, self.dtype)
        statistics = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
        self.mean, self.std = torch.tensor(statistics, device=device)

    @torch.inference_mode()
    def __call__(self, photo: np.ndarray) -> list[tuple[float, str, np.ndarray]]:
        """Scores, names and boxes, best first."""
        net, pixels = self.net, torch.tensor(np.asarray(Image.fromarray(photo).resize((640, 480))), device=self.device)
        image = ((pixels / 255 - self.mean) / self.std).permute(2, 0, 1)[None].to(self.dtype)
        fine = net.layer2(net.layer1(net.stem(image)))
        middle = net.layer3(fine)
        coarse = net.layer4(middle)
        dense = self.head([fine, middle, coarse])
        logits, best = dense.logits[0].topk(CANDIDATES)
        boxes = decode(dense.edges[0, best], dense.cells[best])
        # Suppressed boxes fill the list where too few are distinct, as in the Engine's graph.
        boxes = boxes[torch.cat([nms(boxes, logits, 0.7), torch.arange(_PROPOSALS, device=self.device)])[:_PROPOSALS]]
        pooled = roi_align(coarse, [boxes.to(self.dtype)], 7, 1 / 32, sampling_ratio=2, aligned=True)
        scores, classes = (100 * functional.normalize(net.attnpool(pooled)) @ self.words.T).float().softmax(1).max(1)
        scale = np.array(photo.shape[1::-1] * 2) / [640, 480, 640, 480]
        return self._consolidate(boxes.cpu().numpy() * scale, scores.cpu().numpy(), classes.cpu().numpy())

    def _consolidate(self, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> list:
        found = []
        for number in set(classes) - {len(self.names)}:
            own = np.flatnonzero(classes == number)
            labels = DBSCAN(35, min_samples=5).fit_predict((boxes[own, :2] + boxes[own, 2:]) / 2)
            for members in [*own[labels < 0, None], *(own[labels == each] for each in range(labels.max() + 1))]:
                box = np.average(boxes[members], 0, scores[members])
                found.append((float(scores[members].max()), self.names[number], box))
        return sorted(found, key=lambda each: -each[0])
