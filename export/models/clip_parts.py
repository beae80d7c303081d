"""The parts that come from CLIP RN50: `text`, `clip` for other models' boxes, and `rpn` with a head of its own."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from export.background import read_background
from export.checkpoints import weights_digest
from export.models.backbone import Backbone
from export.models.layers import fold_batch_norms, to_unit
from export.models.regions import LOGIT_SCALE, CellProjection, Match, RegionHead
from export.models.rpn import RpnHead
from export.models.text import HIDDEN, packed_text
from export.records import HEAD_FILE
from export.spec import SOURCE_OUTPUTS, GraphSpec, PartSpec, canvases, feed_pixels, stretched
from runtime.bundle.settings import ClipSettings, RegionSettings, SourceSettings, TextTower
from runtime.bundle.shapes import CHUNK, REGIONS

_CELLS = ("cells", "keys", "values")
_STEM = r"resnet\.conv1$"  # CLIP's last block amplifies any error made here
# CLIP was trained on 224 px, and tells kinds apart better on a small canvas than on the RPN's.
_CLIP_SIZE = 352
# The best of twelve, picked one at a time on held-out training images. A fourth added nothing.
_TEMPLATES = ("this is a photo of a {}", "there is a {} in the scene.", "a close-up photo of a {}.")


class PackedText(nn.Module):
    """CLIP's text encoder over a tree of tokens, as `runtime.vocabulary.packing` lays it out -> (PACK, 1024)."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.tokens, self.positions = clip.token_embedding, clip.positional_embedding
        self.transformer, self.norm, self.projection = clip.transformer, clip.ln_final, clip.text_projection

    def forward(self, tokens: Tensor, positions: Tensor, hidden: Tensor) -> Tensor:
        states = self.tokens(tokens) + functional.embedding(positions, self.positions)
        return self.norm(self.transformer(states[None], attn_mask=hidden * HIDDEN)[0]) @ self.projection


class ImageGraph(nn.Module):
    """uint8 pixels (H, W, 3) -> a source's outputs, the first stage's proposals, and the projected cells."""

    def __init__(self, clip: Any, head: RpnHead) -> None:
        super().__init__()
        self.backbone, self.head = Backbone(clip.visual), head
        self.cells = CellProjection(clip.visual.attnpool)
        fold_batch_norms(head)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        maps = self.backbone(pixels)
        dense = self.head(maps)
        proposals, scores = self.head.propose(dense)
        refined = self.head.refine(dense.pyramid, proposals[:, :REGIONS])
        cues = [scores[0, :REGIONS], refined.objectness[0].sigmoid(), refined.fit[0].sigmoid()]
        source = to_unit(refined.boxes[0], pixels), torch.stack(cues, 1), refined.known[0].sigmoid()
        return *source, to_unit(proposals[0], pixels), *self.cells(maps[2])


class CellGraph(nn.Module):
    """uint8 pixels (H, W, 3) -> the projected cells."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.backbone, self.cells = Backbone(clip.visual), CellProjection(clip.visual.attnpool)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.cells(self.backbone(pixels)[2])


def text_part(clip: Any, folder: Path) -> PartSpec:
    tower = TextTower("text", weights_digest([folder]), _TEMPLATES, clip.context_length)
    graph, _, files = packed_text(PackedText(clip).eval(), Tokenizer.from_file(str(folder / "tokenizer.json")), tower)
    return PartSpec([graph], ClipSettings(tower, read_background(), LOGIT_SCALE), files)


def clip_part(clip: Any, background: np.ndarray) -> PartSpec:
    """`background` (B, 1024) holds the text part's embeddings of the background words."""
    image = GraphSpec(
        "clip", CellGraph(clip).eval(), partial(feed_pixels, (_CLIP_SIZE, _CLIP_SIZE)), _CELLS, unquantized=_STEM
    )
    return PartSpec(_graphs(clip, image, "clip_", _CLIP_SIZE, background), RegionSettings())


def rpn_part(clip: Any, head_file: Path, size: int, background: np.ndarray) -> PartSpec:
    image = GraphSpec(
        "rpn",
        ImageGraph(clip, RpnHead.load(head_file)).eval(),
        partial(feed_pixels, (size, size)),
        (*SOURCE_OUTPUTS, "proposals", *_CELLS),
        ranked=(SOURCE_OUTPUTS, ("proposals",)),
        unquantized=rf"{_STEM}|head\.(dense|context|shape|locate|name)",
    )
    record = HEAD_FILE.record(head_file)
    seen = record["trained_on"] + record["held_out"]
    settings = SourceSettings(record["classes"], ("proposal", "objectness", "fit"), seen=seen)
    return PartSpec(_graphs(clip, image, "", size, background), settings)


def _graphs(clip: Any, image: GraphSpec, prefix: str, size: int, background: np.ndarray) -> list[GraphSpec]:
    """`image` on both canvases, each with its region head, and the match graph."""
    words = torch.from_numpy(background).T.contiguous()
    corners = torch.rand(REGIONS, 2, 2, generator=torch.Generator().manual_seed(0))
    any_boxes = {"boxes": corners.sort(1).values.flatten(1)}  # for a graph that proposes none

    def cells(canvas: tuple[int, int], photo: Image.Image) -> dict[str, Tensor]:
        found = any_boxes | dict(zip(image.outputs, image.module(stretched(photo, canvas)), strict=True))
        return {name: found[name].contiguous() for name in (*_CELLS, "boxes")} | {"background_words": words}

    graphs, outputs = [], ("embeddings", "background")
    for side, canvas in canvases(size).items():
        regions, family = RegionHead(clip.visual.attnpool, canvas[0] // 32, canvas[1] // 32).eval(), f"{prefix}regions"
        feed = partial(feed_pixels, canvas)
        graphs += [
            replace(image, name=f"{image.name}_{side}", feed=feed, cpu=("int8",), family=image.name),
            GraphSpec(f"{family}_{side}", regions, partial(cells, canvas), outputs, ("int8",), family),
        ]

    def chunk(photo: Image.Image) -> dict[str, Tensor]:
        found = dict(zip(outputs, regions(*cells(canvas, photo).values()), strict=True))
        return found | {"words": words[:, :CHUNK].contiguous(), "rivals": 1 - torch.eye(len(background), CHUNK)}

    return [*graphs, GraphSpec(f"{prefix}match", Match().eval(), chunk, ("match",), gpu="fp32")]
