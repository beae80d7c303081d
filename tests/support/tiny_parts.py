"""Stand-ins for the checkpoints and their exporters, so that the real build makes a whole bundle in seconds."""

import io
import json
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from export.checkpoints import weights_digest
from export.models.regions import Match
from export.records import HEAD_FILE
from export.spec import SOURCE_OUTPUTS, GraphSpec, PartSpec, canvases
from runtime.bundle import settings
from runtime.bundle.shapes import CHUNK, REGIONS
from runtime.errors import InputError
from runtime.vocabulary.captions import captions
from runtime.vocabulary.packing import pack
from runtime.vocabulary.text import average_templates
from tests.support import tiny_modules as tiny

TEMPLATES = ("a photo of a {}", "this is a {}.")
DETECTOR_CLASSES = ["person", "cat", "cup", "couch", "nut"]
BACKGROUND = {
    "groups": [["person", "human"], ["cat"], ["dog"], ["cup"], ["couch", "sofa"], ["kettle"], ["drum"], ["wall"]],
    "kinds": [["woman"], ["animal"], ["animal"], [], [], [], [], []],
    "things": [True] * 7 + [False],
}
_CELLS = ("cells", "keys", "values")
_PATCH, _SIDE = 4, 8


def fetch(home, checkpoint):
    """A folder under `home` for a Hub name, whose weights are that name. A local folder stands for itself."""
    if Path(checkpoint).is_dir():
        return Path(checkpoint)
    if checkpoint.count("/") != 1:
        raise InputError(f"Cannot get the checkpoint {checkpoint!r}.")
    folder = home / checkpoint
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_text(checkpoint)
    (folder / "config.json").write_text(json.dumps({"model_type": "owlvit" if "owl" in checkpoint else folder.name}))
    return folder


def _seed(path):
    return zlib.crc32((path / "model.safetensors" if path.is_dir() else path).read_bytes())


def _pixels(size, photo):
    """The photo as a few flat blocks, which keeps the probes small."""
    return {"pixels": torch.tensor(np.asarray(photo.resize((4, 4)).resize(size, Image.Resampling.NEAREST)))}


def _grid(canvas):
    return canvas[1] // 32, canvas[0] // 32


def _boxes(count):
    return tiny.as_boxes(torch.eye(4)).repeat(count // 4, 1)


def _text(graph, folder, limit, **more):
    module, tokenizer = tiny.PackedText(_seed(folder)), tiny.tokenizer()
    sentences = [tokenizer.encode(each.format(group[0])).ids for each in TEMPLATES for group in BACKGROUND["groups"]]
    states = np.zeros((len(sentences), tiny.WIDTH), np.float32)
    for each in pack(sentences):
        inputs = dict(zip(("tokens", "positions", "hidden"), map(torch.from_numpy, each.inputs), strict=True))
        states[each.sentences] = module(**inputs).numpy()[each.ends]
    np.save(background := io.BytesIO(), average_templates(states, len(TEMPLATES)))
    files = {"tokenizer.json": tokenizer.to_str().encode(), "background.npy": background.getvalue()}
    tower = settings.TextTower(graph, weights_digest([folder]), TEMPLATES, limit, **more)
    return GraphSpec(graph, module, lambda _: inputs, (f"{graph}_states",)), tower, files


def text_part(_, folder):
    graph, tower, files = _text("text", folder, 77)
    return PartSpec([graph], settings.ClipSettings(tower, settings.Background(**BACKGROUND), 100.0), files)


def _region_graphs(clip, module, outputs, name, prefix, size, background):
    words, graphs = torch.from_numpy(background).T.contiguous(), []

    def cells(canvas, photo):
        found = dict(zip(_CELLS, tiny.Cells()(**_pixels(canvas, photo)), strict=True))
        return {n: each.contiguous() for n, each in found.items()} | {
            "boxes": _boxes(REGIONS),
            "background_words": words,
        }

    for side, canvas in canvases(size).items():
        regions = tiny.Regions(_seed(clip), _grid(canvas))
        graphs += [
            GraphSpec(f"{name}_{side}", module, partial(_pixels, canvas), outputs),
            GraphSpec(f"{prefix}regions_{side}", regions, partial(cells, canvas), ("embeddings", "background")),
        ]

    def chunk(photo):
        embeddings, logits = regions(**cells(canvas, photo))
        classes = {"words": words[:, :1].repeat(1, CHUNK), "rivals": torch.ones(len(background), CHUNK)}
        return {"embeddings": embeddings, "background": logits} | classes

    return [*graphs, GraphSpec(f"{prefix}match", Match().eval(), chunk, ("match",))]


def clip_part(clip, background):
    graphs = _region_graphs(clip, tiny.Cells().eval(), _CELLS, "clip", "clip_", 128, background)
    return PartSpec(graphs, settings.RegionSettings())


def rpn_part(clip, head, size, background):
    record = HEAD_FILE.record(head)
    module = tiny.Source(_seed(head), 3, len(record["classes"]))
    graphs = _region_graphs(clip, module, (*SOURCE_OUTPUTS, "proposals", *_CELLS), "rpn", "", size, background)
    seen = record["trained_on"] + record["held_out"]
    return PartSpec(graphs, settings.SourceSettings(record["classes"], ("proposal", "objectness", "fit"), seen=seen))


def detr_part(folder, size, large):
    module = tiny.Source(_seed(folder), 1, len(DETECTOR_CLASSES))
    graphs = [
        GraphSpec(f"{prefix}_{side}", module, partial(_pixels, canvas), SOURCE_OUTPUTS)
        for prefix, more in [("detector", 0)] + [("detector_large", 64)] * large
        for side, canvas in canvases(size + more).items()
    ]
    return PartSpec(graphs, settings.SourceSettings(DETECTOR_CLASSES, ("objectness",), SOURCE_OUTPUTS))


def crops_part(folder):
    tokens = {"tokens": torch.arange(64, dtype=torch.int32)[None]}
    graphs = [
        GraphSpec("crop_image", tiny.CropImage(_seed(folder)), partial(_pixels, (32, 32)), ("crop_embedding",)),
        GraphSpec("crop_text", tiny.CropText(_seed(folder)), lambda _: tokens, ("crop_words",)),
    ]
    tower = settings.TextTower("crop_text", weights_digest([folder]), TEMPLATES[:1], 64, 2)
    files = {"tokenizer.json": tiny.tokenizer().to_str().encode()}
    return PartSpec(graphs, settings.CropSettings(tower, 60.0, -28.0), files)


def sam_part(folder, size):
    def prompts(photo):
        return {"corners": _boxes(4), "sam_tokens": encoder(**_pixels((size, size), photo)).contiguous()}

    encoder = tiny.Colours().eval()
    graphs = [
        GraphSpec("sam_encoder", encoder, partial(_pixels, (size, size)), ("sam_tokens",)),
        GraphSpec("sam_decoder", tiny.SamDecoder(_seed(folder), size // 32), prompts, ("mask_logits", "mask_quality")),
    ]
    return PartSpec(graphs, settings.SamSettings(stretch=4.0, stability=0.9))


def grounding_part(folder, size):
    text, caption = tiny.GroundingText(_seed(folder)), captions(tiny.tokenizer(), {0: "cat", 1: "flag"}, 24)[0]
    tokens, positions, groups = map(torch.from_numpy, caption.inputs)
    layout = {"positions": positions, "groups": groups}

    def fused(canvas, photo):
        cells = tiny.colours(**_pixels(canvas, photo)).contiguous()
        return {"grounding_cells": cells, "words": text(tokens, **layout)} | layout

    graphs = [GraphSpec("grounding_text", text, lambda _: {"tokens": tokens} | layout, ("words",))]
    for side, canvas in canvases(size).items():
        fusion = tiny.GroundingFusion(_seed(folder), _grid(canvas))
        graphs += [
            GraphSpec(f"grounding_image_{side}", tiny.Colours().eval(), partial(_pixels, canvas), ("grounding_cells",)),
            GraphSpec(f"grounding_{side}", fusion, partial(fused, canvas), ("grounding_boxes", "token_scores")),
        ]
    return PartSpec(graphs, settings.GroundingSettings(24), {"tokenizer.json": tiny.tokenizer().to_str().encode()})


def owl_part(files, names, *_):
    from export.models.owl import OwlMatch

    folder = files[0]
    text, tower, files = _text("owl_text", folder, 24, latin_only=True)
    image, outputs, graphs = tiny.OwlImage(_seed(folder), _SIDE), ("owl_boxes", "owl_embeddings", "owl_biases"), [text]

    def patches(count, photo):
        pixels = _pixels((_PATCH * _PATCH, count), photo)["pixels"].flatten(1)
        return {"patches": pixels, "places": torch.arange(count, dtype=torch.int32)}

    def match(count, photo):
        found = dict(zip(outputs[1:], image(**patches(count, photo))[1:], strict=True))
        return found | {"owl_words": tiny.embedded(torch.ones(CHUNK, tiny.FEATURES), tiny.TEXT).T.contiguous()}

    for name in names:
        count = {"owl_small": 30, "owl_medium": 48}.get(name, _SIDE**2)
        graphs += [
            GraphSpec(name, image, partial(patches, count), outputs),
            GraphSpec(f"{name}_match", OwlMatch().eval(), partial(match, count), ("owl_logits",)),
        ]
    own = settings.OwlSettings(tower, settings.Background(**BACKGROUND), _PATCH, _SIDE, ["person", "cat", "cup"])
    return PartSpec(graphs, own, files)


def install(patch, home):
    """Make the build use these stand-ins. `patch` is a MonkeyPatch, and the checkpoints go under `home`."""
    patch.setattr("export.parts.fetch", partial(fetch, home))
    patch.setattr("export.parts._clip", Path)
    for exporter in (owl_part, text_part, clip_part, rpn_part, detr_part, crops_part, sam_part, grounding_part):
        patch.setattr(f"export.parts.{exporter.__name__}", exporter, raising=False)
