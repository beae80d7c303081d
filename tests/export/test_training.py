import pytest
import torch
from PIL import Image

from export import train_rpn
from export.checkpoints import fetch
from export.models.backbone import Backbone, load_clip
from export.models.layers import overlaps
from export.models.rpn import RpnHead
from export.options import CLIP, HEAD, BuildOptions
from export.records import HEAD_FILE
from export.spec import stretched
from export.training import loop
from export.training.teacher import add_teacher_boxes
from export.training.views import Views
from runtime.datasets.coco import CocoSet
from tests.support.checks import CUP


def test_training_learns_and_resumes(folder, coffee, monkeypatch):
    steps, batch_of = [], Views.__getitem__

    def counted(views, step):
        steps.append(step)
        if len(steps) == 13:
            raise KeyboardInterrupt
        return batch_of(views, step)

    monkeypatch.setattr(Views, "__getitem__", counted)
    monkeypatch.setattr(loop, "_SAVE_EVERY", 10)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # batches are then made in this process
    with pytest.raises(KeyboardInterrupt):
        train_rpn.main(folder, folder / "head.safetensors", epochs=40, batch=2)
    train_rpn.main(folder, folder / "head.safetensors", epochs=40, batch=2)
    assert steps == [*range(13), *range(10, 40)] and not list(folder.glob("*.checkpoint"))
    record, head = HEAD_FILE.record(folder / "head.safetensors"), RpnHead.load(folder / "head.safetensors")
    assert (record["classes"], record["trained_on"]) == (["cat", "cup", "spoon"], ["cat", "cup"])
    backbone = Backbone(load_clip(str(fetch(CLIP))).visual)
    boxes, _ = head.propose(head(backbone(stretched(Image.fromarray(coffee), (448, 320))[None])))
    assert overlaps(boxes[0, :10], torch.tensor(CUP) * torch.tensor([448 / 600, 320 / 400] * 2)).max() > 0.5


def test_the_teacher_adds_only_what_the_labels_lack(folder):
    dataset = CocoSet.read(folder)
    images = add_teacher_boxes(dataset.images, list(dataset.classes), fetch(BuildOptions.detector), torch.device("cpu"))
    assert [image.class_ids.tolist() for image in images] == [[0], [1, 2]]


def test_the_shipped_head_is_small_and_names_its_images():
    record = HEAD_FILE.record(HEAD)
    assert HEAD.stat().st_size <= 10**7 and len(record["classes"]) == 80
    assert record["held_out"] and not set(record["held_out"]) & set(record["trained_on"])
