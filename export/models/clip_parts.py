"""The two parts that come from CLIP RN50: `text`, and `rpn` with its backbone, head and region head."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from export.checkpoints import weights_digest
from export.models.backbone import Backbone
from export.models.layers import fold_batch_norms, to_unit
from export.models.regions import CellProjection, Match, RegionHead
from export.models.rpn import RpnHead, read_record
from export.spec import SOURCE_OUTPUTS, GraphSpec, PartSpec, canvases, feed_pixels, stretched
from runtime.bundle.shapes import CHUNK, REGIONS
from runtime.vocabulary.background import read_background
from runtime.vocabulary.text import TEMPLATES, average_templates, pack


class PackedText(nn.Module):
    """CLIP's text encoder over a tree of tokens, as `runtime.vocabulary.text.pack` lays it out -> (PACK, 1024)."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.tokens, self.positions = clip.token_embedding, clip.positional_embedding
        self.transformer, self.norm, self.projection = clip.transformer, clip.ln_final, clip.text_projection

    def forward(self, tokens: Tensor, positions: Tensor, hidden: Tensor) -> Tensor:
        states = self.tokens(tokens) + functional.embedding(positions, self.positions)
        return self.norm(self.transformer(states[None], attn_mask=hidden * -1e4)[0]) @ self.projection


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


def text_part(clip: Any, folder: Path) -> PartSpec:
    module = PackedText(clip).eval()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def packs(phrases: list[str]) -> list[Any]:
        sentences = [template.format(phrase) for template in TEMPLATES for phrase in phrases]
        return list(pack([each.ids for each in tokenizer.encode_batch(sentences)]))

    words = [group[0] for group in read_background().groups]
    encoded = np.empty((len(TEMPLATES) * len(words), clip.text_projection.shape[1]), np.float32)
    for each in tqdm(packs(words), "background words", leave=False, disable=None):
        encoded[each.sentences] = module(*map(torch.from_numpy, each.inputs)).numpy()[each.ends]
    background = io.BytesIO()
    np.save(background, average_templates(encoded, len(TEMPLATES)))

    def feed(_: Image.Image) -> dict[str, Tensor]:
        tokens, positions, hidden = map(torch.from_numpy, packs(words[::20])[0].inputs)
        return {"tokens": tokens, "positions": positions, "hidden": hidden}

    return PartSpec(
        [GraphSpec("text", module, feed, ("text_states",))],
        {
            "model": weights_digest([folder]),
            "templates": TEMPLATES,
            "limit": clip.context_length,
            "background": read_background()._asdict(),
        },
        {"tokenizer.json": tokenizer.to_str().encode(), "background.npy": background.getvalue()},
    )


def rpn_part(clip: Any, head_file: Path, size: int, background: np.ndarray) -> PartSpec:
    """`background` (B, 1024) holds the text part's embeddings of the background words."""
    image = ImageGraph(clip, RpnHead.load(head_file)).eval()
    outputs = (*SOURCE_OUTPUTS, "proposals", "cells", "keys", "values")
    words = torch.from_numpy(background).T.contiguous()

    def cells(canvas: tuple[int, int], photo: Image.Image) -> dict[str, Tensor]:
        found = dict(zip(outputs, image(stretched(photo, canvas)), strict=True))
        inputs = {name: found[name].contiguous() for name in ("cells", "keys", "values", "boxes")}
        return inputs | {"background_words": words}

    graphs = []
    for side, canvas in canvases(size).items():
        regions = RegionHead(clip.visual.attnpool, canvas[0] // 32, canvas[1] // 32).eval()
        graphs += [
            GraphSpec(
                f"rpn_{side}",
                image,
                partial(feed_pixels, canvas),
                outputs,
                cpu="int8",
                ranked=(SOURCE_OUTPUTS, ("proposals",)),
                unquantized=r"resnet\.conv1$|head\.(dense|context|shape|locate|name)",
            ),
            GraphSpec(f"regions_{side}", regions, partial(cells, canvas), ("embeddings", "background"), "int8"),
        ]

    def chunk(photo: Image.Image) -> dict[str, Tensor]:
        embeddings, logits = regions(*cells(canvas, photo).values())
        rivals = 1 - torch.eye(len(background), CHUNK)
        return {
            "embeddings": embeddings,
            "background": logits,
            "words": words[:, :CHUNK].contiguous(),
            "rivals": rivals,
        }

    graphs.append(GraphSpec("match", Match().eval(), chunk, ("match",), gpu="fp32"))
    record = read_record(head_file)
    return PartSpec(graphs, {"classes": record["classes"], "seen": record["trained_on"] + record["held_out"]})
