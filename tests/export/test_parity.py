"""The export forms against the libraries that they rearrange."""

import json

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional
from torchvision.ops import roi_align

from export.checkpoints import fetch, load_pretrained
from export.convert import to_onnx
from export.half import to_half
from export.models.backbone import Backbone, load_clip
from export.models.crops import crops_part
from export.models.detr import detr_part
from export.models.regions import CellProjection, RegionHead
from export.models.sam import sam_part
from export.options import BuildOptions
from export.spec import stretched
from export.storage import save
from runtime import Engine
from runtime.backends.trt_library import build_engine
from runtime.bundle.settings import ClipSettings
from runtime.media.images import read_image
from runtime.pipeline.stages.clip import embed, run_backbone
from runtime.pipeline.stages.relabel import crop_logits
from runtime.pipeline.stages.segment import choose_mask
from tests.support.checks import CAT, CUP, SPOON
from tests.support.tensorrt_rules import faults

BOXES = torch.tensor([CUP, SPOON, [0, 0, 600, 400], [590, 395, 600, 400]]) / torch.tensor([600, 400, 600, 400])
DEFAULTS = BuildOptions()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def clip():
    return load_clip(str(fetch(DEFAULTS.clip)))


def reference_regions(clip, pixels):
    mean, std = (torch.tensor(each) for each in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD))
    net = clip.visual
    feature = net.layer4(
        net.layer3(net.layer2(net.layer1(net.stem(((pixels / 255 - mean) / std).permute(2, 0, 1)[None]))))
    )
    pooled = roi_align(feature, [BOXES * torch.tensor([20, 15, 20, 15])], 7, sampling_ratio=2, aligned=True)
    return functional.normalize(net.attnpool(pooled), dim=1)


def test_the_folded_region_head_equals_roi_align_and_attention_pooling(clip, coffee):
    pixels, pool = stretched(Image.fromarray(coffee), (640, 480)), clip.visual.attnpool
    cells = CellProjection(pool)(Backbone(clip.visual)(pixels[None])[2])
    folded, _ = RegionHead(pool, 20, 15)(*cells, BOXES, torch.zeros(1024, 1))
    torch.testing.assert_close(folded, reference_regions(clip, pixels), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("built", "cosine"), [("bundle", 0.97), ("rtx_bundle", 0.999)])
def test_int8_and_fp16_region_embeddings(clip, coffee, request, built, cosine):
    with Engine(request.getfixturevalue(built), "rpn", "cpu") as engine:
        vocabulary = engine.vocabulary()
        with engine.frame(read_image(coffee), vocabulary) as frame:
            run_backbone(frame)
            found = embed(frame, BOXES.numpy() * [600, 400, 600, 400])
    expected = reference_regions(clip, stretched(Image.fromarray(coffee), (640, 480))).numpy()
    assert (found * expected).sum(1).min() > cosine


def test_packed_text_equals_open_clips(clip, engine):
    phrases = ["cat", "cat flap", "red mug", "a very long " * 15 + "name", "café", "o'clock!"]
    templates = engine.bundle.settings("text", ClipSettings).text.templates
    tokens = open_clip.tokenize([template.format(phrase) for phrase in phrases for template in templates])
    expected = functional.normalize(clip.encode_text(tokens, True).view(len(phrases), -1, 1024).mean(1), dim=1)
    with engine._backend.lane() as lane:
        found = engine._models.text("text").encode(lane, phrases)
    assert (found * expected.numpy()).sum(1).min() > 0.9995


def test_crop_logits_equal_siglips(engines, cat):
    folder, engine = fetch(DEFAULTS.labeller), engines["accurate"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="</s>")
    tokens = tokenizer([f"a photo of a {each}." for each in ("cat", "bus")], padding="max_length", max_length=64)
    image = stretched(Image.fromarray(cat).crop(CAT), (224, 224)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = load_pretrained(transformers.AutoModel, folder)(torch.tensor(tokens.input_ids), image).logits_per_image
    vocabulary = engine.vocabulary(["cat", "bus"])
    with engine.frame(read_image(cat), vocabulary) as frame:
        found = crop_logits(frame, np.array([CAT]), np.arange(2))
    np.testing.assert_allclose(found, expected, atol=0.4)


def builds_with_tensorrt(spec, photo, folder):
    pytest.importorskip("tensorrt_rtx")
    model = to_onnx(spec, spec.feed(photo))
    to_half(model)
    save(model, folder / "graph.onnx")
    assert not faults(folder / "graph.onnx")
    build_engine(folder / "graph.onnx", folder / "graph.engine", "tensorrt-rtx", None)
    return (folder / "graph.engine").stat().st_size > 0


def small_sam(folder):
    """The original SAM, shrunk, with random weights."""
    torch.manual_seed(0)
    vision = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "global_attn_indexes": [1]}
    vision |= {"image_size": 256, "mlp_dim": 128, "initializer_range": 0.02}
    config = transformers.SamConfig(vision_config=vision, prompt_encoder_config={"image_size": 256})
    model = transformers.SamModel(config)
    for each in model.parameters():
        each += 0.05 * torch.randn_like(each)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("original", [False, True])
def test_the_batched_sam_decoder_equals_the_librarys(original, coffee, tmp_path):
    folder, size = (small_sam(tmp_path), 256) if original else (fetch(DEFAULTS.sam), 1024)
    part = sam_part(folder, size)
    encoder, decoder = part.graphs
    photo = Image.fromarray(coffee)
    pixels = stretched(photo, (size, size))
    logits, quality = decoder.module(BOXES, *encoder.module(pixels))
    chosen = [choose_mask(logits[:, n].numpy(), quality[:, n].numpy(), part.settings.stability) for n in range(4)]
    logits, quality = logits[chosen, range(4)], quality[chosen, range(4)]
    model = load_pretrained(transformers.SamModel if original else transformers.Sam2Model, folder)
    expected = model(encoder.module.normalize(pixels[None]), input_boxes=BOXES[None] * size, multimask_output=False)
    torch.testing.assert_close(logits, expected.pred_masks[0, :, 0], atol=0.02, rtol=0.01)
    torch.testing.assert_close(quality, expected.iou_scores[0, :, 0], atol=1e-3, rtol=0)
    if original:
        assert all(builds_with_tensorrt(spec, photo, tmp_path) for spec in (encoder, decoder))


def test_an_open_clip_checkpoint_labels_crops(cat, astronaut):
    part = crops_part(fetch(DEFAULTS.clip))
    image, text = part.graphs
    words = text.module(*text.feed(None).values())  # a photo of an astronaut

    def logit(photo):
        embedding = image.module(*image.feed(Image.fromarray(photo)).values())
        return part.settings.scale * float(embedding @ words.T) + part.settings.bias

    assert logit(astronaut) > -5 > logit(cat)


def test_a_users_own_detr_with_sigmoid_scores_and_300_queries(tmp_path, coffee):
    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(depths=[1] * 4, hidden_sizes=[32, 64, 128, 256], out_indices=[2, 3, 4])
    config = transformers.RTDetrConfig(
        backbone_config=backbone, encoder_in_channels=[64, 128, 256], decoder_layers=2, id2label={0: "nut", 1: "bolt"}
    )
    model = transformers.RTDetrForObjectDetection(config)
    photo = Image.fromarray(coffee)
    pixels = stretched(photo, (320, 256))
    image = pixels.permute(2, 0, 1)[None] / 255
    for _ in range(30):  # lets the batch norms find the random features' scale
        model.model.backbone(image, torch.ones(1, 256, 320))
    model.eval().save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"do_normalize": False}))
    part = detr_part(tmp_path, 320, large=False)
    _, objectness, known = part.graphs[0].module(pixels)
    assert part.settings.classes == ["nut", "bolt"] and known.shape == (100, 2)
    expected = model(image).logits[0].sigmoid().amax(1).topk(100).values
    torch.testing.assert_close(objectness[:, 0], expected, atol=1e-3, rtol=0)
    assert builds_with_tensorrt(part.graphs[0], photo, tmp_path)
