"""Writes the tiny bundle of the current format, with its answers: `python -m tests.stored.write_bundle`.

Run it with Pillow 12, and only while that format is unreleased. A released format's sample never changes.
"""

import json
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pytest

from export.build import build
from export.options import BuildOptions
from export.presets import make_presets
from runtime import Engine
from runtime.bundle import ScoreWeights
from runtime.bundle.manifest import BUNDLE_FORMAT
from tests.support import samples, tiny_modules, tiny_parts


def seeded_score_weights(bundle):
    """Weights near the unfitted ones, in which every feature counts."""
    random, parts = np.random.default_rng(0), {name: part.weights for name, part in bundle.parts.items()}
    formulas = {
        name: formula
        for preset in make_presets(BuildOptions(), set(parts)).values()
        for stage in preset.stages
        for name, formula in getattr(stage, "formulas", {}).items()
    }
    weights = {}
    for name, own in bundle.manifest.score_weights.items():
        formula = formulas.get(name)
        named = {key: round(each + random.uniform(0.05, 0.2), 2) for key, each in ({"bias": -1} | own.named).items()}
        vector = [] if formula else np.tile(random.normal(0, 0.1, 8).round(2), tiny_modules.WIDTH // 8).tolist()
        weights[name] = ScoreWeights(
            {part: parts[part] for part in (formula.parts if formula else ["text"])}, named, vector
        )
    return weights


def main():
    with tempfile.TemporaryDirectory() as temporary, pytest.MonkeyPatch.context() as patch:
        home = Path(temporary)
        patch.setenv("OVDET_CACHE", temporary)
        tiny_parts.install(patch, home)
        out, scores = home / "bundle", home / "scores.json"
        built = build(out, preset="accurate", target="cpu", size=256, sam_size=256, open_detector="tiny/grounding-dino")
        scores.write_bytes(msgspec.json.encode(seeded_score_weights(built)))
        answers = {}
        for preset in build(out, scores=scores).manifest.presets:
            with Engine(out, preset, "cpu") as engine:
                answers[preset] = samples.answers(engine)
                if preset == "balanced":
                    engine.vocabulary(samples.by_example()).save(out / "vocabulary.npz")
        (out / "answers.json").write_text(json.dumps(answers))
        samples.pack(out, BUNDLE_FORMAT)


if __name__ == "__main__":
    main()
