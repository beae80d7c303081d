"""What is particular to the GPU backends, on doubles of the driver and the libraries."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime import BackendError, Engine
from tests.support import gpu_doubles
from tests.support.bundles import linked_copy
from tests.support.checks import CAT, assert_finds

DOUBLED = ["tensorrt", "cuda"]


@pytest.fixture
def gpu(monkeypatch, rtx_bundle):
    return gpu_doubles.install(monkeypatch, rtx_bundle)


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
