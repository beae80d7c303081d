"""Chooses the score weights that go into a bundle: only ones that were fitted for its own models."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from runtime.bundle import Part, ScoreWeights
from runtime.errors import InputError
from runtime.pipeline.presets import Preset
from runtime.pipeline.stage import ScoredStage

log = logging.getLogger("ovdet")

# The second file has the weights that differ for the open detector without its adapters.
SHIPPED = [Path(__file__).parent / "assets" / name for name in ("scores.json", "scores_without_adapters.json")]


def read_score_weights(path: Path) -> dict[str, ScoreWeights]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, ScoreWeights])
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a file from export/fit_scores.py: {error}") from error


def choose_score_weights(
    presets: Iterable[Preset],
    parts: Mapping[str, Part],
    given: Mapping[str, ScoreWeights],
    earlier: Mapping[str, ScoreWeights],
) -> dict[str, ScoreWeights]:
    """For each name that the presets read: the user's own weights, the shipped ones, the bundle's, or unfitted ones."""

    def suits(weights: ScoreWeights) -> bool:
        return all(name in parts and parts[name].weights == digest for name, digest in weights.fitted_for.items())

    if wrong := [name for name, each in given.items() if not suits(each)]:
        raise InputError(f"The score weights {wrong[0]!r} in --scores were fitted for other models than these.")
    offers = [
        {name: msgspec.structs.replace(each, origin="user") for name, each in given.items()},
        {name: each for name, each in earlier.items() if each.origin == "user"},
        *map(read_score_weights, SHIPPED),
        {name: each for name, each in earlier.items() if each.origin == "shipped"},
    ]
    chosen = {}
    for stage in (stage for preset in presets for stage in preset.stages):
        formulas = stage.formulas if isinstance(stage, ScoredStage) else {}
        for name in stage.score_weights:
            unfitted = ScoreWeights({}, formulas[name].unfitted if name in formulas else {"bias": 0}, origin="unfitted")
            chosen[name] = next((each[name] for each in offers if name in each and suits(each[name])), unfitted)
    if plain := [name for name, each in chosen.items() if each.origin == "unfitted"]:
        log.warning(
            "No score weights were fitted for these models, so %s use the models' own scores. "
            "Check your threshold with ovdet eval, or fit weights with export/fit_scores.py.",
            ", ".join(plain),
        )
    return chosen
