"""The one place where several models' views of a box become one score."""

import numpy as np
from msgspec import Struct

from box_kernels import deficits, logit, partners
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stage import Evidence, Formula, ScoredStage

_SAME_OBJECT = 0.5
_OVERLAPPING = 0.6  # of the smaller box
BEHIND = ("behind the best", "behind a neighbour")


class Source(Struct, frozen=True):
    """How the join treats one of the lists that it reads."""

    part: str
    floor: float  # the logit that stands for "no such box", and the lowest that counts
    box_weight: float = 0.0  # its say in the joined box; with none, it only gives opinions on the others' boxes
    classes: str = "all"  # or "trained" or "untrained"
    alone: bool = False  # whether a high score of its own is enough, whatever the others say
    # A coarse feature map says little about a small box. Below this share of the picture's side, the source's logit
    # fades towards `neutral`.
    sharp_from: float = 0.0
    neutral: float = 0.0


class Join(ScoredStage, frozen=True, kw_only=True):
    """Scores the sources' best `count` candidates each, by what every source says about the same object and class.

    A source's feature is the logit of its own candidate there. Two more say how far the first source ranks the box
    behind others of its class. Classes that the part `judge` was trained on have weights of their own. The weights are
    named "<name>.trained" and "<name>.untrained".
    """

    name: str
    sources: tuple[Source, ...]  # one for each of `reads`
    judge: str
    count: int = 400
    floor: float = 0.04  # candidates from this score are taken beyond `count`
    writes: str = "joined"

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.judge,)

    @property
    def formulas(self) -> dict[str, Formula]:
        formulas = {}
        for kind in ("trained", "untrained"):
            own = {
                name: each for name, each in zip(self.reads, self.sources, strict=True) if each.classes in ("all", kind)
            }
            boxed = [name for name, each in own.items() if each.box_weight]
            weights = {name: (name in boxed) / len(boxed) for name in own}
            weights |= dict.fromkeys(BEHIND, 0.0)
            parts = tuple(dict.fromkeys(each.part for each in own.values()))
            formulas[f"{self.name}.{kind}"] = Formula(weights, parts, kind == "trained")
            for name, each in own.items():
                if each.alone:
                    formulas[f"{self.name}.{kind}.{name}"] = Formula({name: 1}, (each.part,), kind == "trained", True)
        return formulas

    def evidence(self, frame: Frame, *inputs: Candidates) -> Evidence:
        proposed = [
            found.best(max(self.count, int((found.scores >= self.floor).sum())) * bool(each.box_weight))
            for found, each in zip(inputs, self.sources, strict=True)
        ]
        found, origin = (
            Candidates.concatenate(*proposed),
            np.repeat(range(len(inputs)), [len(n.rows) for n in proposed]),
        )
        features, sums, weights = {}, 1e-9 * found.boxes, np.full(len(origin), 1e-9, np.float32)
        for number, (name, own, source) in enumerate(zip(self.reads, inputs, self.sources, strict=True)):
            boxes, scores, overlap = _views(found, origin != number, own)
            features[name] = np.maximum(logit(scores), source.floor) - source.neutral
            if source.sharp_from:
                sides = np.sqrt(((found.boxes[:, 2:] - found.boxes[:, :2]) / frame.picture.size).prod(1))
                features[name] *= np.minimum(sides / source.sharp_from, 1)
            say = source.box_weight * scores * overlap**2
            sums, weights = sums + say[:, None] * boxes, weights + say
        found = found._replace(boxes=sums / weights[:, None])
        features.update(behind(found, features[self.reads[0]]))
        trained = frame.models.trained(frame.vocabulary, self.judge).mask[found.rows]
        applies = {name: trained == formula.trained for name, formula in self.formulas.items()}
        return Evidence(found._replace(trained=trained), features, applies)


def behind(found: Candidates, odds: np.ndarray) -> dict[str, np.ndarray]:
    """A box that trails another of its class is often a part of that object, or a looser box around it."""
    best, neighbour = deficits(found.boxes, odds, found.rows, _OVERLAPPING)
    return dict(zip(BEHIND, (best, np.minimum(neighbour, 1)), strict=True))


def _views(found: Candidates, others: np.ndarray, own: Candidates) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One source's box, score and overlap for each of `found`, where `others` marks those that are not its own."""
    boxes, scores, overlap = found.boxes.copy(), found.scores * ~others, (~others).astype(np.float32)
    if others.any() and len(own.rows):
        twins, shared = partners(found.boxes[others], found.rows[others], own.boxes, own.scores, own.rows, _SAME_OBJECT)
        boxes[others], scores[others], overlap[others] = own.boxes[twins], own.scores[twins] * (twins >= 0), shared
    return boxes, scores, overlap
