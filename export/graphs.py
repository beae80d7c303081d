"""Builds one graph: export, lower the precision, make the engine, and check it against PyTorch."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from export.batches import batch_spec, takes_a_frame
from export.calibrate import Calibration
from export.convert import to_onnx
from export.half import to_half
from export.spec import GraphSpec, sample_photos
from export.storage import Stored, compact, save
from export.targets import builder_gpu
from runtime.backends import BACKENDS, open_backend
from runtime.backends.contract import Backend
from runtime.backends.trt_library import TENSORRT_TARGETS, build_engine
from runtime.bundle import Bundle, Graph, Manifest, Part, Port, checksum
from runtime.bundle.probe import Arrays, save_probe
from runtime.errors import BackendError, BundleError

log = logging.getLogger("ovdet")

# For each precision: the probe error that a build accepts, and the least that a later load is allowed.
_LIMITS = {
    "fp32": (0.005, 0.005),
    "compact": (0.05, 0.03),
    "fp16": (0.05, 0.03),
    "bf16": (0.2, 0.06),
    "int8": (0.4, 0.08),
}


def describe(spec: GraphSpec, folder: Path, precision: str) -> Graph:
    """Write the graph's probe: PyTorch's answer on a real photo. Returns its entry for the manifest."""

    def ports(arrays: Arrays) -> dict[str, Port]:
        return {name: Port(each.shape, each.dtype.name) for name, each in arrays.items()}

    tensors = spec.feed(sample_photos()[0])
    inputs, outputs = ({name: each.contiguous().numpy() for name, each in tensors.items()}, spec.answer(tensors))
    save_probe(folder / f"{spec.name}.probe.npz", inputs, outputs)
    return Graph(precision, ports(inputs), ports(outputs), spec.ranked, _LIMITS[precision][0])


@dataclass(frozen=True)
class GraphBuilder:
    """Builds the graphs of one part."""

    bundle: Bundle
    part: Part  # without its graphs yet
    precision: str  # the user's choice, or "auto"
    calibration: Calibration
    device: int = 0
    stored: Stored = field(default_factory=dict)  # the weights of the graphs that are finished

    @property
    def target(self) -> str:
        return self.bundle.target

    @property
    def folder(self) -> Path:
        return self.bundle.folder / self.part.folder

    def with_twin(self, spec: GraphSpec, frames: int) -> dict[str, Graph]:
        """The graph and, if it takes a frame, its twin for batches, which has the same precision."""
        graphs = {spec.name: (single := self.build(spec))}
        if frames > 1 and takes_a_frame(single):
            batch = batch_spec(spec, frames)
            try:
                graphs[batch.name] = replace(self.build(batch, [single.precision]), frames=frames)
            except (BundleError, RuntimeError) as error:  # PyTorch cannot vectorise every model
                log.warning("  %s will run frame by frame: %s", spec.name, str(error).partition(". ")[0])
                for file in self.folder.glob(f"{batch.name}.*"):
                    file.unlink()
        return graphs

    def build(self, spec: GraphSpec, precisions: list[str] | None = None) -> Graph:
        """Try the precisions from fastest to safest, and keep the first that agrees with PyTorch."""
        described = describe(spec, self.folder, "fp32")
        exported = to_onnx(spec, spec.feed(sample_photos()[0]))
        problem = ""
        for precision in precisions or self._precisions(spec):
            if problem:
                log.warning("  %s; trying %s", problem, precision)
            model = exported.clone()
            kinds = precision.split("+")
            if "int8" in kinds and not self.calibration.quantize(model, spec, signed=self.target != "cpu"):
                problem = "no INT8 ranges fit these weights (--calibration DIR measures them)"
                continue
            try:
                stored = self._write(spec, model, kinds)
                graph = replace(described, precision=precision, weights=tuple(sorted({n for n, _ in stored.values()})))
                error, output = self._probe(spec.name, graph)
            except BackendError as failure:
                problem = f"{precision} failed: {failure}"
                continue
            accepted, least = max(_LIMITS[kind] for kind in kinds)
            if error <= min(accepted, spec.drift):
                log.info("  %s: %s, error %.2g against PyTorch", spec.name, precision, error)
                self.stored.update(stored)
                return replace(graph, tolerance=max(1.5 * error, least))
            problem = f"{precision} is off by {error:.3g} in {output!r}"
        raise BundleError(f"The graph {spec.name!r} does not match PyTorch: {problem}. The old bundle is unchanged.")

    def _precisions(self, spec: GraphSpec) -> list[str]:
        if self.precision == "fp32":
            return ["fp32"]
        if self.target == "cpu":
            return [*spec.cpu, "fp32"]
        integers = ["int8"] * (self.precision == "int8" and any("int8" in each for each in spec.cpu))
        return list(dict.fromkeys([*integers, spec.gpu, "fp32"]))

    def _write(self, spec: GraphSpec, model: ir.Model, kinds: list[str]) -> Stored:
        on_gpu = self.target != "cpu"
        if on_gpu and kinds != ["fp32"]:
            to_half(model)
        if kinds != ["fp32"] and any("compact" in each for each in spec.cpu):
            compact(model, byte_tables=not on_gpu)
        stored = save(model, self.folder / f"{spec.name}.onnx", self.stored)
        if self.target in TENSORRT_TARGETS:
            file = self.folder / f"{spec.name}.onnx"
            build_engine(file, file.with_suffix(".engine"), self.target, builder_gpu(self.target, self.device))
        return stored

    def _probe(self, name: str, graph: Graph) -> tuple[float, str]:
        files = {*self.folder.glob(f"{name}.*"), *(self.folder / each for each in graph.weights)}
        part = replace(self.part, graphs={name: graph}, checksums={file.name: checksum(file) for file in files})
        backend = self._checker(Bundle(self.bundle.folder, Manifest(self.target, {name: part})))
        try:
            with backend.lane() as lane:
                return backend.probe(name, lane)
        finally:
            backend.close()

    def _checker(self, bundle: Bundle) -> Backend:
        """The target's own backend. Without a GPU, the ONNX file is checked on the CPU, and the rest at first load."""
        try:
            return open_backend(bundle, {"cpu": "auto", "cuda": "cuda"}.get(self.target, "tensorrt"), self.device)
        except BackendError:
            return BACKENDS["cpu"](bundle)
