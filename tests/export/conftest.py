"""The real build over tiny models, and a set to train on."""

import json
import shutil
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from export import graphs
from export.build import build
from runtime.datasets.coco import xywh
from tests.support import tiny_parts
from tests.support.checks import CAT, CUP


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """A context in which builds use tiny models. Exporting takes most of their time, so each graph is exported once."""
    home, exported, to_onnx = tmp_path_factory.mktemp("checkpoints"), {}, graphs.to_onnx

    def once(spec, inputs):
        weights = b"".join(each.numpy().tobytes() for each in spec.module.buffers())
        key = type(spec.module), spec.outputs, weights, *((name, each.shape) for name, each in inputs.items())
        key += (getattr(spec.module, "shape", None),)
        if key not in exported:
            exported[key] = to_onnx(spec, inputs)
        return exported[key]

    @contextmanager
    def installed():
        with pytest.MonkeyPatch.context() as patch:
            tiny_parts.install(patch, home)
            patch.setattr(graphs, "to_onnx", once)
            patch.setenv("OVDET_CACHE", str(home))
            yield

    return installed


@pytest.fixture
def build_tiny(tiny_models, tmp_path, caplog):
    """Builds or rebuilds `tmp_path / "out"`."""
    with tiny_models(), caplog.at_level("INFO", "ovdet"):
        yield partial(build, tmp_path / "out")


@pytest.fixture(scope="session")
def _tiny_default(tiny_models, tmp_path_factory):
    with tiny_models():
        return build(tmp_path_factory.mktemp("default"), target="cpu", size=256, sam_size=256, masks=False).folder


@pytest.fixture
def built(_tiny_default, build_tiny, tmp_path):
    """A default bundle without masks, in the place that `build_tiny` rebuilds."""
    shutil.copytree(_tiny_default, tmp_path / "out")
    return build_tiny()


@pytest.fixture
def head(tmp_path):
    """A user's head, with as much of one as the tiny exporter reads."""
    record = '{"format": 1, "classes": ["nut", "bolt"], "trained_on": [], "held_out": []}'
    save_file({"weights": torch.zeros(1)}, tmp_path / "head.safetensors", {"ovdet": record})
    return tmp_path / "head.safetensors"


@pytest.fixture
def folder(tmp_path, cat, coffee):
    """A labelled set of two photos, in which the spoon has no box."""
    (tmp_path / "images").mkdir()
    for name, photo in (("cat", cat), ("cup", coffee)):
        Image.fromarray(photo).save(tmp_path / f"images/{name}.png")
    labels = {
        "images": [{"id": 1, "file_name": "cat.png"}, {"id": 2, "file_name": "cup.png"}],
        "categories": [{"id": 7, "name": "cat"}, {"id": 9, "name": "cup"}, {"id": 11, "name": "spoon"}],
        "annotations": [
            {"image_id": 1, "category_id": 7, "bbox": xywh(CAT)},
            {"image_id": 2, "category_id": 9, "bbox": xywh(CUP)},
        ],
    }
    (tmp_path / "instances.json").write_text(json.dumps(labels))
    return tmp_path
