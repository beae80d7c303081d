"""Options and shared fixtures. docs/benchmarks.md describes each benchmark."""

import json
import platform
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

from export.background import read_background
from export.build import build
from export.options import CLIP, HEAD
from export.records import HEAD_FILE
from runtime import Engine
from runtime.backends.libraries import cpu_name
from runtime.bundle import Bundle
from runtime.cache import cache_folder
from runtime.datasets.coco import CocoSet
from runtime.datasets.evaluation import unseen
from runtime.pipeline.presets import choose_preset

_TABLES = []
_AP = defaultdict(lambda: defaultdict(dict))  # a folder of sets -> a row of the tables -> a set -> its AP


def pytest_addoption(parser):
    add = parser.getgroup("ovdet").addoption
    add(
        "--data",
        action="append",
        default=[],
        help="A COCO-format folder, a label file in one, or a folder of such folders. Repeatable.",
    )
    add("--images", type=int, help="Use only the first so many images of each set.")
    add("--examples", type=Path, help="A COCO-format folder to cut example prompts from.")
    add("--categories", type=Path, help="LVIS's categories as JSON, for the 1,203-class timings.")
    add("--bundle", type=Path, help="An `accurate` bundle. Default: one is built in the cache.")
    add("--backend", default="auto")
    add("--clip", default=CLIP, help="Where CLIP RN50 is, for the PyTorch models.")
    add("--long", action="store_true", help="Also run the benchmarks that take many minutes each.")


def pytest_generate_tests(metafunc):
    if "dataset" in metafunc.fixturenames:
        given = [Path(each) for each in metafunc.config.getoption("data")]
        paths = [each for path in given for each in sorted(n.parent for n in path.glob("*/instances.json")) or [path]]
        metafunc.parametrize("dataset", paths, indirect=True, ids=[each.stem for each in paths], scope="session")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("long"):
        pytest.skip("needs --long")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"\n{cpu_name()}, {platform.platform()}")
    for table in _TABLES:
        terminalreporter.write_line(table)
    for folder, rows in _AP.items():
        means = {name: own | {"mean": float(np.mean(list(own.values())))} for name, own in rows.items()}
        terminalreporter.write_line(_table(f"AP on the sets in {folder.name}", means))


def _table(title, rows):
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, row in rows.items():
        cells = (row.get(column, "") for column in columns)
        lines.append([name, *(f"{each:.4g}" if isinstance(each, float) else str(each) for each in cells)])
    return "\n".join([f"\n{title}\n", *(f"| {' | '.join(each)} |" for each in lines)])


@pytest.fixture
def report(request):
    """Takes a title and rows, {name: {column: value}}, to print as a table when the run ends."""

    def add(title, rows):
        _TABLES.append(_table(f"{title} ({request.node.name})", rows))
        path = getattr(request.node, "callspec", None) and request.node.callspec.params.get("dataset")
        if path and path.is_dir() and path.parent in map(Path, request.config.getoption("data")):
            for name in (name for name, row in rows.items() if "AP" in row):
                _AP[path.parent][name][path.name] = rows[name]["AP"]

    return add


@pytest.fixture(scope="session")
def bundle(pytestconfig):
    given = pytestconfig.getoption("bundle")
    return given or build(cache_folder() / "benchmarks/default", preset="accurate").folder


@pytest.fixture(scope="session")
def backend(pytestconfig):
    return pytestconfig.getoption("backend")


@pytest.fixture(scope="session")
def presets(bundle):
    opened = Bundle.open(bundle)
    return {name: choose_preset(opened, name) for name in opened.manifest.presets}


@pytest.fixture
def fast(bundle, backend):
    with Engine(bundle, "fast", backend) as engine:
        yield engine


@pytest.fixture(scope="session")
def dataset(request, bundle):
    path = request.param
    whole = unseen(CocoSet.read(path) if path.is_dir() else CocoSet.read(path.parent, path.name), Bundle.open(bundle))
    return replace(whole, images=whole.images[: request.config.getoption("images")])


@pytest.fixture(scope="session")
def photo():
    return np.array(Image.fromarray(data.coffee()).resize((640, 480)))


@pytest.fixture(scope="session")
def coco_classes():
    return HEAD_FILE.record(HEAD)["classes"]


@pytest.fixture(scope="session")
def many_classes(pytestconfig):
    """1,203 names: LVIS's if they are given, else made from the built-in words."""
    if file := pytestconfig.getoption("categories"):
        return [each["name"].replace("_", " ") for each in json.loads(file.read_bytes())]
    return [" ".join(each).strip() for each in product(["", "old"], [n[0] for n in read_background().groups])][:1203]
