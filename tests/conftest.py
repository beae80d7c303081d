"""Real bundles, a tiny one, and real photos. Only the first run builds the real ones, in .test_cache/."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from PIL import Image
from skimage import data

from runtime import Engine
from runtime.bundle.manifest import BUNDLE_FORMAT
from tests.support.samples import unpack

CACHE = Path(__file__).parents[1] / ".test_cache"
os.environ["OVDET_CACHE"] = str(CACHE)


def _built(**options):
    if os.environ.get("OVDET_TEST_NO_BUILD"):  # saves minutes while the graphs themselves are not being changed
        return options.get("out", CACHE / "bundle")
    from export.build import build

    return build(preset="accurate", **options).folder


@pytest.fixture(scope="session")
def rtx_build(request):
    """A build mostly uses one core, so this one runs beside the CPU one, if any selected test needs it."""
    wanted = any("rtx_bundle" in item.fixturenames for item in request.session.items)
    if not wanted or not find_spec("tensorrt_rtx") or os.environ.get("OVDET_TEST_NO_BUILD"):
        yield None
        return
    options = ["--preset", "accurate", "--target", "tensorrt-rtx", "--out", CACHE / "rtx"]
    with subprocess.Popen([sys.executable, CACHE.parent / "export/build_engines.py", *options]) as process:
        yield process
        process.terminate()


@pytest.fixture(scope="session")
def bundle(rtx_build):
    """The default CPU build of every part, in the place where `Engine()` looks."""
    return _built(target="cpu")


@pytest.fixture(scope="session")
def rtx_bundle(rtx_build):
    """Every part in FP16, with its TensorRT-RTX engine."""
    pytest.importorskip("tensorrt_rtx")
    assert rtx_build is None or rtx_build.wait() == 0
    return _built(target="tensorrt-rtx", out=CACHE / "rtx")


@pytest.fixture(scope="session")
def gpu_bundle():
    """Every part, for the best GPU library that is installed."""
    from export.targets import best_target

    if best_target() == "cpu":
        pytest.skip("needs a GPU with TensorRT or onnxruntime-gpu")
    return _built(out=CACHE / "gpu")


@pytest.fixture(scope="session")
def engines(bundle):
    """One shared Engine for each preset."""

    class Engines(dict):
        def __missing__(self, preset):
            return self.setdefault(preset, Engine(bundle, preset))

    opened = Engines()
    yield opened
    for each in opened.values():
        each.close()


@pytest.fixture(scope="session")
def engine(engines):
    return engines["fast"]


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory):
    """Every part and preset, with seeded weights. It needs no build and no torch, and its answers mean nothing."""
    return unpack(BUNDLE_FORMAT, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_engine(tiny_bundle):
    with Engine(tiny_bundle, "balanced") as opened:
        yield opened


@pytest.fixture(scope="session")
def cat():
    return data.chelsea()


@pytest.fixture(scope="session")
def coffee():
    return data.coffee()


@pytest.fixture(scope="session")
def astronaut():
    return data.astronaut()


@pytest.fixture
def cat_file(cat, tmp_path):
    Image.fromarray(cat).save(tmp_path / "cat.png")
    return tmp_path / "cat.png"
