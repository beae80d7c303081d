"""The crop labeller: any CLIP or SigLIP checkpoint, from open_clip or transformers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel

from export.checkpoints import load_pretrained, pixel_statistics, weights_digest
from export.models.backbone import load_clip
from export.models.layers import Normalize
from export.spec import GraphSpec, PartSpec, feed_pixels, sample_photos, stretched
from runtime.bundle.settings import CropSettings, TextTower
from runtime.errors import InputError

_TEMPLATES = ("a photo of a {}.",)
_SAMPLE_NAMES = ["astronaut", "cup of coffee", "cat", "rocket"]


class _Towers(NamedTuple):
    model: Any
    image: Callable[[Tensor], Tensor]
    text: Callable[[Tensor], Tensor]
    normalize: Normalize
    size: int
    length: int
    padding: int


class _Tower(nn.Module):
    """One side of the model: its input -> a unit embedding (1, D)."""

    def __init__(self, towers: _Towers, encode: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.normalize, self.encode = towers.model, towers.normalize, encode

    def forward(self, inputs: Tensor) -> Tensor:
        prepared = self.normalize(inputs) if inputs.ndim == 3 else inputs.long()
        return functional.normalize(self.encode(prepared).float(), dim=1)


def _load(folder: Path, tokenizer: Tokenizer) -> _Towers:
    end = tokenizer.encode("").ids[-1]  # SigLIP was trained on text that is padded with its end token
    if (folder / "open_clip_config.json").exists():
        model = load_clip(str(folder))
        settings = model.visual.preprocess_cfg
        size = settings["size"] if isinstance(settings["size"], int) else settings["size"][0]
        normalize = Normalize(settings["mean"], settings["std"])
        padding = 0 if model.logit_bias is None else tokenizer.token_to_id("</s>") or 0
        return _Towers(model, model.encode_image, model.encode_text, normalize, size, model.context_length, padding)
    model = load_pretrained(AutoModel, folder)
    if not hasattr(model, "logit_scale"):
        raise InputError(f"--labeller needs a CLIP or SigLIP checkpoint, and {folder} is a {type(model).__name__}.")
    return _Towers(
        model,
        lambda image: model.get_image_features(pixel_values=image).pooler_output,
        lambda tokens: model.get_text_features(input_ids=tokens).pooler_output,
        Normalize(*pixel_statistics(folder)),
        model.config.vision_config.image_size,
        model.config.text_config.max_position_embeddings,
        (tokenizer.padding or {}).get("pad_id", end),
    )


def crops_part(folder: Path) -> PartSpec:
    if not (folder / "tokenizer.json").exists():
        raise InputError(f"--labeller needs a checkpoint with a tokenizer.json, and {folder} has none.")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    towers = _load(folder, tokenizer)
    image, text = _Tower(towers, towers.image).eval(), _Tower(towers, towers.text).eval()
    size = towers.size, towers.size

    def tokens(name: str) -> Tensor:
        ids = torch.tensor([tokenizer.encode(_TEMPLATES[0].format(name)).ids], dtype=torch.int32)
        return functional.pad(ids, (0, towers.length - ids.shape[1]), value=towers.padding)

    def feed_text(_: Image.Image) -> dict[str, Tensor]:
        return {"tokens": tokens(_SAMPLE_NAMES[0])}

    scale = float(towers.model.logit_scale.exp())
    if getattr(towers.model, "logit_bias", None) is not None:
        bias = float(towers.model.logit_bias)
    else:  # CLIP's logits have no zero. Put a right pair where SigLIP's usually are.
        pairs = zip(sample_photos(), _SAMPLE_NAMES, strict=True)
        cosines = [image(stretched(photo, size)) @ text(tokens(name)).T for photo, name in pairs]
        bias = -2 - scale * float(torch.cat(cosines).mean())
    graphs = [
        GraphSpec(
            "crop_image",
            image,
            partial(feed_pixels, size),
            ("crop_embedding",),
            cpu=("int8", "bf16"),
            unquantized=r"embeddings|head|layers\.[05]\.mlp\.fc2",  # SigLIP B/16's two layers that INT8 hurts most
            smoothed=True,
            drift=0.2,
        ),
        GraphSpec("crop_text", text, feed_text, ("crop_words",), cpu=("compact+bf16",)),
    ]
    tower = TextTower("crop_text", weights_digest([folder]), _TEMPLATES, towers.length, towers.padding)
    return PartSpec(graphs, CropSettings(tower, scale, bias), {"tokenizer.json": tokenizer.to_str().encode()})
