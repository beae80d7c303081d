"""Builds one part into a new folder of a bundle, unless the bundle has it already."""

import json
import logging
import secrets
from importlib.metadata import version
from pathlib import Path

import msgspec

from export.calibrate import Calibration
from export.checkpoints import weights_digest
from export.graphs import GraphBuilder
from export.options import BuildOptions
from export.parts import PARTS, Source
from export.recipes import recipe
from export.targets import target_versions
from runtime.bundle import Bundle, Part, checksum
from runtime.bundle.leases import PART_RECORD

log = logging.getLogger("ovdet")

_LIBRARIES = ("torch", "onnx", "onnxscript", "open_clip_torch", "transformers")


def make_part(bundle: Bundle, name: str, source: Source, options: BuildOptions, force: bool) -> Part:
    """The part, from the current bundle, from a build that was interrupted, or else newly built."""
    weights, calibrated = weights_digest(source.files), "calibration" in PARTS[name].options
    wanted = recipe(source, weights, options, calibrated)
    records = [] if force else bundle.folder.glob(f"{name}-{wanted}-*/{PART_RECORD}")
    for record in sorted(records, key=lambda each: -each.stat().st_mtime_ns):  # --force can leave an older twin
        try:
            part = msgspec.json.decode(record.read_bytes(), type=Part)
        except ValueError:
            continue
        if bundle.is_whole(part):
            log.info("%s: kept, since it is up to date", name)
            return part
    log.info("%s: %s", name, source.checkpoint)
    spec, local = source.exporter(*source.arguments(bundle)), Path(source.checkpoint).exists()
    folder = bundle.folder / f"{name}-{wanted}-{secrets.token_hex(3)}"
    part = Part(
        folder=folder.name,
        recipe=wanted,
        checkpoint=Path(source.checkpoint).name if local else source.checkpoint,
        revision=weights_digest(source.files[:1]) if local else source.files[0].name,
        weights=weights,
        settings=spec.settings,
        graphs={},
        checksums={},
        versions={each: version(each) for each in _LIBRARIES} | target_versions(options.target, options.device),
    )
    folder.mkdir()
    for file, content in spec.files.items():
        (folder / file).write_bytes(content)
    calibration = Calibration(weights, options.calibration)
    builder = GraphBuilder(bundle, part, options.precision, calibration, options.device)
    for graph in spec.graphs:
        part.graphs.update(builder.with_twin(graph, options.batch))
    if options.calibration and calibration.ranges:
        (folder / "ranges.json").write_text(json.dumps({weights: calibration.ranges}))
    part.checksums.update({file.name: checksum(file) for file in sorted(folder.iterdir())})
    (folder / PART_RECORD).write_bytes(msgspec.json.encode(part))
    return part
