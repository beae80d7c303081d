"""What users stored with a release must open in every later one. Add samples; never replace them."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from export.models.rpn import RpnHead
from runtime import Vocabulary
from runtime.bundle import Bundle
from tests.support.checks import CAT, assert_finds

STORED = Path(__file__).parent / "stored"


def test_vocabulary_format_1(engine, cat):
    vocabulary = Vocabulary.load(STORED / "vocabulary-1.npz")
    assert vocabulary.names == ("pet", "Pet", "café") and vocabulary.phrases == (("cat", "tabby cat"), ("café",))
    assert vocabulary.looks.any(1).tolist() == [False, True]
    assert_finds(engine.detect(cat, vocabulary), "pet", CAT)


def test_bundle_format_1_has_what_the_runtime_is_tested_with(bundle, tmp_path):
    """The sample is a manifest with its long lists cut short; the graphs are too large to keep."""
    shutil.copy(STORED / "bundle-1.json", tmp_path / "manifest.json")
    old, new = Bundle.open(tmp_path), Bundle.open(bundle)
    for name, part in new.parts.items():
        assert part.info.keys() <= old.part(name).info.keys()
        assert part.checksums.keys() <= old.part(name).checksums.keys()
        for graph, described in part.graphs.items():
            assert (described.inputs, described.outputs) == (old.graph(graph).inputs, old.graph(graph).outputs)


def test_head_format_1(tmp_path):
    """The sample holds a head's record and the shapes of its tensors."""
    sample = json.loads((STORED / "head-1.json").read_text())
    tensors = {name: torch.ones(shape, dtype=torch.float16) for name, shape in sample["shapes"].items()}
    save_file(tensors, tmp_path / "head", {"ovdet": json.dumps(sample["record"])})
    head = RpnHead.load(tmp_path / "head")
    assert head.classes == ["nut", "bolt"] and all((each == 1).all() for each in head.parameters())
