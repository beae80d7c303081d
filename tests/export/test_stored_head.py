"""A head that a release trained must give the same outputs in every later one. Add samples; never replace them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from export.models.rpn import RpnHead
from export.records import HEAD_FILE

STORED = Path(__file__).parents[1] / "stored"


def seeded_head(version, folder):
    """The sample holds a head's record and its tensors' shapes. RandomState's numbers are the same in every NumPy."""
    sample, random = json.loads((STORED / f"head-{version}.json").read_text()), np.random.RandomState(0)
    tensors = {}
    for name, shape in sample["shapes"].items():
        if len(shape) > 1:
            values = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        else:
            values = random.uniform(-0.2, 0.2, shape) + name.endswith(("weight", "running_var"))
        tensors[name] = np.array(values, np.float16 if shape else np.int64)
    save_file(tensors, folder / "head", {"ovdet": json.dumps(sample["record"])})
    return RpnHead.load(folder / "head")


def outputs(head):
    random = np.random.RandomState(1)
    shapes = (1, 512, 32, 40), (1, 1024, 16, 20), (1, 2048, 8, 10)
    dense = head([torch.from_numpy(random.normal(size=shape)).float() for shape in shapes])
    proposals, scores = head.propose(dense)
    one_for_each_level = torch.tensor([[[10.0, 20, 60, 50], [100, 30, 250, 200], [0, 0, 320, 256]]])
    found = {"logits": dense.logits, "proposals": proposals[:, :10], "scores": scores[:, :10]}
    return {
        name: each.numpy() for name, each in (found | head.refine(dense.pyramid, one_for_each_level)._asdict()).items()
    }


@pytest.mark.parametrize("version", range(1, HEAD_FILE.format + 1))
def test_a_stored_head_gives_its_stored_outputs(version, tmp_path):
    head = seeded_head(version, tmp_path)
    assert head.classes == ["nut", "bolt"]
    with np.load(STORED / f"head-{version}.npz") as expected:
        for name, found in outputs(head).items():
            np.testing.assert_allclose(found, expected[name], rtol=1e-3, atol=1e-3, err_msg=name)
