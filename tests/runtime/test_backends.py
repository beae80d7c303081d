"""One contract for every backend. The GPU backends run on doubles, and with `-m gpu` on real hardware."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import BackendError, Engine
from runtime.backends.contract import Plan, Step
from runtime.bundle import Bundle
from tests.support import gpu_doubles
from tests.support.bundles import linked_copy
from tests.support.checks import CAT, CUP, assert_finds, assert_same

DOUBLED = ["tensorrt", "cuda"]


@pytest.fixture
def gpu(monkeypatch, rtx_bundle):
    return gpu_doubles.install(monkeypatch, rtx_bundle)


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
    assert_finds(any_engine.detect(cat, ["cup", "cat"]), "cat", CAT)
    found = any_engine.detect(coffee[:, 100:490], ["cup", "cat"], masks=True)
    assert_finds(found, "cup", np.subtract(CUP, [100, 0, 100, 0]))
    assert found.masks[0][225, 190]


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
    with any_engine._backend.lane() as lane, pytest.raises(BackendError, match="pixels must be"):
        lane.run(Plan((Step("rpn_landscape"),), ("pixels",), ("boxes",)), cat)
    assert_finds(any_engine.detect(cat, "cat"), "cat", CAT)


def test_a_fast_frame_is_one_upload_one_replay_and_one_download(gpu, rtx_bundle, cat, coffee):
    with ThreadPoolExecutor(1) as elsewhere:
        engine = elsewhere.submit(Engine, rtx_bundle, "fast", device=1).result()
    assert (engine.backend, gpu.devices) == ("tensorrt", [1])
    vocabulary = engine.vocabulary(["cat", "cup"])
    engine.detect(cat, vocabulary)
    gpu.calls.clear()
    gpu.contexts.append("the host program's")
    for photo in (cat, coffee[:, :300]):
        engine.detect(photo, vocabulary)
    assert gpu.calls == {"upload": 2, "replay": 2, "download": 2, "wait": 2}

    gpu.fault = "launch"
    with pytest.raises(BackendError, match="failed in rpn_landscape"):
        engine.detect(cat, vocabulary)
    gpu.fault = None
    assert_finds(engine.detect(cat, vocabulary), "cat", CAT)

    engine.close()
    assert gpu.memory == {} and gpu.contexts == ["the host program's"]
    with pytest.raises(BackendError, match="closed"):
        engine.detect(cat, vocabulary)


def test_every_stage_runs_on_fixed_buffers(gpu, rtx_bundle, astronaut, monkeypatch):
    monkeypatch.setattr("runtime.backends.trt.TensorRtBackend.preload", False)
    with Engine(rtx_bundle, "accurate", "tensorrt") as engine:
        assert set(engine.detect(astronaut, ["person", "astronaut", "zebra"]).labels) == {"person", "astronaut"}


@pytest.mark.parametrize("backend", DOUBLED)
@pytest.mark.parametrize(("fault", "words"), [("nan", "NaN"), ("drift", "an error of")])
def test_wrong_numbers_on_a_new_machine_stop_the_load(gpu, rtx_bundle, backend, fault, words):
    gpu.name, gpu.fault = "A faulty GPU", fault
    with pytest.raises(BackendError, match=f"'rpn_landscape' gives wrong numbers.*{words}.*ovdet build"):
        Engine(rtx_bundle, "fast", backend)
    assert gpu.memory == {}


@pytest.mark.parametrize(("key", "value"), [("tensorrt-rtx", "0.9"), ("gpu", "Another GPU")])
def test_an_engine_for_another_version_or_gpu_is_named(gpu, rtx_bundle, tmp_path, key, value):
    copy = linked_copy(rtx_bundle, tmp_path, lambda manifest: manifest["parts"]["rpn"]["versions"].update({key: value}))
    with pytest.raises(BackendError, match=f"was made for .*{value}"):
        Engine(copy, "fast", "tensorrt")


def test_a_named_backend_never_falls_back(gpu, bundle, rtx_bundle, monkeypatch):
    gpu.fault = "libraries"
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    for folder, backend, cause in [
        (rtx_bundle, "cuda", "cannot load its CUDA"),
        (rtx_bundle, "tensorrt", "pycuda"),
        (bundle, "tensorrt", "no TensorRT engines"),
        (bundle, "metal", "no backend"),
    ]:
        with pytest.raises(BackendError, match=cause):
            Engine(folder, "fast", backend)


def test_auto_says_what_it_chose(rtx_bundle, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with Engine(rtx_bundle, "fast") as engine:
        assert engine.backend == "openvino" and "Using the openvino backend" in caplog.text


@pytest.mark.parametrize(
    ("module", "doubles"),
    [
        ("tensorrt_rtx", ["Runtime", "ICudaEngine", "IExecutionContext"]),
        ("onnxruntime", ["OrtValue", "IOBinding", "InferenceSession"]),
    ],
)
def test_the_doubles_use_the_real_libraries_names(module, doubles):
    real, bindings = pytest.importorskip(module), pytest.importorskip("cuda.bindings.driver")
    pairs = [(getattr(gpu_doubles, name), getattr(real, name)) for name in doubles]
    for double, original in [*pairs, (gpu_doubles.CudaBindings, bindings)]:
        names = {name for name in vars(double) if not name.startswith("_")}
        assert names and names <= set(dir(original))
