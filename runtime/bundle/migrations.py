"""Brings the record of an older manifest up to today's format, in memory. The bundle's graphs serve as they are."""

import json
from importlib.resources import files
from typing import Any

from runtime.bundle.digests import digest

Record = dict[str, Any]


def migrated(record: Record) -> Record:
    return _from_format_1(record) if record["format"] == 1 else record


def _from_format_1(old: Record) -> Record:
    """Format 1 left its presets and score weights to the runtime. `format1.json` holds them as they were."""
    frozen = json.loads((files("runtime.bundle") / "format1.json").read_bytes())
    parts = {"grounding" if name == "open_detector" else name: _part(name, each) for name, each in old["parts"].items()}
    size = max(parts["rpn"]["graphs"]["rpn_landscape"]["inputs"]["pixels"][0])
    presets, unbuilt = {}, []
    for each in frozen["presets"]:
        if not parts.keys() >= set(each["needs"]):
            unbuilt.append(each["name"])
            continue
        missing = {"grounding"} - parts.keys()
        stages = [
            stage | {"reads": [name for name in stage.get("reads", []) if name not in missing]}
            for stage in each["stages"]
            if stage.get("writes") not in missing
        ]
        presets[each["name"]] = each | {"stages": stages, "decode_size": each["detail"] * size}
    options = _options(old, parts, size, frozen["shipped_head"])
    score_weights = {
        name: each for name, each in frozen["score_weights"].items() if parts.keys() >= each["fitted_for"].keys()
    }
    return old | {
        "format": 2,
        "parts": parts,
        "presets": presets,
        "unbuilt": unbuilt,
        "score_weights": score_weights,
        "options": options,
    }


def _part(name: str, old: Record) -> Record:
    info = old["info"]
    kinds: dict[str, Record] = {
        "text": {"kind": "clip", "text": info | {"graph": "text"}, "logit_scale": 100.0},
        "rpn": {"kind": "source", "cues": ["proposal", "objectness", "fit"]},
        "detector": {"kind": "source", "cues": ["objectness"]},
        "crops": {"kind": "crop", "text": info | {"graph": "crop_text"}},
        "sam": {"kind": "sam"},
        "open_detector": {"kind": "grounding"},
    }
    graphs = {graph: each | {"weights": [f"{graph}.weights"]} for graph, each in old["graphs"].items()}
    return old | {"weights": "", "settings": info | kinds[name], "graphs": graphs}


def _options(old: Record, parts: Record, size: int, shipped_head: str) -> Record:
    """The build's options, as far as its parts show them.

    Format 1 did not note the paths of a user's own files. They get a name that does not exist, and a rebuild keeps
    a part whose files it cannot find.
    """
    lost = "(not recorded)"
    options: Record = {"preset": "accurate" if "crops" in parts else "balanced" if "detector" in parts else "rpn"}
    options |= {"target": old["target"], "size": size, "masks": "sam" in parts}
    for part, option in {
        "text": "clip",
        "detector": "detector",
        "crops": "labeller",
        "sam": "sam",
        "grounding": "open_detector",
    }.items():
        if part in parts:
            options[option] = parts[part]["checkpoint"] if "/" in parts[part]["checkpoint"] else lost
    if options.get("open_detector") == lost:  # it would also stand for the OWL that a rebuild adds
        del options["open_detector"]
    if "sam" in parts:
        options["sam_size"] = parts["sam"]["graphs"]["sam_encoder"]["inputs"]["pixels"][0][0]
    if digest(parts["rpn"]["info"]["classes"], parts["rpn"]["info"]["seen"]) != shipped_head:
        options["head"] = lost
    if any("ranges.json" in part["checksums"] for part in parts.values()):
        options["calibration"] = lost
    precisions = {graph["precision"] for part in parts.values() for graph in part["graphs"].values()}
    if precisions == {"fp32"} or ("int8" in precisions and old["target"] != "cpu"):
        options["precision"] = "fp32" if precisions == {"fp32"} else "int8"
    return options
