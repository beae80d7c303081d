"""Fit a bundle's score weights to labelled images: `python export/fit_scores.py DATA --out FILE`.

The presets' own stages gather the evidence and apply the weights, so what is fitted is what runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import typer
from tqdm import tqdm

from export.options import HEAD, BuildOptions
from export.records import ADAPTERS_FILE, HEAD_FILE
from export.score_weights import read_score_weights
from export.scoring.probes import fit_people, typical_region
from export.scoring.regression import Aims, Sample, fit_stage
from runtime import Engine, Vocabulary
from runtime.bundle import Bundle, ScoreWeights
from runtime.bundle.settings import OwlSettings
from runtime.datasets.coco import CocoSet, LabelledImage
from runtime.datasets.reading import read_dataset
from runtime.media.images import read_image
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stage import Formula, ScoredStage
from runtime.pipeline.stages import Join, Regions

# The promises on other images are 2% of absent classes, and a precision of 0.6 for `fast` and 0.65 for the others.
# Untrained classes get the whole 2%, since most absent classes of a fitting set are close kin of the present ones.
# Adapters have learnt which of the fitting sets' classes are absent, so those fire less than a user's classes would.
# The last aim prevents that: it is what the plain open detector gives on COCO photos with some of LVIS's labels.
AIMS = {
    "trained": Aims(precision=0.67, firing=0.015),
    "untrained": Aims(precision=0.5, firing=0.02, unboxed=0.035),
    "trained alone": Aims(precision=0.75),
    "untrained alone": Aims(precision=0.75, firing=0.007, unboxed=0.012),
}


class FittingSet(NamedTuple):
    labelled: CocoSet
    partial: bool = False  # a class that has no box in an image may still be there


def frames(engine: Engine, images: Sequence[LabelledImage], vocabulary: Vocabulary) -> Iterator[Frame]:
    for image in tqdm(images, leave=False, disable=None):
        with engine.frame(read_image(image.path), vocabulary) as frame:
            yield frame


def fit_preset(engine: Engine, sets: Sequence[FittingSet]) -> dict[str, ScoreWeights]:
    """Run the preset one stage at a time over all images, and fit each scored stage before the next one reads it."""
    stages = engine.preset.stages
    fitted: dict[str, ScoreWeights] = {}
    earlier: list[Formula] = []
    fits = [isinstance(each, ScoredStage) and not (isinstance(each, Regions) and each.besides) for each in stages]
    judge = next((each.judge for each in stages if isinstance(each, Join)), "rpn")
    vocabularies = [engine.vocabulary(each.labelled.classes) for each in sets]
    written: list[dict[str, Candidates]] = [{} for each in sets for _ in each.labelled.images]
    for stage, fit in list(zip(stages, fits, strict=True))[: len(fits) - fits[::-1].index(True)]:
        samples, results = [], iter(written)
        for group, ((labelled, partial), vocabulary) in enumerate(zip(sets, vocabularies, strict=True)):
            for image, frame in zip(labelled.images, frames(engine, labelled.images, vocabulary), strict=True):
                own = next(results)
                inputs = [own[name] for name in stage.reads]
                if fit and isinstance(stage, ScoredStage):
                    trained = frame.models.trained(vocabulary, judge).mask
                    samples.append(
                        Sample(_by_row(image, vocabulary), stage.evidence(frame, *inputs), group, trained, partial)
                    )
                else:
                    own[stage.writes] = stage(frame, *inputs)
        if fit and isinstance(stage, ScoredStage):
            weights = fit_stage(stage.formulas, samples, AIMS)
            for name, each in weights.items():
                fitted[name] = _record(engine.bundle, _depends_on(stage.formulas[name], earlier), each)
            earlier += stage.formulas.values()
            weights = {name: engine.bundle.score_weights(name).named for name in stage.formulas} | weights
            for own, sample in zip(written, samples, strict=True):
                own[stage.writes] = sample.evidence.scored(weights)
    return fitted


def _depends_on(formula: Formula, earlier: Sequence[Formula]) -> list[str]:
    """The formula's own parts, and those behind the scores that earlier stages gave the same classes."""
    return [part for each in (formula, *earlier) if each.trained == formula.trained for part in each.parts]


def adapted_on(bundle: Bundle) -> set[str]:
    """The names of the photos that trained the adapters which were merged into the bundle's open detector, if any."""
    adapters = BuildOptions.from_record(bundle.manifest.options).adapters
    if not adapters or "owl" not in bundle.parts:
        return set()
    merged = bundle.part("owl").weights != bundle.settings("owl", OwlSettings).text.model
    return set(ADAPTERS_FILE.record(adapters)["trained_on"] if merged else ())


def _by_row(image: LabelledImage, vocabulary: Vocabulary) -> LabelledImage:
    """The image with the vocabulary's rows for class ids, and without the boxes of a class that repeats another."""
    kept = np.isin(image.class_ids, vocabulary.ids)
    rows = np.searchsorted(vocabulary.ids, image.class_ids[kept])
    return replace(image, boxes=image.boxes[kept], class_ids=rows, crowd=image.crowd[kept])


def _record(bundle: Bundle, parts: Sequence[str], named: dict[str, float], vector: Sequence = ()) -> ScoreWeights:
    digests = {name: bundle.part(name).weights for name in parts}
    return ScoreWeights(digests, named, np.round(np.array(vector, float), 4).tolist())


def fit_probes(engine: Engine, labelled: CocoSet) -> dict[str, ScoreWeights]:
    vocabulary = engine.vocabulary(labelled.classes)
    with engine.frame(read_image(labelled.images[0].path), vocabulary) as frame:
        bias, people = fit_people(frame.models, frame.lane)
    typical = typical_region(zip(labelled.images, frames(engine, labelled.images, vocabulary), strict=True))
    return {
        "clip.people": _record(engine.bundle, ["text"], {"bias": round(bias, 4)}, people.tolist()),
        "clip.typical_region": _record(engine.bundle, ["text"], {}, typical.tolist()),
    }


def main(
    data: Annotated[
        Path, typer.Argument(help="A labelled set. Photos that trained the head or adapters are left out.")
    ],
    out: Annotated[Path, typer.Option(help="The JSON file to write, or to update. Build with: --scores FILE.")],
    more: Annotated[list[Path] | None, typer.Option(help="A further folder or label file. Repeatable.")] = None,
    partial: Annotated[
        list[Path] | None, typer.Option(help="The same, where a class without a box may be there.")
    ] = None,
    preset: Annotated[list[str] | None, typer.Option(help="Repeatable. Default: fast, balanced and accurate.")] = None,
    images: Annotated[int, typer.Option(min=1, help="The most images to take from each set.")] = 300,
    bundle: Annotated[Path | None, typer.Option(help="The bundle whose models are to be scored.")] = None,
    head: Annotated[Path, typer.Option(help="The bundle's head.")] = HEAD,
) -> None:
    built, record = Bundle.open(bundle), HEAD_FILE.record(head)
    adapted = adapted_on(built)
    sets: list[FittingSet] = []
    for path in [data, *(more or []), *(partial or [])]:
        # The head was not taught the further sets' classes, so it may have seen their photos.
        labelled, left_out = read_dataset(path, split="val"), adapted.union(() if sets else record["trained_on"])
        if not (fresh := [each for each in labelled.images if each.path.stem not in left_out]):
            raise typer.BadParameter(f"all photos of {path} trained the head or the adapters. Train with --holdout.")
        sets.append(FittingSet(replace(labelled, images=fresh[:images]), path in (partial or [])))
    fitted, served = read_score_weights(out) if out.exists() else {}, built.manifest.presets
    for name in preset or [each for each in ("fast", "balanced", "accurate") if each in served]:
        with Engine(bundle, name) as engine:
            if isinstance(engine.preset.stages[0], Regions):
                fitted |= fit_probes(engine, sets[0].labelled)
            fitted |= fit_preset(engine, sets)
        lines = [
            b"%b: %b" % (msgspec.json.encode(key), msgspec.json.encode(each)) for key, each in sorted(fitted.items())
        ]
        out.write_bytes(b"{\n%b\n}\n" % b",\n".join(lines))


if __name__ == "__main__":
    typer.run(main)
