"""What `Engine.detect` returns."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np
from PIL import Image

from runtime.errors import InputError
from runtime.media.images import ImageLike, Picture, read_image
from runtime.optional import require
from runtime.results.drawing import draw
from runtime.results.masks import Masks


class Detection(NamedTuple):
    box: tuple[float, float, float, float]
    score: float
    class_id: int
    label: str


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """N objects, best first. An integer index gives one Detection; a slice, mask or list gives Detections."""

    boxes: np.ndarray  # (N, 4) float32, x1 y1 x2 y2 in the pixels of the image as it is displayed
    scores: np.ndarray  # (N,) float32, 0 to 1
    class_ids: np.ndarray  # (N,) int64, positions in the prompts
    labels: list[str]
    image_size: tuple[int, int]  # width, height
    masks: Masks | None = None
    parents: np.ndarray = None  # type: ignore[assignment]  # (N,) int64, the index of the detection that each lies in, or -1
    track_ids: np.ndarray | None = None  # (N,) int64 from 1, in the results of `stream(track=True)`

    def __post_init__(self) -> None:
        if self.parents is None:
            object.__setattr__(self, "parents", np.full(len(self.scores), -1))

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Detections": ...
    def __getitem__(self, index: Any) -> "Detection | Detections":
        if isinstance(index, int | np.integer):
            box = tuple(self.boxes[index].tolist())
            return Detection(box, float(self.scores[index]), int(self.class_ids[index]), self.labels[index])
        rows = np.arange(len(self))[index].tolist()
        labels = [self.labels[row] for row in rows]
        masks = None if self.masks is None else self.masks.take(rows)
        renumbered = np.full(len(self) + 1, -1)  # a parent that is left out becomes -1
        renumbered[rows] = range(len(rows))
        fields = ("boxes", "scores", "class_ids", "track_ids")
        arrays = {name: values[rows] for name in fields if (values := getattr(self, name)) is not None}
        return replace(self, **arrays, labels=labels, masks=masks, parents=renumbered[self.parents[rows]])

    def __repr__(self) -> str:
        lines = [f"  {each.label!r} {each.score:.2f} {[round(edge) for edge in each.box]}" for each in self[:10]]
        lines += [f"  ... and {len(self) - 10} more"] * (len(self) > 10)
        return "\n".join([f"Detections({len(self)} in {self.image_size[0]}x{self.image_size[1]})", *lines])

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON. Masks, if there are any, are COCO RLE."""
        records: list[dict[str, Any]] = [
            each._asdict() | {"box": [round(edge, 2) for edge in each.box], "score": round(each.score, 5)}
            for each in self
        ]
        for record, parent in zip(records, self.parents.tolist(), strict=True):
            if parent >= 0:
                record["parent"] = parent
        if self.track_ids is not None:
            for record, track_id in zip(records, self.track_ids.tolist(), strict=True):
                record["track_id"] = track_id
        if self.masks is not None:
            for index, record in enumerate(records):
                record["mask"] = self.masks.rle(index)
        return {"width": self.image_size[0], "height": self.image_size[1], "detections": records}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def draw(self, image: ImageLike | Picture, *, bgr: bool = False) -> Image.Image:
        """A copy of the image that was searched, with the boxes, labels and masks on it."""
        shown = read_image(image, bgr=bgr).image
        if shown.size != self.image_size:
            raise InputError(f"These detections are of a {self.image_size} image, and this one is {shown.size}.")
        captions = [f"{each.label} {each.score:.2f}" for each in self]
        if self.track_ids is None:
            return draw(shown, self.boxes, captions, self.class_ids, self.masks)
        captions = [f"#{track_id} {caption}" for track_id, caption in zip(self.track_ids, captions, strict=True)]
        return draw(shown, self.boxes, captions, self.track_ids, self.masks)

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, for its annotators and zones. Masks are expanded to full size."""
        return require("supervision", "supervision").Detections(
            xyxy=self.boxes.copy(),
            mask=np.stack(list(self.masks)) if self.masks else None,
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.labels, str)},
        )
