"""What is particular to the GPU backends, on doubles of the driver and the libraries."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from runtime import BackendError, Engine
from tests.support import gpu_doubles, gpu_library_doubles
from tests.support.bundles import keep_parts, linked_copy
from tests.support.checks import CAT, PERSON, assert_finds, assert_same

DOUBLED = ["tensorrt", "cuda"]


@pytest.fixture
def owl_bundle(rtx_bundle, tmp_path):
    """Only the open detector, which loads soonest."""

    def edit(manifest):
        fast = manifest["presets"]["fast"]
        keep_parts("owl")(manifest)
        owl, join, *_, last = fast["stages"]
        manifest["presets"]["fast"] = fast | {"stages": [owl, join, last | {"reads": [join["writes"]]}]}
        manifest["unbuilt"].remove("fast")

    return linked_copy(rtx_bundle, tmp_path, edit)


@pytest.fixture
def gpu(monkeypatch, rtx_bundle):
    return gpu_doubles.install(monkeypatch, rtx_bundle)


def test_a_fast_frame_is_one_upload_one_replay_and_one_download(gpu, owl_bundle, cat, coffee):
    with ThreadPoolExecutor(1) as elsewhere:
        engine = elsewhere.submit(Engine, owl_bundle, "fast", device=1).result()
    assert (engine.backend, gpu.devices, set(gpu.owners.values())) == ("tensorrt", [1], {1})
    vocabulary = engine.vocabulary(["cat", "cup"])
    engine.detect(cat, vocabulary, 0)
    gpu.calls.clear()
    gpu.contexts.append("the host program's")
    for photo in (cat, coffee[:, :300]):
        engine.detect(photo, vocabulary)
    assert gpu.calls == {"upload": 2, "copy": 2, "draw": 2, "replay": 2, "download": 2, "wait": 2}

    gpu.fault = "launch"
    with pytest.raises(BackendError, match="failed in owl_small"):
        engine.detect(cat, vocabulary, 0)
    gpu.fault = None
    assert_finds(engine.detect(cat, vocabulary, 0), "cat", CAT)

    engine.close()
    assert gpu.memory == gpu.pinned == {} and gpu.contexts == ["the host program's"]
    with pytest.raises(BackendError, match="closed"):
        engine.detect(cat, vocabulary, 0)


def test_more_classes_replay_the_same_graph(gpu, owl_bundle, cat):
    with Engine(owl_bundle, "fast") as engine:
        few = engine.detect(cat, ["cat"], 0, max_detections=1)
        many = engine.vocabulary([*engine.vocabulary().names[-130:], "cat"])
        gpu.calls.clear()
        found = engine.detect(cat, many, 0)
        assert [gpu.calls[each] for each in ("capture", "replay", "enqueue", "download")] == [0, 1, 1, 1]
        assert_finds(found, "cat", few.boxes[0], iou=0.95)


def test_every_stage_runs_on_fixed_buffers_that_were_captured_at_load(
    gpu, rtx_bundle, astronaut, tmp_path, monkeypatch
):
    monkeypatch.setenv("OVDET_CACHE", str(tmp_path))  # so that the prompts are new
    with Engine(rtx_bundle, "accurate", "tensorrt") as engine:
        gpu.calls.clear()
        found = engine.detect(astronaut, ["person", "space helmet", "zebra"], 0, 3, masks=True)
        assert_finds(found, "person", PERSON)
        assert gpu.calls["replay"] and gpu.calls["capture"] == gpu.calls["enqueue"] == 0
        needs = [loaded.device_memory_size_v2 for loaded, _ in engine._backend._models.values()]
        assert [block.size for block in gpu.memory.values() if block.size in needs] == [max(needs)] * 2  # one a lane


@pytest.mark.parametrize(("backend", "fault"), [("tensorrt", "capture"), ("cuda", "capture"), ("cuda", "cpu nodes")])
def test_what_cannot_be_captured_is_launched_directly(gpu, owl_bundle, cat, backend, fault, caplog):
    with Engine(owl_bundle, "fast", backend) as engine:
        gpu.calls.clear()
        expected = engine.detect(cat, "cat", 0)
        assert gpu.calls["replay"] and not gpu.calls["capture"] and not gpu.calls["enqueue"]
    gpu.fault = fault
    with Engine(owl_bundle, "fast", backend) as engine:
        assert "without a CUDA graph" in caplog.text
        gpu.calls.clear()
        assert_same(engine.detect(cat, "cat", 0), expected)
        assert gpu.calls["enqueue"] and not gpu.calls["capture"] and not gpu.calls["replay"]


def test_onnxruntime_before_1_30_never_captures(gpu, owl_bundle, cat):
    sys.modules["onnxruntime"].__version__ = "1.26.0"
    with Engine(owl_bundle, "fast", "cuda") as engine:
        assert_finds(engine.detect(cat, "cat", 0), "cat", CAT)
    assert gpu.calls["capture"] == 0


def test_tensorrt_rtx_compiles_kernels_once_on_a_machine(gpu, owl_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDET_CACHE", str(tmp_path))
    for compiled in (3, 0):  # the text tower, the image tower and the match
        gpu.calls.clear()
        Engine(owl_bundle, "fast").close()
        assert gpu.calls["compile kernels"] == compiled


@pytest.mark.parametrize("backend", DOUBLED)
@pytest.mark.parametrize(("fault", "words"), [("nan", "NaN"), ("drift", "an error of")])
def test_wrong_numbers_on_a_new_machine_stop_the_load(gpu, owl_bundle, backend, fault, words):
    gpu.name, gpu.fault = "A faulty GPU", fault
    with pytest.raises(BackendError, match=f"'owl_small' gives wrong numbers.*{words}.*ovdet build"):
        Engine(owl_bundle, "fast", backend)
    assert backend == "cuda" or gpu.memory == {}


@pytest.mark.parametrize(("key", "value"), [("tensorrt-rtx", "0.9"), ("gpu", "Another GPU")])
def test_an_engine_for_another_version_or_gpu_is_named(gpu, rtx_bundle, tmp_path, key, value):
    copy = linked_copy(rtx_bundle, tmp_path, lambda manifest: manifest["parts"]["rpn"]["versions"].update({key: value}))
    with pytest.raises(BackendError, match=f"has engines for .*{value}.*ovdet compile"):
        Engine(copy, "fast", "tensorrt")


def test_a_named_backend_never_falls_back(gpu, bundle, owl_bundle, monkeypatch):
    gpu.fault = "libraries"
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    for folder, backend, cause in [
        (owl_bundle, "cuda", "cannot load its CUDA"),
        (owl_bundle, "tensorrt", "pycuda"),
        (bundle, "tensorrt", "no TensorRT engines"),
        (bundle, "metal", "no backend"),
    ]:
        with pytest.raises(BackendError, match=cause):
            Engine(folder, "fast", backend)


@pytest.mark.parametrize(
    ("setting", "value", "chosen", "reason"),
    [
        ("fault", "load", "cuda", "does not load"),
        ("capability", 90, "cuda", "TensorRT-RTX cannot run"),
        ("driver", 12040, "openvino", "ovdet[gpu-cu12]"),
        ("driver", None, "openvino", "no NVIDIA GPU"),
    ],
)
def test_auto_moves_on_and_says_why(gpu, owl_bundle, caplog, monkeypatch, setting, value, chosen, reason):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    setattr(gpu, setting, value)
    with Engine(owl_bundle, "fast") as engine:
        assert engine.backend == chosen and f"Using the {chosen} backend" in caplog.text and reason in caplog.text


@pytest.mark.parametrize("machine", ["aarch64", "arm64", "ARM64"])
def test_arm_gets_onnx_runtime(bundle, monkeypatch, machine):
    monkeypatch.setattr("platform.machine", lambda: machine)
    with Engine(bundle, "fast") as engine:
        assert engine.backend == "cpu"


@pytest.mark.parametrize(
    ("module", "doubles"),
    [
        ("tensorrt_rtx", ["Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig", "IRuntimeCache"]),
        ("onnxruntime", ["OrtValue", "IOBinding", "InferenceSession"]),
    ],
)
def test_the_doubles_use_the_real_libraries_names(module, doubles):
    real, bindings = pytest.importorskip(module), pytest.importorskip("cuda.bindings.driver")
    pairs = [(getattr(gpu_library_doubles, name), getattr(real, name)) for name in doubles]
    for double, original in [*pairs, (gpu_doubles.CudaBindings, bindings)]:
        names = {name for name in vars(double) if not name.startswith("_")}
        assert names and names <= set(dir(original))
    for name, double in vars(gpu_doubles.CudaBindings).items():
        if name.startswith("CU"):
            assert all(hasattr(getattr(bindings, name), each.name) for each in double)
        elif name.startswith("cu"):
            assert double.__code__.co_argcount - 1 == getattr(bindings, name).__code__.co_argcount, name
