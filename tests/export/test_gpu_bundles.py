"""Compiling, batches and frames on the GPU: bundles of tiny models from the real build, on the GPU's doubles."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from export.build import build
from runtime import BackendError, BundleError, Engine, Example, ImageError, InputError
from runtime.backends import gpu_base
from runtime.cli import app
from runtime.media.picture import Picture
from runtime.ray_data import Detector
from tests.support import gpu_doubles
from tests.support.checks import assert_rows_match, assert_same
from tests.support.device_arrays import WithDlpack, WithInterface, WithOldInterface
from tests.support.tensorrt_rules import faults

BACKENDS = ["tensorrt", "cuda"]
PROMPTS = ["cat", "cup", "kettle"]
BATCH = 4


@pytest.fixture(scope="module")
def exported(tiny_models, tmp_path_factory):
    pytest.importorskip("tensorrt_rtx")
    with tiny_models():
        options = {"preset": "accurate", "target": "cuda", "batch": BATCH, "size": 256, "sam_size": 256}
        return build(tmp_path_factory.mktemp("exported"), **options).folder


@pytest.fixture
def copied(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDET_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(exported, tmp_path / "copied")


@pytest.fixture
def gpu(monkeypatch, copied):
    gpu = gpu_doubles.install(monkeypatch, copied)
    gpu_doubles.install_tensorrt(monkeypatch, gpu)
    return gpu


def ovdet(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture
def compiled(gpu, copied):
    ovdet("compile", "--bundle", copied)
    return copied


@pytest.fixture
def patient(monkeypatch):
    """Batches that fill however slowly this machine starts threads."""
    monkeypatch.setattr("runtime.backends.batching._START", 20)


@pytest.fixture
def photos(cat, coffee, astronaut):
    return [cat, coffee, astronaut[:400], cat[::-1]]


def assert_close(found, expected):
    """Up to rounding, which can swap the places of near-equal scores."""
    best = expected[:5]
    assert found.image_size == expected.image_size
    assert_rows_match(found.boxes, found.scores, found.labels, best.boxes, best.scores, best.labels, 1, 0.01)


def test_one_bundle_holds_engines_for_several_gpus(gpu, copied, cat):
    with Engine(copied, "fast") as engine:
        assert engine.backend == "cuda"
        expected = engine.detect(cat, PROMPTS, 0)
    ovdet("compile", "--bundle", copied)
    with pytest.raises(BackendError, match=r"has engines for .*Double GPU, and this is .*Double GPU 2.*ovdet compile"):
        Engine(copied, "fast", "tensorrt", device=1)
    ovdet("compile", "--bundle", copied, "--device", 1)
    gpu.calls.clear()
    ovdet("compile", "--bundle", copied)
    assert gpu.calls["build"] == 0
    for device in (0, 1):
        with Engine(copied, "fast", device=device) as engine:
            assert engine.backend == "tensorrt"
            assert_same(engine.detect(cat, PROMPTS, 0), expected)


def test_engines_that_fail_their_probes_are_left_out(gpu, copied):
    gpu.fault = "drift"
    with pytest.raises(BackendError, match="gives wrong numbers"):
        ovdet("compile", "--bundle", copied)
    with pytest.raises(BackendError, match=r"no TensorRT engines.*ovdet compile"):
        Engine(copied, "fast", "tensorrt")


def test_compiling_replaces_a_damaged_engine_and_a_rebuild_keeps_it(gpu, compiled, tiny_models):
    next(compiled.glob("owl-*/owl_small.*.engine")).write_bytes(b"")
    ovdet("compile", "--bundle", compiled)
    with tiny_models():
        build(compiled)
    Engine(compiled, "fast", "tensorrt").close()


def test_compiling_a_cpu_bundle_says_what_to_export(tiny_bundle):
    with pytest.raises(BundleError, match="--target cuda"):
        ovdet("compile", "--bundle", tiny_bundle, "--target", "tensorrt-rtx")


def test_the_real_rtx_builder_compiles_without_torch(copied, monkeypatch, cat):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'export', 'onnx', 'onnxruntime', 'huggingface_hub']));"
        "from runtime.cli import main; main(sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", code, "compile", "--bundle", copied, "--target", "tensorrt-rtx"], check=True)
    assert not any(faults(each) for each in copied.glob("*/*_batch.onnx"))
    gpu_doubles.install(monkeypatch, copied)
    with Engine(copied, "fast") as engine:
        assert engine.backend == "tensorrt" and len(engine.detect(cat, PROMPTS, 0))


def test_the_build_uses_the_gpu_that_it_is_given(build_tiny, gpu):
    built = build_tiny(preset="fast", masks=False, device=1)
    assert (built.target, built.part("owl").versions["gpu"], set(gpu.devices)) == ("tensorrt", "Double GPU 2", {1})


def test_int8_on_onnxruntime_is_launched_directly(gpu, copied, cat):
    manifest = copied / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"precision":"fp16"', '"precision":"int8"'))
    with Engine(copied, "fast", "cuda") as engine:
        gpu.calls.clear()
        engine.detect(cat, PROMPTS)
        assert gpu.calls["enqueue"] and not gpu.calls["capture"]


def test_a_cpu_builds_no_batches(build_tiny):
    assert "owl_small_batch" not in build_tiny(preset="fast", masks=False, target="cpu", batch=2).part("owl").graphs
    with pytest.raises(InputError, match="--batch must be from 1 to 32"):
        build_tiny(batch=0)


def test_a_batch_is_one_upload_one_replay_and_one_download(gpu, compiled, photos, patient):
    with Engine(compiled, "fast") as engine:
        vocabulary = engine.vocabulary(PROMPTS)
        for _ in range(2):  # each of the two lanes for batches has yet to hold the vocabulary
            engine.detect_batch(photos, vocabulary)
        gpu.calls.clear(), gpu.ran.clear()
        engine.detect_batch(photos, vocabulary)
        assert [gpu.calls[each] for each in ("upload", "replay", "download", "enqueue")] == [1, 1, 1, 0]
        assert gpu.ran == {"owl_small_batch": 1, "owl_small_match": BATCH}
    assert gpu.memory == gpu.pinned == {}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("preset", ["fast", "balanced", "accurate", "rpn"])
def test_each_result_of_a_batch_is_detects(gpu, compiled, photos, patient, backend, preset):
    images = [*photos, photos[1][:, :250], *photos[:2]]
    with Engine(compiled, preset, backend) as engine:
        options = {"threshold": 0, "max_detections": 12, "masks": True}
        expected = [engine.detect(each, PROMPTS, **options) for each in images]
        gpu.calls.clear(), gpu.ran.clear()
        for found, wanted in zip(engine.detect_batch(images, PROMPTS, **options), expected, strict=True):
            assert_close(found, wanted)
        assert any(name.endswith("_batch") for name in gpu.ran) and not gpu.calls["capture"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("classes", "calls"), [(2, BATCH), (2, 2), (200, BATCH)])
def test_callers_with_their_own_vocabularies_share_a_launch(gpu, compiled, photos, patient, backend, classes, calls):
    words = np.random.default_rng(0).choice(list("abcdefghijklmnop"), (calls, classes, 6))
    with Engine(compiled, "fast", backend) as engine, ThreadPoolExecutor(calls) as pool:
        vocabularies = [engine.vocabulary(list(map("".join, each))) for each in words]
        expected = [engine.detect(*call, 0) for call in zip(photos, vocabularies, strict=False)]
        gpu.ran.clear()
        engine._backend.expect(calls)
        for found, wanted in zip(pool.map(engine.detect, photos, vocabularies, [0] * calls), expected, strict=True):
            assert_close(found, wanted)
        assert (gpu.ran["owl_small_batch"], gpu.ran["owl_small"]) == (1, 0)


def test_a_lone_call_waits_for_nobody(gpu, compiled, cat, monkeypatch):
    with Engine(compiled, "fast") as engine:
        monkeypatch.setattr(engine._backend.batcher._changed, "wait", lambda *_: pytest.fail("it waited"))
        gpu.ran.clear()
        engine.detect(cat, PROMPTS), engine.detect_batch([cat], PROMPTS)
        assert (gpu.ran["owl_small_batch"], gpu.ran["owl_small"]) == (0, 2)


def test_a_batch_that_fails_leaves_nobody_waiting(gpu, compiled, photos, patient):
    with Engine(compiled, "fast") as engine:
        vocabulary, gpu.fault = engine.vocabulary(PROMPTS), "launch"
        with pytest.raises(BackendError, match="failed in owl_small"):
            engine.detect_batch(photos, vocabulary)
        gpu.fault = None
        assert len(engine.detect_batch(photos, vocabulary)) == len(photos)


@pytest.mark.parametrize("caller", ["stream", "command", "ray"])
def test_every_caller_fills_batches(gpu, compiled, photos, tmp_path, monkeypatch, caller):
    monkeypatch.setattr("runtime.backends.batching.Batcher._deadline", lambda *_: time.monotonic() + 1)
    monkeypatch.setattr("runtime.backends.gpu_base.GpuBackend.finish_loading", _then(gpu.ran.clear))
    files = [tmp_path / f"{index}.png" for index in range(2 * BATCH)]
    for file, photo in zip(files, photos * 2, strict=True):
        Image.fromarray(photo).save(file)
    if caller == "stream":
        list(Engine(compiled, "fast").stream(iter(files), PROMPTS))
    elif caller == "command":
        ovdet("detect", *files, "-p", "cat", "--bundle", compiled, "--preset", "fast")
    else:
        Detector(PROMPTS, "path", {"bundle": compiled, "preset": "fast"}, {})({"path": np.array(files)})
    assert (gpu.ran["owl_small_batch"], gpu.ran["owl_small"]) == (2, 0)


def _then(action, finish=gpu_base.GpuBackend.finish_loading):
    return lambda *arguments: (finish(*arguments), action())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", [WithInterface, WithOldInterface, WithDlpack])
def test_a_frame_on_the_gpu_never_visits_the_host(gpu, compiled, coffee, backend, kind):
    with Engine(compiled, "accurate", backend) as engine:
        gpu.calls.clear()
        for options in ({"masks": True}, {"tile": 320}, {"bgr": True}):
            found = engine.detect(kind(gpu, coffee, lambda array: array[20:, 50:]), PROMPTS, 0, **options)
            assert_same(found, engine.detect(coffee[20:, 50:], PROMPTS, 0, **options))
        assert not gpu.calls["download a frame"]
        example = {"mug": [Example(kind(gpu, coffee), (170, 15, 412, 310))]}
        assert len(engine.detect(coffee, example, 0))


def test_a_host_frame_is_resized_on_the_gpu_and_uploaded_once(gpu, compiled, coffee, monkeypatch):
    with Engine(compiled, "balanced", "cpu") as engine:
        expected = engine.detect(coffee, PROMPTS, 0)
    with Engine(compiled, "balanced") as engine:
        sizes, driver = [], sys.modules["cuda.bindings.driver"]
        upload = driver.cuMemcpyHtoDAsync
        monkeypatch.setattr(driver, "cuMemcpyHtoDAsync", lambda *given: sizes.append(given[2]) or upload(*given))
        monkeypatch.setattr(Picture, "laid_out", None)
        assert_close(engine.detect(coffee, PROMPTS, 0), expected)
        assert coffee.nbytes <= sum(sizes) < 1.1 * coffee.nbytes


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack])
def test_a_decoder_may_refill_its_one_buffer(gpu, compiled, coffee, kind):
    frames, buffer = [np.roll(coffee, 100 * index, 1) for index in range(6)], kind(gpu, coffee)
    with Engine(compiled, "fast") as engine:
        results = list(engine.stream(map(buffer.refill, frames), PROMPTS, threshold=0))
        for found, frame in zip(results, frames, strict=True):
            assert_close(found, engine.detect(frame, PROMPTS, 0))
        assert gpu.calls["borrow"] == gpu.calls["give back"] >= len(frames)


@pytest.mark.parametrize(("backend", "fault"), [("cpu", None), ("tensorrt", "no kernel"), ("cuda", "wrong kernel")])
def test_without_the_kernel_a_frame_is_resized_on_the_host(gpu, compiled, cat, backend, fault, caplog):
    gpu.fault = fault
    with Engine(compiled, "fast", backend) as engine:
        assert_same(engine.detect(WithDlpack(gpu, cat), PROMPTS, 0), engine.detect(cat, PROMPTS, 0))
    assert ("Resizing on the host" in caplog.text) == bool(fault)


@pytest.mark.parametrize("kind", [WithInterface, WithDlpack])
def test_a_frame_that_cannot_be_used_says_why(gpu, compiled, cat, kind):
    with Engine(compiled, "fast") as engine:
        for frame, words in [
            (kind(gpu, cat.astype(np.float32)), "must be uint8, not float32"),
            (kind(gpu, cat, lambda array: array.transpose(2, 0, 1)), "channel-first"),
            (kind(gpu, cat, lambda array: array[:0]), "empty"),
            (kind(gpu, cat, device=1), "is on GPU 1, and this Engine uses GPU 0"),
        ]:
            with pytest.raises(ImageError, match=words):
                engine.detect(frame, PROMPTS)
        with pytest.raises(InputError, match="For one image, call detect"):
            engine.detect_batch(kind(gpu, cat), PROMPTS)


def test_pytorchs_own_capsule_is_read(gpu, compiled, cat):
    import torch

    class Tensor(WithDlpack):
        def __dlpack__(self, *, stream):
            self._stream.finish()
            return torch.from_numpy(self._memory).permute(1, 2, 0)[10:].__dlpack__()

    with Engine(compiled, "fast") as engine:
        expected = engine.detect(cat[10:], PROMPTS, 0)
        assert_same(engine.detect(Tensor(gpu, cat.transpose(2, 0, 1)), PROMPTS, 0), expected)
        assert_same(engine.detect_batch(torch.from_numpy(cat[None, 10:]), PROMPTS, threshold=0)[0], expected)
