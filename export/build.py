"""Builds a bundle. Each part goes into a new folder, and the manifest changes last."""

import json
import logging
import re
import secrets
import shutil
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock

import runtime
from export.calibrate import Calibration
from export.checkpoints import weights_digest
from export.graphs import GraphBuilder
from export.options import BuildOptions
from export.parts import Source, part_source, wanted_parts
from export.targets import best_target, target_versions
from runtime.backends.cpu import compiled_folder
from runtime.bundle import MANIFEST, Bundle, Part, checksum, digest
from runtime.cache import default_bundle
from runtime.errors import BundleError, InputError
from runtime.media.images import find_images

log = logging.getLogger("ovdet")

_PART_FOLDER = re.compile(r"[a-z_]+-[0-9a-f]{16}-[0-9a-f]{6}")
_RECORD = "part.json"  # written last, so it marks a folder as complete


def build(options: BuildOptions) -> Bundle:
    """Build what is missing or out of date. If this is interrupted, the old bundle still works."""
    if options.target == "auto":
        options = replace(options, target=best_target())
    _check(options)
    out = (options.out or default_bundle()).absolute()
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"), torch.no_grad():
        bundle = Bundle(out, options.target, {})
        wanted = wanted_parts(options)
        # A lighter build keeps the heavier presets' parts for as long as they are up to date.
        spare = [name for name in _old_parts(out) if name not in wanted and name != "open_detector"]
        for number, name in enumerate(wanted + spare, 1):
            source = part_source(name, options)
            weights = weights_digest(source.files)
            recipe = _recipe(source, weights, options)
            part = None if options.force and name in wanted else _finished(bundle, name, recipe)
            if name in wanted:
                log.info("[%d/%d] %s: %s", number, len(wanted), name, "up to date" if part else source.checkpoint)
                part = part or _build_part(
                    bundle, name, source, recipe, Calibration(weights, options.calibration), options
                )
            if part:
                bundle.parts[name] = part
            else:
                log.warning("Leaving out the %s part, which is out of date and was not asked for.", name)
        bundle.save()
        for folder in out.iterdir():
            if _PART_FOLDER.fullmatch(folder.name) and all(
                folder.name != each.folder for each in bundle.parts.values()
            ):
                shutil.rmtree(folder)
                shutil.rmtree(compiled_folder(folder.name), ignore_errors=True)
    log.info("The %s bundle for %s is at %s", options.preset, options.target, out)
    return bundle


def _check(options: BuildOptions) -> None:
    if options.size % 32 or not 256 <= options.size <= 1600:
        raise InputError(f"--size must be a multiple of 32 from 256 to 1600, not {options.size}.")
    if options.sam_size % 64 or not 256 <= options.sam_size <= 1024:
        raise InputError(f"--sam-size must be a multiple of 64 from 256 to 1024, not {options.sam_size}.")
    if options.precision == "fp16" and options.target == "cpu":
        raise InputError("--precision fp16 is for the GPU targets. On a CPU, choose auto, int8 or fp32.")
    if not options.head.is_file():
        raise InputError(f"There is no head at {options.head}.")


def _old_parts(out: Path) -> list[str]:
    try:
        record = json.loads((out / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return []
    if not isinstance(record, dict) or "parts" not in record:
        raise InputError(f"{out / MANIFEST} belongs to another program. Give --out a folder of its own.")
    return list(record["parts"])


def code_digest() -> str:
    """Changes whenever the code or data that shapes the graphs does."""
    export, shared = Path(__file__).parent, Path(runtime.__file__).parent
    files = [*export.glob("*.py"), *export.glob("models/*.py"), *export.glob("assets/*.json")]
    files += [shared / "bundle/shapes.py", shared / "vocabulary/text.py", shared / "data" / "background.txt"]
    return digest([checksum(file) for file in sorted(files)])


def _recipe(source: Source, weights: str, options: BuildOptions) -> str:
    configs = [checksum(file) for file in sorted(source.files[0].glob("*config.json"))]
    photos = options.calibration and [(each.name, each.stat().st_size) for each in find_images(options.calibration)]
    target = options.target, options.precision, target_versions(options.target)
    return digest(weights, configs, source.settings, target, photos, code_digest())


def _finished(bundle: Bundle, name: str, recipe: str) -> Part | None:
    """A whole part with this recipe, from the current bundle or from a build that was interrupted."""
    for record in bundle.folder.glob(f"{name}-{recipe}-*/{_RECORD}"):
        try:
            part = Part.from_json(json.loads(record.read_bytes()))
            for file in part.checksums:
                bundle.file(part, file)
        except (BundleError, ValueError):
            continue
        return part
    return None


def _build_part(
    bundle: Bundle, name: str, source: Source, recipe: str, calibration: Calibration, options: BuildOptions
) -> Part:
    spec = source.make(bundle)
    folder = bundle.folder / f"{name}-{recipe}-{secrets.token_hex(3)}"
    folder.mkdir()
    local = Path(source.checkpoint).exists()
    versions = {each: version(each) for each in ("torch", "onnx", "onnxscript", "open_clip_torch", "transformers")}
    part = Part(
        folder=folder.name,
        recipe=recipe,
        checkpoint=Path(source.checkpoint).name if local else source.checkpoint,
        revision=weights_digest(source.files[:1]) if local else source.files[0].name,
        info=spec.info,
        graphs={},
        checksums={},
        versions=versions | target_versions(options.target),
    )
    for file, content in spec.files.items():
        (folder / file).write_bytes(content)
    builder = GraphBuilder(bundle, part, options.precision, calibration)
    part.graphs.update({graph.name: builder.build(graph) for graph in spec.graphs})
    if options.calibration and calibration.ranges:
        (folder / "ranges.json").write_text(json.dumps({calibration.weights: calibration.ranges}))
    part.checksums.update({file.name: checksum(file) for file in folder.iterdir()})
    (folder / _RECORD).write_text(json.dumps(asdict(part)))
    return part
