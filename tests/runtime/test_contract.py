"""One contract for every backend. The GPU backends run on doubles, and with `-m gpu` on real hardware."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import BackendError, Engine
from runtime.backends.contract import Plan, Step
from runtime.bundle import Bundle
from tests.support import gpu_doubles
from tests.support.checks import CAT, CUP, assert_finds, assert_same

DOUBLED = ["tensorrt", "cuda"]


@pytest.fixture(
    scope="module",
    params=["cpu", "openvino", *(f"{name} double" for name in DOUBLED)]
    + [pytest.param(name, marks=pytest.mark.gpu) for name in DOUBLED],
)
def any_engine(request):
    name, *doubled = request.param.split()
    with pytest.MonkeyPatch.context() as patch:
        if doubled:
            folder = request.getfixturevalue("rtx_bundle")
            gpu_doubles.install(patch, folder)
        else:
            folder = request.getfixturevalue("gpu_bundle" if name in DOUBLED else "bundle")
        if request.param == "tensorrt" and Bundle.open(folder).target == "cuda":
            pytest.skip("TensorRT or pycuda is not installed")
        if request.param == "cuda" and "CUDAExecutionProvider" not in gpu_doubles.onnxruntime.get_available_providers():
            pytest.skip("onnxruntime-gpu is not installed")
        engine = Engine(folder, "fast", name)
        assert engine.backend == name
        with engine:
            yield engine


def test_finds_objects_on_both_canvases(any_engine, cat, coffee):
    assert_finds(any_engine.detect(cat, ["cup", "cat"], 0), "cat", CAT)
    found = any_engine.detect(coffee[:, 100:490], ["cup", "cat"], 0, 4, masks=True)
    assert_finds(found, "cup", np.subtract(CUP, [100, 0, 100, 0]))
    assert found.masks[found.labels.index("cup")][225, 190]


def test_threads_and_vocabularies_do_not_disturb_each_other(any_engine, cat, coffee):
    calls = [(cat, ["tabby cat"]), (coffee, ["saucer", "spoon"])]
    expected = [any_engine.detect(*call, 0) for call in calls]
    kept = [found.boxes.copy() for found in expected]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda call: any_engine.detect(*call, 0), calls * 2))
    for found, wanted, boxes in zip(results, expected * 2, kept * 2, strict=True):
        assert_same(found, wanted)
        np.testing.assert_array_equal(wanted.boxes, boxes)


def test_a_wrong_shape_is_refused_and_the_engine_goes_on(any_engine, cat):
    with any_engine._backend.lane() as lane, pytest.raises(BackendError, match="patches must be"):
        lane.run(Plan((Step("owl_small"),), ("patches", "places"), ("owl_boxes",)), cat, cat)
    assert_finds(any_engine.detect(cat, "cat", 0), "cat", CAT)
