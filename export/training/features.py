"""The frozen backbone, in the fastest form that the training machine has."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from export.calibrate import measure_moments, measure_ranges
from export.convert import to_onnx
from export.models.backbone import Backbone
from export.quantize import lay_out, to_int8
from export.spec import GraphSpec, stretched
from export.storage import save
from export.training.views import FULL, SMALL
from runtime.backends.libraries import import_openvino

Features = Callable[[Tensor], Sequence[Tensor]]  # float pixels (B, H, W, 3) -> three maps (B, C, h, w)


def gpu_features(backbone: Backbone) -> Features:
    torch.backends.cudnn.benchmark = True
    return backbone.half().cuda().to(memory_format=torch.channels_last)


def cpu_features(backbone: Backbone, photos: list[Image.Image]) -> Features:
    """INT8 on OpenVINO, calibrated on `photos`: several times faster, and what the head meets when it runs."""
    normalize, convolutions = backbone.normalize, copy.deepcopy(backbone).eval()
    convolutions.normalize = nn.Identity()  # what is left can be reshaped to every view's size
    spec = GraphSpec(
        "backbone",
        convolutions,
        lambda photo: {"pixels": normalize(stretched(photo, FULL)).contiguous()},
        ("fine", "middle", "coarse"),
        unquantized=r"resnet\.conv1$",
    )
    model = to_onnx(spec, spec.feed(photos[0]))
    layout = lay_out(model, spec.unquantized)
    ranges, moments = measure_ranges(model, layout, spec, photos), measure_moments(model, layout, spec)
    to_int8(model, layout, ranges, moments, signed=False)
    core, compiled = import_openvino().Core(), {}
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder) / "backbone.onnx")
        for shape in ((3, *sides) for sides in (SMALL, SMALL[::-1], FULL, FULL[::-1])):
            network = core.read_model(Path(folder) / "backbone.onnx")
            network.reshape([1, *shape])
            compiled[shape] = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32

    def features(pixels: Tensor) -> list[Tensor]:
        images = normalize(pixels).contiguous().numpy()
        results = (compiled[image.shape](image[None], share_outputs=True).to_tuple() for image in images)
        maps = [
            [torch.from_numpy(each).to(dtype, copy=True, memory_format=torch.channels_last) for each in result]
            for result in results
        ]
        return [torch.cat(level) for level in zip(*maps, strict=True)]

    return features
