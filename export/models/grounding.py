"""Grounding DINO from transformers, cut in three: the image backbone, the text encoder, and their fusion.

Only the fusion runs for each caption. The layers are the library's; this file replaces its top-level forward
pass, which cannot be entered midway and builds its text masks with operators that do not export.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import AutoTokenizer, GroundingDinoForObjectDetection

from export.checkpoints import load_pretrained, pixel_statistics
from export.models.layers import Normalize
from export.models.text import HIDDEN
from export.spec import GraphSpec, PartSpec, canvases, feed_pixels, stretched
from runtime.bundle.settings import GroundingSettings
from runtime.errors import InputError
from runtime.vocabulary.captions import captions


class GroundingText(nn.Module):
    """A caption's tokens, positions and groups (T,), as in `runtime.vocabulary.captions` -> text features (T, 256)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.projection = model.text_backbone, model.text_projection

    def forward(self, tokens: Tensor, positions: Tensor, groups: Tensor) -> Tensor:
        hidden = (groups[:, None] != groups).float()[None, None] * HIDDEN
        ids = tokens[None].long()
        states = self.encoder(ids, hidden, torch.zeros_like(ids), positions[None].long())
        return self.projection(states.last_hidden_state[0])


class GroundingImage(nn.Module):
    """uint8 pixels (H, W, 3) -> the cells (N, 256) of all levels."""

    def __init__(self, model: Any, normalize: Normalize) -> None:
        super().__init__()
        self.backbone, self.projections = model.backbone.conv_encoder.model, model.input_proj_vision
        self.normalize = normalize

    def levels(self, pixels: Tensor) -> list[Tensor]:
        maps = self.backbone(self.normalize(pixels)).feature_maps
        levels = [project(each) for project, each in zip(self.projections, maps, strict=False)]
        for project in self.projections[len(maps) :]:
            levels.append(project(maps[-1] if len(levels) == len(maps) else levels[-1]))
        return levels

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat([each[0].flatten(1).T for each in self.levels(pixels)])


class GroundingFusion(nn.Module):
    """Cells, and a caption's features, positions and groups -> boxes (Q, 4; 0 to 1) and token scores (Q, T)."""

    places: Tensor

    def __init__(self, detector: Any, levels: list[Tensor]) -> None:
        super().__init__()
        self.model, self.box_head = detector.model, detector.bbox_embed[-1]
        self.shapes = [tuple(each.shape[2:]) for each in levels]
        embed = self.model.backbone.position_embedding
        places = [embed(each, torch.ones_like(each[:, 0]))[0].flatten(1).T for each in levels]
        places = [each + level for each, level in zip(places, self.model.level_embed, strict=True)]
        self.register_buffer("places", torch.cat(places)[None])

    def forward(self, cells: Tensor, words: Tensor, positions: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        model, padding = self.model, groups[None] < 0
        no_padding = torch.zeros(1, len(cells), dtype=torch.bool)
        layout = {
            "spatial_shapes": torch.tensor(self.shapes),
            "spatial_shapes_list": self.shapes,
            "level_start_index": None,
            "valid_ratios": torch.ones(1, len(self.shapes), 2),
        }
        seen, read = model.encoder(
            vision_features=cells[None],
            vision_attention_mask=no_padding,
            vision_position_embedding=self.places,
            text_features=words[None],
            text_attention_mask=padding,
            text_self_attention_masks=(groups[:, None] != groups)[None],
            text_position_ids=positions[None],
            **layout,
        )[:2]

        def logits(queries: Tensor) -> Tensor:
            return queries[0] @ read[0].T - 1e4 * padding.float()

        anchored, anchors = model.generate_encoder_output_proposals(seen, no_padding, self.shapes)
        best = logits(anchored).amax(1).topk(model.config.num_queries).indices
        shifts = model.encoder_output_bbox_embed(anchored.index_select(1, best))
        decoded = model.decoder(
            inputs_embeds=model.query_position_embeddings.weight[None],
            vision_encoder_hidden_states=seen,
            text_encoder_hidden_states=read,
            text_encoder_attention_mask=padding,
            reference_points=(shifts + anchors.clamp(max=1e4).index_select(1, best)).sigmoid(),
            **layout,
        )
        before = torch.logit(decoded.intermediate_reference_points[0, -2], 1e-5)
        boxes = (self.box_head(decoded.last_hidden_state[0]) + before).sigmoid()
        return box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1), logits(decoded.last_hidden_state).sigmoid()


def grounding_part(folder: Path, size: int) -> PartSpec:
    detector = load_pretrained(GroundingDinoForObjectDetection, folder)
    config = detector.config
    if not (config.two_stage and config.embedding_init_target and config.decoder_layers > 1):
        raise InputError(f"{folder} is not a two-stage Grounding DINO with learned queries, as published.")
    tokenizer = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    text = GroundingText(detector.model).eval()
    image = GroundingImage(detector.model, Normalize(*pixel_statistics(folder))).eval()
    caption = captions(tokenizer, {0: "person", 1: "space helmet", 2: "flag"}, config.max_text_len)[0]
    tokens, positions, groups = map(torch.from_numpy, caption.inputs)

    def feed_text(_: Image.Image) -> dict[str, Tensor]:
        return {"tokens": tokens, "positions": positions, "groups": groups}

    def feed_fusion(canvas: tuple[int, int], photo: Image.Image) -> dict[str, Tensor]:
        features = {"grounding_cells": image(stretched(photo, canvas)), "words": text(tokens, positions, groups)}
        return features | {"positions": positions, "groups": groups}

    graphs = [GraphSpec("grounding_text", text, feed_text, ("words",), ("compact",))]
    outputs = ("grounding_boxes", "token_scores")
    for side, canvas in canvases(size).items():
        fusion = GroundingFusion(detector, image.levels(torch.zeros(*canvas[::-1], 3))).eval()
        graphs += [
            GraphSpec(f"grounding_image_{side}", image, partial(feed_pixels, canvas), ("grounding_cells",), ("bf16",)),
            GraphSpec(f"grounding_{side}", fusion, partial(feed_fusion, canvas), outputs, ranked=(outputs,)),
        ]
    return PartSpec(graphs, GroundingSettings(config.max_text_len), {"tokenizer.json": tokenizer.to_str().encode()})
