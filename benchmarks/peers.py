"""Other detectors, at their own input sizes and in fp32. Only OWL-ViT's real weights are to be had here.

What is timed is the network alone, and the two OWLs get their prompts already encoded: both favour the peer.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert

from benchmarks.random_models import save_grounding_dino
from export.checkpoints import fetch, load_pretrained
from export.convert import to_onnx
from export.options import OWL
from export.spec import GraphSpec
from export.storage import save
from runtime import Detections
from runtime.backends.libraries import import_onnxruntime
from runtime.vocabulary.prompts import clean


class _Owl(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, image: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.model.image_embedder(image)[0]
        cells = grid.flatten(1, 2)
        return self.model.class_predictor(cells, words)[0], self.model.box_predictor(cells, grid)


class OwlVit:
    """OWL-ViT B/32 at 768 px on ONNX Runtime, with transformers' processor. `classes` maps names to synonyms.

    It gets ovdet's template and averaged synonyms, and every pair of a box and a class may be a detection.
    """

    @torch.no_grad()
    def __init__(self, folder: Path, classes: Mapping[str, Sequence[str]]) -> None:
        model = load_pretrained(transformers.OwlViTForObjectDetection, fetch(OWL))
        self.names, self.processor = list(classes), transformers.AutoProcessor.from_pretrained(fetch(OWL))
        sentences = [f"a photo of a {clean(phrase)}" for phrases in classes.values() for phrase in phrases]
        tokens = self.processor.tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
        encoded = functional.normalize(model.owlvit.get_text_features(**tokens).pooler_output)
        words = torch.stack([each.mean(0) for each in encoded.split([len(each) for each in classes.values()])])
        inputs = {"image": torch.zeros(1, 3, 768, 768), "words": words[None]}
        save(
            to_onnx(GraphSpec("owl", _Owl(model).eval(), lambda _: inputs, ("logits", "boxes")), inputs),
            folder / "owl.onnx",
        )
        self.session = import_onnxruntime().InferenceSession(folder / "owl.onnx", providers=["CPUExecutionProvider"])
        self.words = words[None].numpy()

    def network(self, photo: Image.Image) -> Callable[[], Any]:
        image = self.processor.image_processor(photo, return_tensors="pt").pixel_values.numpy()
        return lambda: self.session.run(None, {"image": image, "words": self.words})

    def detect(self, photo: Image.Image, count: int) -> Detections:
        logits, boxes = (torch.from_numpy(each[0]) for each in self.network(photo)())
        best = logits.flatten().topk(count)
        patches, ids = np.divmod(best.indices.numpy(), len(self.names))
        corners = box_convert(boxes[patches], "cxcywh", "xyxy").clamp(0, 1) * torch.tensor(photo.size * 2)
        return Detections(corners.numpy(), best.values.sigmoid().numpy(), ids, [self.names[n] for n in ids], photo.size)


def owl_v2(classes: int) -> Callable[[], Any]:
    """OWLv2 B/16 at 960 px with random weights, in PyTorch."""
    config = transformers.Owlv2Config(vision_config={"image_size": 960, "patch_size": 16})
    module = _Owl(transformers.Owlv2ForObjectDetection(config))
    inputs = torch.randn(1, 3, 960, 960), torch.randn(1, classes, 512)
    return torch.inference_mode()(lambda: module(*inputs))


def grounding_dino(folder: Path, names: Sequence[str]) -> Callable[[], Any]:
    """Grounding DINO-T at 1066x800 with random weights and one caption, in PyTorch."""
    model = save_grounding_dino(folder, names)
    caption = transformers.AutoTokenizer.from_pretrained(folder)(" . ".join(names) + " .", return_tensors="pt")
    image = torch.randn(1, 3, 800, 1066)
    return torch.inference_mode()(lambda: model(pixel_values=image, **caption))
