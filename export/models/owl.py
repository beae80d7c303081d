"""OWL-ViT and OWLv2: a CLIP ViT in which every patch predicts one box and one embedding.

The image tower takes a list of patches and their places on the checkpoint's square, so one graph serves every shape
of picture. A smaller grid keeps the top left of the square's position embeddings, since resizing them costs accuracy.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert
from transformers import AutoModelForZeroShotObjectDetection, AutoTokenizer

from export.background import read_background
from export.checkpoints import COCO, load_pretrained, pixel_statistics, weights_digest
from export.models.adapters import merge
from export.models.text import HIDDEN, packed_text
from export.spec import GraphSpec, PartSpec
from runtime.bundle.settings import OwlSettings, TextTower
from runtime.bundle.shapes import CHUNK
from runtime.media.images import Picture
from runtime.pipeline.patches import cut_patches

OWL_TYPES = ("owlvit", "owlv2")
_TEMPLATES = ("a photo of a {}",)
_OUTPUTS = ("owl_boxes", "owl_embeddings", "owl_biases")
# The share of the checkpoint's square that each graph sees at the default --size. B/32's has 576 patches.
_SHARES = {"owl_small": 255 / 576, "owl_medium": 414 / 576, "owl_large": 1.0}


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
    return layer


class _Block(nn.Module):
    """One of the library's encoder layers, with queries, keys and values from one matrix product."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        own = layer.self_attn
        self.heads, self.out = own.num_heads, own.out_proj
        self.before_attention, self.before_mlp, self.mlp = layer.layer_norm1, layer.layer_norm2, layer.mlp
        self.qkv = _linear(
            torch.cat([own.q_proj.weight * own.scale, own.k_proj.weight, own.v_proj.weight]),
            torch.cat([own.q_proj.bias * own.scale, own.k_proj.bias, own.v_proj.bias]),
        )

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        mixed = self.qkv(self.before_attention(tokens)).unflatten(2, (3 * self.heads, -1))
        queries, keys, values = mixed.transpose(1, 2).contiguous().chunk(3, 1)
        logits = queries @ keys.transpose(2, 3)
        attended = (logits if mask is None else logits + mask).softmax(-1) @ values
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.before_mlp(tokens))


class OwlText(nn.Module):
    """A tree of tokens, as `runtime.vocabulary.packing` lays it out -> (PACK, D)."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        tower = clip.text_model
        self.tokens, self.positions = tower.embeddings.token_embedding, tower.embeddings.position_embedding
        self.blocks = nn.ModuleList(map(_Block, tower.encoder.layers))
        self.norm, self.projection = tower.final_layer_norm, clip.text_projection

    def forward(self, tokens: Tensor, positions: Tensor, hidden: Tensor) -> Tensor:
        states = (self.tokens(tokens) + self.positions(positions))[None]
        for block in self.blocks:
            states = block(states, hidden * HIDDEN)
        return self.projection(self.norm(states[0]))


class OwlImage(nn.Module):
    """uint8 patches (N, P * P * 3) and their places (N,) -> boxes (N, 4), embeddings (N, D) and biases (N, 1).

    Boxes run from 0 to 1 over the checkpoint's square. A class's logit is its unit text embedding times a patch's
    embedding, plus the patch's bias.
    """

    places: Tensor
    summary: Tensor
    anchors: Tensor

    def __init__(self, detector: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        tower = getattr(detector, detector.config.model_type).vision_model
        table = tower.embeddings.position_embedding.weight
        # The pixels' scaling is folded into the patch embedding, which then reads them less 128.
        kernel = tower.embeddings.patch_embedding.weight.permute(0, 2, 3, 1) / (255 * torch.tensor(std))
        self.embed = _linear(kernel.flatten(1), (kernel * (128 - 255 * torch.tensor(mean))).flatten(1).sum(1))
        self.register_buffer("places", table[1:].clone())
        self.register_buffer("summary", tower.embeddings.class_embedding + table[:1])
        self.register_buffer("anchors", detector.box_bias.clone())
        self.first_norm, self.last_norm, self.norm = tower.pre_layernorm, tower.post_layernorm, detector.layer_norm
        self.blocks = nn.Sequential(*map(_Block, tower.encoder.layers))
        self.box_head, self.class_head = detector.box_head, detector.class_head

    @property
    def mlps(self) -> list[Any]:
        return [block.mlp for block in self.blocks]

    def forward(self, patches: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.predict(self.blocks(self.tokens(patches, places)[None])[0], places)

    def tokens(self, patches: Tensor, places: Tensor) -> Tensor:
        """What the first block reads. This and `predict` also take batches, for training."""
        tokens = self.embed(patches.float() - 128) + functional.embedding(places, self.places)
        return self.first_norm(torch.cat([self.summary.expand_as(tokens[..., :1, :]), tokens], -2))

    def predict(self, tokens: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.last_norm(tokens)
        features, head = self.norm(tokens[..., 1:, :] * tokens[..., :1, :]), self.class_head
        boxes = (self.box_head(features).float() + functional.embedding(places, self.anchors)).sigmoid()
        scale = functional.elu(head.logit_scale(features).float()) + 1
        embeddings = functional.normalize(head.dense0(features).float(), dim=-1) * scale
        return box_convert(boxes, "cxcywh", "xyxy"), embeddings, head.logit_shift(features).float() * scale


class OwlMatch(nn.Module):
    """OwlImage's embeddings and biases, and a chunk of classes (D, CHUNK) -> their logits (N, CHUNK)."""

    def forward(self, embeddings: Tensor, biases: Tensor, words: Tensor) -> Tensor:
        return embeddings @ words + biases


def load_image_tower(folder: Path) -> OwlImage:
    return OwlImage(load_pretrained(AutoModelForZeroShotObjectDetection, folder), *pixel_statistics(folder)).eval()


def owl_part(weights: Sequence[Path], graphs: Sequence[str], zoom: float, seen: list[str]) -> PartSpec:
    """`weights` are the checkpoint's folder and any adapters. `graphs` names the image graphs to make, and `zoom`
    scales the sides of their grids. `seen` names the public photos that shaped the weights or the scores.
    """
    folder, *adapters = weights
    detector = load_pretrained(AutoModelForZeroShotObjectDetection, folder)
    image = OwlImage(detector, *pixel_statistics(folder)).eval()
    for file in adapters:
        merge(image, load_file(file))
    config, limit = detector.config, detector.config.text_config.max_position_embeddings
    tower = TextTower("owl_text", weights_digest([folder]), _TEMPLATES, limit, latin_only=True)
    patch = config.vision_config.patch_size
    settings = OwlSettings(
        tower, read_background(), patch, config.vision_config.image_size // patch, list(COCO.values()), seen
    )
    tokenizer = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    text, background, files = packed_text(OwlText(getattr(detector, config.model_type)).eval(), tokenizer, tower)

    def feed_patches(count: int, photo: Image.Image) -> dict[str, Tensor]:
        patches, places, *_ = cut_patches(Picture(photo, photo.size), settings, count)
        return {"patches": torch.from_numpy(patches), "places": torch.from_numpy(places)}

    def feed_match(count: int, photo: Image.Image) -> dict[str, Tensor]:
        _, embeddings, biases = image(*feed_patches(count, photo).values())
        words = torch.from_numpy(np.ascontiguousarray(background[:CHUNK].T))
        return {"owl_embeddings": embeddings, "owl_biases": biases, "owl_words": words}

    specs = [text]
    for name in graphs:
        count = round(min(_SHARES[name] * zoom**2, 1) * settings.side**2)
        specs += [
            GraphSpec(
                name,
                image,
                partial(feed_patches, count),
                _OUTPUTS,
                family="owl",
                cpu=("int8+bf16", "bf16"),
                unquantized=r"dense2|logit_",
                smoothed=True,
            ),
            GraphSpec(f"{name}_match", OwlMatch().eval(), partial(feed_match, count), ("owl_logits",), gpu="fp32"),
        ]
    return PartSpec(specs, settings, files)
