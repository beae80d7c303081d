"""Builds a bundle. Each part goes into a new folder, and the manifest changes last."""

import json
import logging
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from filelock import FileLock

from export.options import BuildOptions, flags, merged
from export.part_builder import make_part
from export.parts import PARTS, Source, wants_grounding
from export.presets import make_presets
from export.score_weights import choose_score_weights, read_score_weights
from export.targets import best_target
from runtime.backends.cpu import compiled_folder
from runtime.bundle import MANIFEST, Bundle, Manifest, ScoreWeights
from runtime.bundle.leases import remove_unless_leased
from runtime.bundle.manifest import BUNDLE_FORMAT
from runtime.cache import default_bundle
from runtime.errors import BundleError, InputError

log = logging.getLogger("ovdet")

_PART_FOLDER = re.compile(r"[a-z_]+-[0-9a-f]{16}-[0-9a-f]{6}")


def build(
    out: Path | None = None, *, force: bool = False, reset: bool = False, scores: Path | None = None, **given: Any
) -> Bundle:
    """Build what is missing or out of date. If this is interrupted, the old bundle still works.

    `given` holds fields of BuildOptions. Those that are left out keep the value that an earlier build of `out` was
    given, and its parts stay, unless `reset` says to start afresh. `scores` is a file from export/fit_scores.py.
    """
    out = (out or default_bundle()).absolute()
    own_scores = read_score_weights(scores) if scores else {}
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"), torch.no_grad():
        old = _old_manifest(out, reset)
        record = merged(old.options, given)
        if kept := {name: value for name, value in record.items() if name not in given}:
            log.info("Keeping the earlier options %s. To drop them, add --reset.", flags(kept))
        options = BuildOptions.from_record(record)
        if options.target == "auto":
            options = replace(options, target=best_target(options.device))
        if options.precision == "fp16" and options.target == "cpu":
            raise InputError("--precision fp16 is for the GPU targets. On a CPU, choose auto, int8 or fp32.")
        if options.batch > 1 and options.target == "cpu":
            log.info("Leaving out --batch, since a CPU gains nothing from it.")
            options = replace(options, batch=1)

        bundle = Bundle(out, Manifest(options.target, options=record))
        names, graphs = wanted(options, old, given)
        sources = _sources(bundle, options, old, names, graphs)
        for name in names:
            if source := sources.get(name):
                earlier = [bundle.parts[each].recipe for each in PARTS[name].needs]
                source = source._replace(settings=(source.settings, earlier)) if earlier else source
            bundle.parts[name] = make_part(bundle, name, source, options, force) if source else old.parts[name]
        _describe(bundle, options, old, own_scores)
        bundle.save()
        _remove_replaced_parts(bundle)
    log.info("The bundle for %s at %s serves: %s", options.target, out, ", ".join(bundle.manifest.presets))
    return bundle


def wanted(options: BuildOptions, old: Manifest, given: dict[str, Any]) -> tuple[list[str], set[str]]:
    """The parts to have, in build order, and the graphs that their presets name."""
    presets = make_presets(options, set())
    if options.preset not in presets:
        raise InputError(f"There is no preset {options.preset!r}. Choose from: {', '.join(presets)}.")
    names = set(old.parts) - ({"sam"} if given.get("masks") is False else set())
    if "open_detector" in given:
        names = names | {"grounding"} if wants_grounding(options) else names - {"grounding"}
    names |= {*presets[options.preset].parts, *["sam"] * options.masks}
    names |= {part for name in old.presets if name in presets for part in presets[name].parts} - {"sam"}
    graphs = {graph for each in presets.values() if names >= set(each.parts) for graph in each.graphs}
    return [name for name in PARTS if name in names], graphs


def _sources(
    bundle: Bundle, options: BuildOptions, old: Manifest, names: list[str], graphs: set[str]
) -> dict[str, Source]:
    """What to make each part from. One whose files are gone is left out, with the parts it was made to fit."""
    record, sources = bundle.manifest.options, {}
    changed = {name for name in record | old.options if record.get(name) != old.options.get(name)}
    for name in names:
        row = PARTS[name]
        try:
            if options.calibration and "calibration" in row.options and not options.calibration.is_dir():
                raise InputError(f"There is no folder of photos at {options.calibration}, for --calibration.")
            sources[name] = row.source(options, graphs)
        except InputError as missing:  # such as a head that was deleted after the earlier build
            same = old.target == options.target and changed.isdisjoint(("precision", "batch", *row.options))
            if same and all(each in old.parts and bundle.is_whole(old.parts[each]) for each in (name, *row.needs)):
                log.info("%s: kept as it is, since it cannot be made again. %s", name, missing)
                sources = {each: source for each, source in sources.items() if each not in row.needs}
            elif kept := {each: record[each] for each in row.options if each in record.keys() - changed}:
                hint = f"The earlier build had {flags(kept)}. Give what is missing again, or add --reset."
                raise InputError(f"{missing}\n{hint}") from missing
            else:
                raise
    return sources


def _old_manifest(out: Path, reset: bool) -> Manifest:
    """What `out` holds so far. A damaged manifest counts as none."""
    nothing = Manifest("")
    try:
        record = json.loads((out / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return nothing
    if not isinstance(record, dict) or "parts" not in record:
        raise InputError(f"{out / MANIFEST} belongs to another program. Give --out a folder of its own.")
    try:
        return nothing if reset else Bundle.open(out).manifest
    except BundleError:
        if isinstance(record.get("format"), int) and record["format"] > BUNDLE_FORMAT:
            raise
        return nothing


def _describe(bundle: Bundle, options: BuildOptions, old: Manifest, own_scores: dict[str, ScoreWeights]) -> None:
    """Fill in the presets that the bundle's parts can serve, and their score weights."""
    graphs = {graph for part in bundle.parts.values() for graph in part.graphs}
    served = []
    for name, preset in make_presets(options, set(bundle.parts)).items():
        if bundle.parts.keys() >= set(preset.parts) and graphs >= set(preset.graphs):
            bundle.manifest.presets[name] = msgspec.to_builtins(preset)
            served.append(preset)
        else:
            bundle.manifest.unbuilt.append(name)
    bundle.manifest.score_weights.update(choose_score_weights(served, bundle.parts, own_scores, old.score_weights))


def _remove_replaced_parts(bundle: Bundle) -> None:
    current = {part.folder for part in bundle.parts.values()}
    for folder in bundle.folder.iterdir():
        if _PART_FOLDER.fullmatch(folder.name) and folder.name not in current:
            if remove_unless_leased(folder):
                shutil.rmtree(compiled_folder(folder.name), ignore_errors=True)
            else:
                log.info("A running Engine still uses %s. The next build will remove it.", folder.name)
