"""Activation ranges for INT8: measuring them on images, and the ones that ship with ovdet."""

import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from PIL import Image
from torch.nn import functional
from tqdm import tqdm

from export.convert import constant
from export.quantize import Layout, Ranges, lay_out, output_axis, smooth, to_int8
from export.spec import GraphSpec, sample_photos
from export.storage import save
from runtime.backends.libraries import import_onnxruntime
from runtime.errors import InputError
from runtime.media.images import find_images, read_image

SHIPPED = Path(__file__).parent / "assets" / "ranges.json"
_WIDEST = 1152  # inputs; wider layers gain little from careful rounding
_IMAGES = 96
_SAMPLES = 16_384  # values kept from each tensor of each image


def shipped_ranges(weights: str) -> dict[str, Ranges]:
    """The ranges of each family of graphs that ship for the checkpoint with this digest, if any."""
    return json.loads(SHIPPED.read_text()).get(weights, {})


class Calibration:
    """Quantizes the graphs of one part, with the shipped ranges or with ones measured on `folder`.

    The graphs of a family get the same integer weights, so that the part stores them once.
    """

    def __init__(self, weights: str, folder: Path | None) -> None:
        self.weights, self._folder = weights, folder
        self.ranges = {} if folder else shipped_ranges(weights)
        self._peaks: dict[str, dict[str, np.ndarray]] = {}
        self._moments: dict[str, list[np.ndarray | None]] = {}

    def quantize(self, model: ir.Model, spec: GraphSpec, *, signed: bool) -> bool:
        """Convert `model` in place, unless there are no ranges for it."""
        family = spec.family or spec.name
        if not self._folder and family not in self.ranges:
            return False
        layout = lay_out(model, spec.unquantized)
        if spec.smoothed:
            if family not in self._peaks:
                self._peaks[family] = measure_peaks(model, layout, spec)
            smooth(model, layout, self._peaks[family])
            layout = lay_out(model, spec.unquantized)
        if self._folder and family not in self.ranges:
            self.ranges[family] = measure_ranges(model, layout, spec, _photos(self._folder))
        if not self.ranges[family].keys() >= set(layout.names.values()):
            return False
        if family not in self._moments:
            self._moments[family] = measure_moments(model, layout, spec)
        to_int8(model, layout, self.ranges[family], self._moments[family], signed=signed)
        return True


def _photos(folder: Path) -> list[Image.Image]:
    paths = find_images(folder)
    if not paths:
        raise InputError(f"--calibration needs a folder of photos, and {folder} has none.")
    chosen = random.Random(0).sample(paths, min(_IMAGES, len(paths)))
    return [read_image(path, at_least=1024).image for path in chosen]


def measure_ranges(model: ir.Model, layout: Layout, spec: GraphSpec, photos: list[Image.Image]) -> Ranges:
    """For each tensor, the range whose rounding and clipping together lose least.

    A smoothed graph is not clipped: its rare large values carry meaning.
    """
    generator = np.random.default_rng(0)
    samples: list[list[np.ndarray]] = [[] for _ in layout.names]
    for tensors in _watch(model, list(layout.names), spec, photos):
        for kept, tensor in zip(samples, tensors, strict=True):
            kept.append(tensor.ravel()[generator.integers(tensor.size, size=_SAMPLES)])
    ranges = (_best_range(np.concatenate(kept), clip=not spec.smoothed) for kept in samples)
    return dict(zip(layout.names.values(), ranges, strict=True))


def measure_peaks(model: ir.Model, layout: Layout, spec: GraphSpec) -> dict[str, np.ndarray]:
    """The largest size of each channel of the matrix products' inputs on the sample photos, by the input's name."""
    values = list(dict.fromkeys(value for node in layout.products if (value := node.inputs[0])))
    peaks: dict[str, np.ndarray] = {}
    for tensors in _watch(model, values, spec, sample_photos()):
        for value, tensor in zip(values, tensors, strict=True):
            name = layout.names[value]
            peaks[name] = np.maximum(peaks.get(name, 0), np.abs(tensor).reshape(-1, tensor.shape[-1]).max(0))
    return peaks


def measure_moments(model: ir.Model, layout: Layout, spec: GraphSpec) -> list[np.ndarray | None]:
    """What `round_weights` needs for each layer, if it is narrow. A few photos give enough, so none is shipped."""
    shapes = {}
    for node in layout.layers:
        weights = constant(node.inputs[1])
        assert weights is not None
        if weights.size // weights.shape[output_axis(node)] <= _WIDEST and node.attributes.get_int("group", 1) == 1:
            shapes[node] = weights.shape
    moments: dict[ir.Node, np.ndarray] = {}
    for tensors in _watch(model, [node.inputs[0] for node in shapes], spec, sample_photos()):
        for node, tensor in zip(shapes, tensors, strict=True):
            rows = torch.from_numpy(tensor).flatten(0, -2)
            if node.op_type == "Conv":
                rows = functional.unfold(
                    torch.from_numpy(tensor), shapes[node][2:], stride=1 + (tensor[0, 0].size > 5000)
                )[0].T
            moments[node] = moments.get(node, 0) + (rows.T @ rows).double().numpy()
    return [moments.get(node) for node in layout.layers]


def _watch(
    model: ir.Model, values: Sequence[ir.Value | None], spec: GraphSpec, photos: list[Image.Image]
) -> Iterator[list[np.ndarray]]:
    """The contents of `values` for each photo."""
    if not values:
        return
    watched = model.clone()
    twins = ir.convenience.create_value_mapping(watched.graph)
    copies = [ir.node("Identity", [twins[str(value.name)]]) for value in values if value]
    watched.graph.extend(copies)
    watched.graph.outputs[:] = [node.outputs[0] for node in copies]
    with tempfile.TemporaryDirectory() as folder:
        save(watched, Path(folder) / "watched.onnx")
        session = import_onnxruntime().InferenceSession(
            Path(folder) / "watched.onnx", providers=["CPUExecutionProvider"]
        )
        for photo in tqdm(photos, f"calibrating {spec.name}", leave=False, disable=None):
            yield session.run(None, {name: each.numpy() for name, each in spec.feed(photo).items()})


def _best_range(values: np.ndarray, *, clip: bool) -> tuple[float, float]:
    counts, edges = np.histogram(values[values != 0], 4096)
    centres = (edges[:-1] + edges[1:]) / 2
    shrink = np.geomspace(0.05, 1, 60)[:, None] if clip else np.ones((1, 1))
    low, high = min(values.min(), 0) * shrink, max(values.max(), 0) * shrink
    clipping = np.square(centres - centres.clip(low, high)) @ counts
    rounding = np.square((high - low)[:, 0] / 255) / 12 * counts.sum()
    best = (clipping + rounding).argmin()
    return float(f"{low[best, 0]:.4g}"), float(f"{high[best, 0]:.4g}")
