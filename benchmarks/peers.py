"""Other detectors' networks at their own input sizes, built from their configs with random weights.

Pre- and post-processing are left out, and the two OWLs get their prompts already encoded: both favour the peer.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.random_models import save_grounding_dino
from export.convert import to_onnx
from export.storage import save
from export.spec import GraphSpec
from runtime.backends.libraries import import_onnxruntime


class _Owl(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, image: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.model.image_embedder(image)[0]
        cells = grid.flatten(1, 2)
        return self.model.class_predictor(cells, words)[0], self.model.box_predictor(cells, grid)


def owl_vit_onnx(folder: Path, classes: int) -> Callable[[], Any]:
    """OWL-ViT B/32 at 768 px, in fp32 on ONNX Runtime."""
    inputs = {"image": torch.randn(1, 3, 768, 768), "words": torch.randn(1, classes, 512)}
    module = _Owl(transformers.OwlViTForObjectDetection(transformers.OwlViTConfig())).eval()
    save(to_onnx(GraphSpec("owl", module, lambda _: inputs, ("logits", "boxes")), inputs), folder / "owl.onnx")
    session = import_onnxruntime().InferenceSession(folder / "owl.onnx", providers=["CPUExecutionProvider"])
    arrays = {name: each.numpy() for name, each in inputs.items()}
    return lambda: session.run(None, arrays)


def owl_v2(classes: int) -> Callable[[], Any]:
    """OWLv2 B/16 at 960 px, in PyTorch."""
    config = transformers.Owlv2Config(vision_config={"image_size": 960, "patch_size": 16})
    module = _Owl(transformers.Owlv2ForObjectDetection(config))
    inputs = torch.randn(1, 3, 960, 960), torch.randn(1, classes, 512)
    return torch.inference_mode()(lambda: module(*inputs))


def grounding_dino(folder: Path, names: Sequence[str]) -> Callable[[], Any]:
    """Grounding DINO-T at 1066x800 with one caption, in PyTorch."""
    model = save_grounding_dino(folder, names)
    caption = transformers.AutoTokenizer.from_pretrained(folder)(" . ".join(names) + " .", return_tensors="pt")
    image = torch.randn(1, 3, 800, 1066)
    return torch.inference_mode()(lambda: model(pixel_values=image, **caption))
