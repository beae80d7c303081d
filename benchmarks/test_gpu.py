"""`fast` and `balanced` on a GPU, host work included, against OWL-ViT as transformers runs it in FP16 on that card."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from benchmarks.random_models import save_owl_vit
from benchmarks.timing import MEDIAN, against, race
from benchmarks.torch_runner import CompiledBackend, TorchBackend, runner, torch_bundle
from export.build import build
from export.checkpoints import fetch
from export.options import OWL
from export.targets import best_target
from runtime import Engine, InputError
from runtime.backends.contract import Plan, Step
from runtime.bundle.probe import load_probe
from runtime.cache import cache_folder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

BATCH, FRAMES = 8, 400


def parity(engine):
    """`fast`'s image tower against the fp32 answer that the bundle stores, over every patch."""
    inputs, expected = load_probe(engine.bundle.graph_file("owl_small", ".probe.npz"))
    with engine._backend.lane() as lane:
        plan = Plan((Step("owl_small"),), tuple(inputs), ("owl_boxes", "owl_embeddings"))
        boxes, embeddings = lane.run(plan, *inputs.values())
    cosines = torch.cosine_similarity(torch.from_numpy(embeddings), torch.from_numpy(expected["owl_embeddings"]))
    error = 768 * float(np.abs(boxes - expected["owl_boxes"]).max())
    return {"box error, px": error, "1 - least cosine": 1 - float(cosines.min())}


def peer(folder, names, photo, device="cuda"):
    """The model's own forward pass and one download. Its inputs are ready on the GPU, which favours it."""
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = transformers.OwlViTForObjectDetection.from_pretrained(folder, dtype=dtype).to(device).eval()
    sentences = [f"a photo of a {name}" for name in names]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(sentences, padding=True, return_tensors="pt").to(device)
    pixels = torch.tensor(photo, device=device).permute(2, 0, 1)[None] / 128 - 1
    pixels = torch.nn.functional.interpolate(pixels, model.config.vision_config.image_size).to(dtype)

    @torch.inference_mode()
    def call():
        found = model(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, pixel_values=pixels)
        return torch.cat([found.logits, found.pred_boxes], 2).cpu()

    return call


@pytest.fixture(scope="module")
def owl(tmp_path_factory, coco_classes):
    """The checkpoint's folder, and whether its weights are real. Random ones do for timing and parity."""
    try:
        return fetch(OWL), True
    except InputError:
        save_owl_vit(folder := tmp_path_factory.mktemp("owl"), coco_classes)
        return folder, False


@pytest.mark.parametrize("base", [None, TorchBackend, CompiledBackend], ids=["bundle", "pytorch", "compiled"])
@pytest.mark.parametrize("preset", ["fast", "balanced"])
def test_on_a_gpu(preset, base, owl, backend, photo, coco_classes, tmp_path, report):
    folder, real = owl
    if preset == "balanced" and not real:
        pytest.skip("needs the checkpoints")
    options = {"preset": preset, "batch": BATCH, "open_detector": OWL if real else str(folder)}
    if base:
        pytest.importorskip("pycuda.driver")
        engine = Engine(tmp_path, preset, runner(base, torch_bundle(tmp_path, **options)))
    elif best_target() == "cpu":
        pytest.skip("needs TensorRT or onnxruntime-gpu")
    else:
        engine = Engine(build(cache_folder() / "benchmarks/gpu", masks=False, **options).folder, preset, backend)
    with engine:
        assert engine.backend not in ("openvino", "cpu") and engine._backend.kernel
        on_gpu, batches = torch.tensor(photo, device="cuda"), f"{FRAMES} frames in batches of {BATCH}"
        calls = {
            "detect": partial(engine.detect, photo, coco_classes),
            "detect, frame on the GPU": partial(engine.detect, on_gpu, coco_classes),
            batches: partial(engine.detect_batch, [photo] * FRAMES, coco_classes),
            "OWL-ViT": peer(folder, coco_classes, photo),
        }
        rows = against(race(calls), "OWL-ViT", "detect", "detect, frame on the GPU")
        rows[batches]["frames a second"] = 1e3 * FRAMES / rows[batches][MEDIAN]
        rows["detect"] |= parity(engine)
        weights = "real" if real else "random"
        report(f"`{preset}` on {torch.cuda.get_device_name()}, {engine.backend} kernels, {weights} weights", rows)
        assert rows["detect"]["1 - least cosine"] < 0.01
        scores = [engine.detect(each, coco_classes, 0).scores for each in (photo, on_gpu)]
        np.testing.assert_allclose(*scores, atol=1e-6)
        for found in engine.detect_batch([photo] * BATCH, coco_classes, threshold=0):
            np.testing.assert_allclose(found.scores[:5], scores[0][:5], atol=0.02)
