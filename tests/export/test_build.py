import hashlib
import json
import os
import shutil
from collections import defaultdict
from dataclasses import replace

import onnx_ir
import pytest
import torch
from torch import nn

from export import graphs, parts
from export.build import build
from export.spec import GraphSpec, PartSpec, feed_pixels
from runtime import BundleError, InputError
from runtime.bundle import Bundle
from runtime.bundle.settings import RegionSettings
from tests.support.bundles import linked_copy


@pytest.mark.skipif(bool(os.environ.get("OVDET_TEST_NO_BUILD")), reason="the bundle may be out of date")
def test_a_second_build_changes_nothing(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("export.part_builder.GraphBuilder", lambda *_: pytest.fail("a part was built again"))
    assert build(linked_copy(bundle, tmp_path), preset="fast").parts == Bundle.open(bundle).parts


def test_the_default_build_is_quantized(bundle):
    built = Bundle.open(bundle)
    for family in ("rpn", "regions", "clip", "clip_regions", "detector"):
        assert built.graph(f"{family}_landscape").precision == built.graph(f"{family}_portrait").precision == "int8"
    assert all(built.graph(name).precision.startswith("int8") for name in ("crop_image", "owl_small", "owl_large"))
    assert built.graph("rpn_portrait").inputs == {"pixels": ((640, 480, 3), "uint8")}


def megabytes(bundle, name):
    part = bundle.part(name)
    return sum(file.stat().st_size for file in (bundle.folder / part.folder).iterdir()) / 1e6


def test_sizes(bundle):
    built = Bundle.open(bundle)
    heavier = [file for grid in ("medium", "large") for file in bundle.glob(f"{built.part('owl').folder}/owl_{grid}*")]
    only_theirs = sum(file.stat().st_size for file in heavier if file.suffix != ".weights") / 1e6
    assert megabytes(built, "owl") - only_theirs <= 200, "`fast` without masks"
    assert sum(megabytes(built, name) for name in built.parts if name != "crops") <= 627, "the default bundle"


def test_weights_are_stored_once_and_text_towers_in_16_bits(bundle):
    built = Bundle.open(bundle)
    for part in built.parts.values():
        owners = defaultdict(set)
        for name in part.graphs:
            for value in onnx_ir.load(built.graph_file(name)).graph.initializers.values():
                tensor = value.const_value
                if tensor.size >= 2**16:
                    owners[hashlib.sha1(tensor.tobytes()).digest()].add((tensor.location, tensor.offset))
                    assert tensor.dtype.itemsize <= 2 or not name.endswith("text")
        assert owners and all(len(places) == 1 for places in owners.values())
    for first, second in [(f"{each}_landscape", f"{each}_portrait") for each in ("rpn", "clip", "detector")]:
        folder = bundle / built.part_of(first).folder
        own = {name: sum(each.stat().st_size for each in folder.glob(f"{name}.weights")) for name in (first, second)}
        assert own[second] < 0.1 * own[first]


def test_tensorrt_rtx_builds_every_graph(rtx_bundle):
    built = Bundle.open(rtx_bundle)
    assert list(built.parts) == ["owl", "text", "clip", "rpn", "detector", "crops", "sam"]
    for part in built.parts.values():
        for name, graph in part.graphs.items():
            assert built.graph_file(name, ".engine").stat().st_size > 0
            assert graph.precision == ("fp32" if name.endswith("match") else "fp16")


class Small(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
        self.first.weight.data *= gain

    def forward(self, pixels):
        return self.second(self.first(pixels.float().permute(2, 0, 1)[None]).relu())


@pytest.fixture
def build_small(tmp_path, monkeypatch):
    """Runs the real build on a two-layer network."""
    (tmp_path / "weights").touch()

    def run(gain=1.0, target="cpu", **options):
        spec = GraphSpec("small", Small(gain).eval(), lambda photo: feed_pixels((32, 32), photo), ("map",), ("int8",))
        source = parts.Source(
            "small", [tmp_path / "weights"], lambda: PartSpec([spec], RegionSettings()), lambda _: (), gain
        )
        monkeypatch.setattr("export.build.wanted", lambda *_: (["small"], set()))
        monkeypatch.setitem(parts.PARTS, "small", parts.Row(("calibration",), lambda *_: source))
        return build(tmp_path / "out", target=target, **options)

    return run


@pytest.mark.parametrize("target", ["cpu", "tensorrt-rtx"])
def test_int8_needs_ranges_and_tensorrt_takes_it(build_small, cat_file, target):
    assert build_small(target=target, precision="int8").graph("small").precision in ("fp32", "fp16")
    calibrated = build_small(target=target, precision="int8", calibration=cat_file.parent)
    assert calibrated.graph("small").precision == "int8"


def test_a_graph_that_overflows_fp16_is_rebuilt_in_fp32(build_small):
    assert build_small(1.0, "cuda").graph("small").precision == "fp16"
    assert build_small(1e7, "cuda").graph("small").precision == "fp32"


def test_a_wrong_or_interrupted_build_leaves_the_old_bundle_whole(build_small, monkeypatch):
    old = build_small()
    to_onnx = graphs.to_onnx
    monkeypatch.setattr(graphs, "to_onnx", lambda spec, feed: to_onnx(replace(spec, module=Small(3).eval()), feed))
    with pytest.raises(BundleError, match="does not match PyTorch"):
        build_small(2.0)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(graphs, "to_onnx", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_small(2.0)
    assert Bundle.open(old.folder).graph_file("small") == old.graph_file("small")


def test_a_build_repairs_damage_and_leaves_other_files_alone(build_small):
    old = build_small()
    (old.folder / "mine").mkdir()
    old.graph_file("small").write_bytes(b"")
    new = build_small()
    assert new.graph_file("small").stat().st_size and (old.folder / "mine").exists()
    assert not (old.folder / old.part("small").folder).exists()
    shutil.rmtree(new.folder / new.part("small").folder)
    (old.folder / "manifest.json").write_text(json.dumps({"name": "a web app"}))
    with pytest.raises(InputError, match="another program"):
        build_small()


@pytest.mark.parametrize("options", [{"size": 500}, {"sam_size": 100}, {"precision": "fp16"}])
def test_bad_options(options, tmp_path):
    with pytest.raises(InputError, match="--"):
        build(tmp_path, target="cpu", **options)
