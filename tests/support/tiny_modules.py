"""Seeded networks of a few dozen weights, with the real ones' ports. Their outputs vary with every input."""

import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from torch.nn import functional

FEATURES = 6
WIDTH = 1024  # format 1's score weights are vectors of this length


def tokenizer():
    """Spells out every word that is not in a template."""
    letters = [*string.ascii_lowercase, *string.digits]
    words = ["[UNK]", "[CLS]", "[SEP]", ".", *letters, *(f"##{each}" for each in letters), "photo", "of", "this", "is"]
    made = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)])
    return made


class Seeded(nn.Module):
    def __init__(self, seed, **shapes):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        for name, shape in shapes.items():
            self.register_buffer(name, (16 * torch.randn(shape, generator=generator)).round() / 16)
        self.eval()


def embedded(features, side):
    """(N, FEATURES) -> unit rows (N, WIDTH). As in CLIP, text and pictures each keep to their own narrow cone."""
    rows = torch.cat([0.15 * features, torch.tensor(side).expand(len(features), 2)], 1)
    return functional.normalize(rows, dim=1).repeat(1, WIDTH // 8) * (8 / WIDTH) ** 0.5


TEXT, PICTURE = [1.0, 0.0], [0.5, 1.0]


def colours(pixels):
    """uint8 (H, W, 3) -> the colours (H * W / 1024, 3) of cells of 32 pixels."""
    return functional.avg_pool2d(pixels.float().permute(2, 0, 1)[None] / 64 - 2, 32)[0].flatten(1).T


def seen(cells, shape, boxes):
    """The colour at each box's centre, and its size: (N, 5). `shape` is the cells' rows and columns."""
    centres = (boxes[:, :2] + boxes[:, 2:] - 1)[None, None]
    colour = functional.grid_sample(cells.T.reshape(1, 3, *shape), centres, align_corners=False)[0, :, 0].T
    return torch.cat([colour, boxes[:, 2:] - boxes[:, :2]], 1)


def as_boxes(numbers):
    centres, halves = 0.5 + 0.25 * numbers[:, :2].tanh(), 0.15 + 0.1 * numbers[:, 2:].tanh()
    return torch.cat([centres - halves, centres + halves], 1)


class Words(Seeded):
    """Each token's features, from the tokens that it may see."""

    def __init__(self, seed):
        super().__init__(seed, table=(80, FEATURES))

    def states(self, tokens, positions, visible):
        return (visible @ (functional.embedding(tokens, self.table) * (1 + positions[:, None] / 16))).sin()


class PackedText(Words):
    def forward(self, tokens, positions, hidden):
        return embedded(self.states(tokens, positions, 1 - hidden), TEXT)


class CropText(Words):
    def forward(self, tokens):
        return embedded(self.states(tokens[0], torch.arange(tokens.shape[1]), torch.ones(tokens.shape)), TEXT)


class GroundingText(Words):
    def forward(self, tokens, positions, groups):
        return self.states(tokens, positions, (groups[:, None] == groups).float())


class Cells(nn.Module):
    def forward(self, pixels):
        cells = colours(pixels)
        return cells, cells.sin(), cells.cos()


class Source(Seeded):
    """A box source. With three cues it is the RPN, which also gives proposals and cells."""

    def __init__(self, seed, cues, classes):
        super().__init__(seed, anchors=(300, 4), move=(5, 4), cues=(5, cues), classes=(5, classes))

    def forward(self, pixels):
        cells, shape = colours(pixels), (pixels.shape[0] // 32, pixels.shape[1] // 32)
        features = seen(cells, shape, as_boxes(self.anchors))
        boxes, features = as_boxes(self.anchors + 0.1 * features @ self.move), features[:100]
        source = boxes[:100], (features @ self.cues).sigmoid(), (3 * (features @ self.classes).sin() - 2.5).sigmoid()
        return (*source, boxes, cells, cells.sin(), cells.cos()) if self.cues.shape[1] == 3 else source


class Regions(Seeded):
    def __init__(self, seed, shape):
        super().__init__(seed, mix=(5, FEATURES))
        self.shape = shape

    def forward(self, cells, keys, values, boxes, background_words):
        embeddings = embedded((seen(cells + keys * values, self.shape, boxes) @ self.mix).sin(), PICTURE)
        return embeddings, 100 * embeddings @ background_words


class CropImage(Seeded):
    def __init__(self, seed):
        super().__init__(seed, mix=(3, FEATURES))

    def forward(self, pixels):
        return embedded((colours(pixels) @ self.mix).sin(), PICTURE)


class OwlImage(Seeded):
    def __init__(self, seed, side):
        super().__init__(seed, mix=(3, FEATURES), anchors=(side * side, 4))
        self.side = side

    def forward(self, patches, places):
        features = ((patches.float().unflatten(1, (-1, 3)).mean(1) / 64 - 2) @ self.mix).sin()
        grid = torch.cartesian_prod(*[torch.arange(self.side) + 0.5] * 2).flip(1)
        centres, own = functional.embedding(places, grid), functional.embedding(places, self.anchors)
        halves = 1.5 + (own[:, :2] + features[:, :2]).tanh()
        boxes = torch.cat([centres - halves, centres + halves], 1) / self.side
        return boxes, 60 * embedded(features, PICTURE), own[:, 2:3] - 27


class Colours(nn.Module):
    def forward(self, pixels):
        return colours(pixels)


class SamDecoder(Seeded):
    """Each box's four masks are discs around its centre, whose edges depend on the colours."""

    def __init__(self, seed, side):
        super().__init__(seed, mix=(5, 4))
        self.shape = side, side

    def forward(self, corners, tokens):
        features = (seen(tokens, self.shape, corners) @ self.mix).T
        grid = torch.cartesian_prod(*[(torch.arange(16) + 0.5) / 16] * 2).flip(1)
        offsets = (grid - (corners[:, None, :2] + corners[:, None, 2:]) / 2).square().sum(2)
        radii = (corners[:, 2] - corners[:, 0]) * (0.3 + 0.2 * features.sigmoid())
        return 20 * (radii[..., None].square() - offsets).unflatten(2, (16, 16)), (1 + features).sigmoid()


class GroundingFusion(Seeded):
    def __init__(self, seed, shape):
        super().__init__(seed, anchors=(30, 4), mix=(5, FEATURES))
        self.shape = shape

    def forward(self, cells, words, positions, groups):
        features = (seen(cells, self.shape, as_boxes(self.anchors)) @ self.mix).sin()
        logits = features @ words.T - 1 - positions / 16 - 1e4 * (groups < 0).float()
        return as_boxes(self.anchors + 0.1 * features[:, :4]), logits.sigmoid()
