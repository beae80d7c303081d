"""Parity with torchvision, on seeded random weights. These say nothing about accuracy."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models
from torchvision.ops import MultiScaleRoIAlign

from export.models.rcnn import RPN_NMS, rcnn_part, roi_align
from export.options import BuildOptions
from export.parts import PARTS
from export.spec import stretched
from runtime import Engine, InputError
from runtime.bundle import Bundle
from runtime.pipeline.presets import Preset
from runtime.pipeline.stages.papers import KnownAndBackground
from tests.support.bundles import with_part
from tests.support.checks import assert_rows_match
from tests.support.tensorrt_rules import faults

CLASSES = ["nut", "bolt", "washer"]
SIZE = (256, 192)
# The names' real architectures, with fewer proposals so that the tests are quick.
FEWER = {"rpn_pre_nms_top_n_test": 100, "rpn_post_nms_top_n_test": 60}


@pytest.fixture(autouse=True)
def fewer_proposals(monkeypatch):
    get_model = models.get_model
    monkeypatch.setattr(models, "get_model", lambda name, **options: get_model(name, **options, **FEWER))


@torch.no_grad()
def random_rcnn(name, photo, classes=4):
    torch.manual_seed(0)
    model = models.get_model(
        name, weights_backbone=None, num_classes=classes, rpn_nms_thresh=RPN_NMS, min_size=192, max_size=256
    ).eval()
    norms = [each.train() for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for each in norms:
        each.momentum = 1.0
        each.weight.fill_(0.5)
        each.bias.fill_(0.5)
    model(as_input(photo))  # the batch norms take on the scale of the random features
    model.rpn.head.cls_logits.weight *= 10
    model.roi_heads.box_predictor.cls_score.weight *= 5
    return model.eval()


def as_input(photo):
    return [stretched(Image.fromarray(photo), SIZE).permute(2, 0, 1) / 255]


def test_grid_sample_equals_multi_scale_roi_align():
    torch.manual_seed(0)
    maps = [torch.randn(1, 3, 480 // stride, 640 // stride) for stride in (4, 8, 16, 32)]
    corners = torch.rand(200, 2, 2).sort(1).values.flatten(1) * torch.tensor([640, 480, 640, 480])
    boxes = torch.cat([corners, torch.tensor([[0, 0, 640, 480], [639, 479, 640, 480], [0, 0, 224, 224]])])
    pool = MultiScaleRoIAlign(list("0123"), 7, 2)
    expected = pool(dict(zip("0123", maps, strict=True)), [boxes], [(480, 640)])
    torch.testing.assert_close(roi_align(maps, boxes, pool, 480), expected, atol=2e-4, rtol=0)


def test_the_engine_matches_torchvision_and_tensorrt_builds_it(bundle, tmp_path, coffee, astronaut):
    name = "maskrcnn_resnet50_fpn_v2"
    model = random_rcnn(name, astronaut)
    torch.save({"model": model.state_dict()}, tmp_path / "mine.pth")
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfnut\r\nbolt\r\n\r\nwasher\r\n")
    options = {"detector": f"{name}={tmp_path / 'mine.pth'}", "detector_classes": tmp_path / "classes.txt"}
    built = with_part(bundle, tmp_path, "detector", target="tensorrt-rtx", precision="fp32", size=256, **options)
    assert Bundle.open(built).graph_file("detector_portrait", ".engine").stat().st_size > 0
    assert not faults(Bundle.open(built).graph_file("detector_portrait"))
    known_only = Preset("known only", (KnownAndBackground(label=False),), 512, threshold=0)
    with Engine(built, known_only, "cpu") as engine:
        for photo in (coffee, astronaut):
            with torch.no_grad():
                (expected,) = model(as_input(photo))
            found = engine.detect(stretched(Image.fromarray(photo), SIZE).numpy(), CLASSES)
            assert len(found) == len(expected["boxes"]) > 10
            wanted = expected["boxes"], expected["scores"], expected["labels"] - 1
            assert_rows_match(found.boxes, found.scores, found.class_ids, *wanted, pixels=0.1, score=1e-3)
    with Engine(built, "balanced", "cpu") as engine:
        assert engine.trained_classes(["Bolt", "saucer"]) == {"Bolt"}
        assert {"bolt", "cup"} == set(engine.detect(coffee, ["bolt", "cup"], 0).labels)


@torch.no_grad()
def test_published_weights_give_known_boxes_and_then_background(tmp_path, monkeypatch, coffee):
    name = "fasterrcnn_resnet50_fpn"
    model = random_rcnn(name, coffee, 91)
    model.roi_heads.box_predictor.cls_score.bias[[0, 1]] += torch.tensor([8.0, 7.0])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    file = tmp_path / "hub/checkpoints" / models.get_model_weights(name).DEFAULT.url.rsplit("/", 1)[1]
    file.parent.mkdir(parents=True)
    torch.save({key: each for key, each in model.state_dict().items() if "num_batches" not in key}, file)
    source = PARTS["detector"].source(BuildOptions(detector=name, size=256), set())
    part = source.exporter(*source.arguments(None))
    boxes, objectness, known = part.graphs[0].module(stretched(Image.fromarray(coffee), SIZE))[:3]
    (expected,) = model(as_input(coffee))
    named = torch.isin(expected["labels"], part.graphs[0].module.columns)  # COCO's ids have gaps
    count = int(named.sum())
    assert len(part.settings.classes) == 80 and 0 < count < 90
    np.testing.assert_allclose(known[:count].amax(1), expected["scores"][named], atol=0.002)
    assert not known[count:].any() and boxes[count].any() and objectness[count] > 0


def test_wrong_weights_are_named(tmp_path):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    torch.save({"roi_heads.box_predictor.cls_score.bias": torch.zeros(4)}, tmp_path / "mine.pth")
    with pytest.raises(InputError, match=r"has 3 classes.*--detector-classes"):
        rcnn_part(name, tmp_path / "mine.pth", None, 256)
    with pytest.raises(InputError, match="not the state_dict"):
        rcnn_part(name, tmp_path / "mine.pth", CLASSES, 256)
