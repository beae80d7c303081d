"""SAM and SAM 2 as an image encoder and a decoder that takes several boxes at once.

Feature maps are kept as tokens, (cells, channels), and the decoder's two 2x2 upscalings as extra axes of each
cell. They are then plain matrix products, and no map is ever repeated for each box.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers import Sam2Model, SamModel

from export.checkpoints import load_pretrained, model_type, pixel_statistics
from export.models.layers import Normalize
from export.spec import GraphSpec, PartSpec, feed_pixels, stretched
from runtime.bundle.settings import SamSettings
from runtime.errors import InputError


class SamEncoder(nn.Module):
    """uint8 pixels (S, S, 3) -> tokens (N, 256) and, for SAM 2, detail (N, 4, 64) and (N, 4, 4, 32)."""

    def __init__(self, model: Any, normalize: Normalize) -> None:
        super().__init__()
        self.model, self.normalize = model, normalize

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        model, image = self.model, self.normalize(pixels)
        no_mask = model.prompt_encoder.no_mask_embed.weight
        if isinstance(model, SamModel):
            return (model.vision_encoder(image).last_hidden_state[0].flatten(1).T + no_mask,)
        finest, fine, coarse = model.vision_encoder(image).fpn_hidden_states
        side = coarse.shape[-1]
        fine = model.mask_decoder.conv_s1(fine).reshape(-1, side, 2, side, 2).permute(1, 3, 2, 4, 0)
        finest = model.mask_decoder.conv_s0(finest).reshape(-1, side, 2, 2, side, 2, 2).permute(1, 4, 2, 5, 3, 6, 0)
        tokens = coarse[0].flatten(1).T + (no_mask + model.no_memory_embedding[0])
        return tokens, fine.reshape(side**2, 4, -1), finest.reshape(side**2, 4, 4, -1)


def _attend(attention: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Tokens are (B, T, C), where B is 1 for those that all boxes share."""
    query, key, value = (
        layer(each).unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
        for layer, each in ((attention.q_proj, query), (attention.k_proj, key), (attention.v_proj, value))
    )
    mixed = (query @ key.transpose(2, 3) * attention.scaling).softmax(-1) @ value
    return (getattr(attention, "o_proj", None) or attention.out_proj)(mixed.transpose(1, 2).flatten(2))


def _upscale(layer: Any, tokens: Tensor) -> Tensor:
    """A 2x2 transposed convolution: (..., C) -> (..., 4, C')."""
    return (tokens @ layer.weight.permute(0, 2, 3, 1).flatten(1) + layer.bias.repeat(4)).unflatten(-1, (4, -1))


class SamDecoder(nn.Module):
    """Boxes (B, 4; 0 to 1) and the encoder's outputs -> logits (4, B, S/4, S/4) and their estimated IoU (4, B).

    The first of a box's four masks is SAM's single answer, and the others are its alternatives.
    """

    directions: Tensor
    corner_kinds: Tensor
    before: Tensor
    after: Tensor
    grid: Tensor

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.decoder, self.size, self.side = model.mask_decoder, size, size // 16
        prompts = model.prompt_encoder
        before = [self.decoder.iou_token.weight, self.decoder.mask_tokens.weight]
        if isinstance(model, SamModel):
            kinds = torch.cat([prompts.point_embed[index].weight for index in (2, 3)])
            after = kinds[:0]
        else:
            kinds, after = prompts.point_embed.weight[2:4], prompts.not_a_point_embed.weight
            before.insert(0, self.decoder.obj_score_token.weight)
        self.quality_token = len(before) - 2
        self.register_buffer("directions", 2 * math.pi * prompts.shared_embedding.positional_embedding)
        self.register_buffer("corner_kinds", kinds.clone())
        self.register_buffer("before", torch.cat(before))
        self.register_buffer("after", after.clone())
        centres = (torch.arange(self.side) + 0.5) / self.side
        self.register_buffer("grid", self._position(torch.cartesian_prod(centres, centres).flip(1))[None])

    def _position(self, points: Tensor) -> Tensor:
        # Not a matrix product, which would run in half precision.
        x, y = (2 * points - 1).chunk(2, -1)
        angles = x * self.directions[0] + y * self.directions[1]
        return torch.cat([angles.sin(), angles.cos()], -1)

    def forward(
        self, corners: Tensor, tokens: Tensor, fine: Tensor | None = None, finest: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        decoder, count = self.decoder, len(corners)
        points = self._position(corners.view(count, 2, 2) + 0.5 / self.size) + self.corner_kinds
        pieces = [self.before.expand(count, -1, -1), points, self.after.expand(count, -1, -1)]
        queries = prompt = torch.cat([each for each in pieces if each.shape[1]], 1)
        cells = tokens[None]
        for layer in decoder.transformer.layers:
            if layer.skip_first_layer_pe:
                queries = _attend(layer.self_attn, queries, queries, queries)
            else:
                queries = queries + _attend(layer.self_attn, queries + prompt, queries + prompt, queries)
            queries, placed = layer.layer_norm1(queries), cells + self.grid
            queries = layer.layer_norm2(
                queries + _attend(layer.cross_attn_token_to_image, queries + prompt, placed, cells)
            )
            queries = layer.layer_norm3(queries + layer.mlp(queries))
            cells = layer.layer_norm4(
                cells + _attend(layer.cross_attn_image_to_token, placed, queries + prompt, queries)
            )
        final = _attend(decoder.transformer.final_attn_token_to_image, queries + prompt, cells + self.grid, cells)
        queries = decoder.transformer.layer_norm_final_attn(queries + final)

        norm = decoder.upscale_layer_norm
        detail = _upscale(decoder.upscale_conv1, cells)
        detail = detail if fine is None else detail + fine
        detail = functional.gelu(functional.layer_norm(detail, norm.weight.shape, norm.weight, norm.bias, norm.eps))
        detail = _upscale(decoder.upscale_conv2, detail)
        detail = functional.gelu(detail if finest is None else detail + finest)
        weights = [
            layers(queries[:, self.quality_token + 1 + index])
            for index, layers in enumerate(decoder.output_hypernetworks_mlps)
        ]
        logits = (detail.flatten(1, 3) @ torch.stack(weights, 2)).view(count, self.side, self.side, 4, 4, -1)
        logits = logits.flatten(0, 1).unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(6, 0, 2, 4, 1, 3, 5)
        logits = logits.reshape(len(weights), count, 4 * self.side, 4 * self.side)
        return logits, decoder.iou_prediction_head(queries[:, self.quality_token]).T


def sam_part(folder: Path, size: int) -> PartSpec:
    """`size` is SAM 2's input; the original SAM has a fixed one."""
    kind = model_type(folder)
    if kind not in ("sam", "sam2", "sam2_video"):
        raise InputError(f"--sam needs a SAM or SAM 2 checkpoint, and {folder} is a {kind!r} one.")
    model = load_pretrained(SamModel if kind == "sam" else Sam2Model, folder)
    outputs: tuple[str, ...] = ("sam_tokens", "sam_fine", "sam_finest")
    if kind == "sam":
        size, outputs = model.config.vision_config.image_size, outputs[:1]
    else:  # bicubic resizing of the position table does not export exactly, and is the same for every image
        trunk = model.vision_encoder.backbone
        table = trunk._get_pos_embed((size // 4, size // 4))
        trunk._get_pos_embed = lambda _: table
    encoder = SamEncoder(model, Normalize(*pixel_statistics(folder))).eval()

    def prompts(photo: Image.Image) -> dict[str, Tensor]:
        # Four objects of the sample photo. Their number is the decoder's batch size.
        corners = [[0.04, 0.03, 0.72, 1.0], [0.54, 0.67, 0.99, 1.0], [0.69, 0.0, 0.92, 0.57], [0.3, 0.03, 0.58, 0.37]]
        features = zip(outputs, encoder(stretched(photo, (size, size))), strict=True)
        return {"corners": torch.tensor(corners)} | {name: each.contiguous() for name, each in features}

    graphs = [
        GraphSpec("sam_encoder", encoder, partial(feed_pixels, (size, size)), outputs, cpu=("compact+bf16",)),
        GraphSpec("sam_decoder", SamDecoder(model, size).eval(), prompts, ("mask_logits", "mask_quality"), ("bf16",)),
    ]
    # SAM was trained on padded pictures, and SAM 2 on stretched ones.
    # Only SAM 2 turns to an alternative when its single answer is unsure.
    settings = SamSettings(stretch=1.0, stability=0.0) if kind == "sam" else SamSettings(stretch=4.0, stability=0.98)
    return PartSpec(graphs, settings)
