"""Fit the score calibration on the images that a head kept back: `python export/fit_scores.py DATA --out FILE`.

A score is a logistic function of CLIP's probability and the source's own cues. The weights are fitted to how
well boxes match the labels. Each bias is then moved until the default threshold seldom fires on an absent class.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from box_kernels import nms
from export.models.rpn import read_record
from export.options import HEAD
from runtime import Engine
from runtime.datasets.coco import CocoSet, LabelledImage
from runtime.datasets.evaluation import match
from runtime.media.images import read_image
from runtime.pipeline.frame import Candidates, Frame
from runtime.pipeline.scoring import THRESHOLD, fitted, logit, sigmoid
from runtime.pipeline.stages.consolidate import Consolidate, give_way
from runtime.pipeline.stages.regions import Evidence, Regions, embed
from runtime.pipeline.stages.relabel import Relabel
from runtime.vocabulary.class_files import read_lines

_SOURCES = ("rpn", "detector")
_OVERLAPS = (0.5, 0.6, 0.7, 0.8)
# The shares of absent classes that pass the threshold. The promise is 2% on other images; trained classes are
# found well with less, which spares their users many duplicates.
_FIRING_KNOWN, _FIRING_OPEN = 0.011, 0.015
_CROPPED_IMAGES = 150


def _scores(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return sigmoid(features[:, : len(weights) - 1] @ weights[:-1] + weights[-1])


def _rightness(image: LabelledImage, boxes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For boxes in order of score, the share of the IoU thresholds at which each is a true positive."""
    return np.mean([match(image, boxes, rows, iou) >= 0 for iou in _OVERLAPS], 0)


def _fit(samples: Sequence[tuple[np.ndarray, ...]], class_weights: np.ndarray) -> np.ndarray:
    """Logistic regression on each image's features, rightness and rows. Returns the weights, then the bias."""
    features, right, rows = map(np.concatenate, zip(*samples, strict=True))
    outcomes, weights = np.repeat([1, 0], len(right)), np.concatenate([right * class_weights[rows], 1 - right])
    model = LogisticRegression(max_iter=300).fit(np.tile(features, (2, 1)), outcomes, weights)
    return np.append(model.coef_, model.intercept_)


def _fit_source(images: list[LabelledImage], seen: list[Evidence], count: int, class_weights: np.ndarray) -> np.ndarray:
    """Weights of the first `count` features, fitted twice on what NMS leaves under the weights so far."""
    weights = np.append(np.full(count, 0.5), 0)
    for _ in range(2):
        samples = []
        for image, each in zip(images, seen, strict=True):
            kept = nms(each.boxes, _scores(each.features, weights), Consolidate.iou, each.rows)[:300]
            right = _rightness(image, each.boxes[kept], each.rows[kept])
            samples.append((each.features[kept, :count], right, each.rows[kept]))
        weights = _fit(samples, class_weights)
    return weights


def _shift(
    images: list[LabelledImage], found: Sequence[Candidates], classes: int, firing: float = _FIRING_OPEN
) -> float:
    """What to add to every logit so that the threshold lets `firing` of the absent classes through."""
    best = np.zeros((len(images), classes))
    for row, image, each in zip(best, images, found, strict=True):
        np.maximum.at(row, each.rows, each.scores)
        row[image.class_ids] = np.nan
    return float(logit(np.array(THRESHOLD)) - logit(np.array(np.nanquantile(best, 1 - firing))))


def _candidates(*scored: tuple[Evidence, np.ndarray]) -> Candidates:
    """One source's candidates, or two sources' as `balanced` joins them, with every class taken as untrained."""
    found = Candidates.none()
    for each, weights in scored:
        found = found.with_source(each.boxes, _scores(each.features, weights), each.rows, each.known & False)
    return give_way(found.best(2000))


def _fit_crops(
    images: list[LabelledImage], frames: Iterator[Frame], found: list[Candidates], class_weights: np.ndarray
) -> np.ndarray:
    samples, rescored = [], []
    for image, frame, each in zip(images, frames, found, strict=False):
        each = Consolidate()(frame, each).best()
        chosen, features = Relabel().evidence(frame, each)
        samples.append((features, _rightness(image, each.boxes, each.rows)[chosen], each.rows[chosen]))
        rescored.append(each.take(chosen))
    weights = _fit(samples, class_weights)
    rescored = [each._replace(scores=_scores(own[0], weights)) for each, own in zip(rescored, samples, strict=True)]
    weights[-1] += _shift(images, rescored, len(class_weights))
    return weights


def _rounded(values: np.ndarray) -> list[float]:
    return values.astype(float).round(4).tolist()


def fit_people(engine: Engine) -> list[float]:
    """Logistic weights that tell a description of a person from the background's other words, then the bias."""
    lexicon, phrases = engine._models.lexicon, read_lines(Path(__file__).with_name("people.txt"))
    people = engine.vocabulary([phrase for line in phrases for phrase in line]).words
    others = lexicon.embeddings[[group[0] != "person" for group in lexicon.background.groups]]
    model = LogisticRegression(C=10, class_weight="balanced")
    model.fit(lexicon.meanings(np.concatenate([people, others])), np.repeat([1, 0], [len(people), len(others)]))
    return _rounded(np.append(model.coef_, model.intercept_))


def fit(images: list[LabelledImage], frames: Callable[[], Iterator[Frame]], classes: int) -> dict[str, Any]:
    seen: dict[str, list[Evidence]] = {source: [] for source in _SOURCES}
    regions = []
    for image, frame in zip(images, frames(), strict=True):
        for source in _SOURCES:
            seen[source].append(Regions(source, labels=classes).evidence(frame))
        regions += list(embed(frame, image.boxes))
    # Common classes count less, or the fit would be about people.
    counts = np.bincount(np.concatenate([image.class_ids for image in images]), minlength=classes)
    class_weights = np.minimum(np.median(counts) / np.maximum(counts, 1), 1)
    known, opened = {}, {}
    for source, own in seen.items():
        count = own[0].features.shape[1]
        known[source] = _fit_source(images, own, count, class_weights)
        known[source][-1] += _shift(
            images, [_candidates((each, known[source])) for each in own], classes, _FIRING_KNOWN
        )
        opened[source] = _fit_source(images, own, count - 1, class_weights)

    def joined() -> list[Candidates]:
        return [_candidates(*zip(pair, opened.values(), strict=True)) for pair in zip(*seen.values(), strict=True)]

    for _ in range(3):  # one shift for both sources, so that they stay comparable
        shift = _shift(images, joined(), classes)
        for weights in opened.values():
            weights[-1] += shift
    crops = _fit_crops(images[:_CROPPED_IMAGES], frames(), joined(), class_weights)
    sources = {
        name: {"known": _rounded(known[name]), "open": _rounded(np.insert(opened[name], -1, 0))} for name in seen
    }
    return {"sources": sources, "crops": _rounded(crops), "mean_region": _rounded(np.mean(regions, 0))}


def main(
    data: Annotated[Path, typer.Argument(help="The COCO-format folder that the head was trained on.")],
    out: Annotated[Path, typer.Option(help="The JSON file to write: runtime/data/calibration.json.")],
    bundle: Annotated[Path | None, typer.Option(help="An `accurate` bundle with that head.")] = None,
    head: Path = HEAD,
) -> None:
    dataset, held_out = CocoSet.read(data), set(read_record(head)["held_out"])
    images = [image for image in dataset.images if image.path.stem in held_out and len(image.boxes)]
    if not images:
        raise typer.BadParameter("the head kept back none of these images. Train it with --holdout.")
    with Engine(bundle, "accurate") as engine:
        fitted()["people"] = fit_people(engine)  # first, because the stages read it
        vocabulary = engine.vocabulary(dataset.classes)

        def frames() -> Iterator[Frame]:
            for image in tqdm(images, disable=None):
                with engine._backend.lane() as lane:
                    yield Frame(read_image(image.path), vocabulary, engine._models, lane)

        out.write_text(json.dumps(fitted() | fit(images, frames, len(vocabulary))) + "\n")


if __name__ == "__main__":
    typer.run(main)
