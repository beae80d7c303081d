"""Gives each object an id that stays the same from frame to frame."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from runtime.optional import require
from runtime.results.detections import Detections

_PATIENCE = 30  # for how many frames an object may go unseen and keep its id
_LEAST_IOU = 0.1  # between a detection and the place where its track was expected


class Tracker:
    """ByteTrack over the frames of one video. Each class has its own tracks, and no two tracks share an id."""

    def __init__(self, first_id: int = 1) -> None:
        self._library = require("edgefirst.tracker", "track")
        self._trackers: dict[int, Any] = {}  # by class, while it has tracks
        self._ids: dict[str, int] = {}  # by the library's name for a track
        self._unused_ids, self._frames = count(first_id), count()

    def follow(self, results: Generator[Detections, None, None]) -> Iterator[Detections]:
        with closing(results):
            yield from map(self.tracked, results)

    def tracked(self, found: Detections) -> Detections:
        """The next frame's detections, with their `track_ids`."""
        # The boxes are rounded as in `to_dict`, so that a video's records can restore its tracks exactly.
        boxes = [[round(edge, 2) for edge in box] for box in found.boxes.tolist()]
        return replace(found, track_ids=self.update(boxes, found.class_ids.tolist()))

    def update(self, boxes: list[list[float]], class_ids: list[int]) -> np.ndarray:
        """The id of each box in the next frame. Every box has passed its threshold, so any may start a track."""
        corners, classes = np.array(boxes, np.float32).reshape(-1, 4), np.array(class_ids)
        frame, names = next(self._frames), [""] * len(boxes)
        for class_id in set(class_ids) - set(self._trackers):
            self._trackers[class_id] = self._library.ByteTrack(0.0, _LEAST_IOU, update=1.0, lifespan_ns=_PATIENCE)
        for class_id, tracker in self._trackers.items():
            rows = np.flatnonzero(classes == class_id)
            tracks = tracker.update(corners[rows], np.ones(len(rows), np.float32), np.zeros(len(rows), np.uintp), frame)
            for row, track in zip(rows, tracks, strict=True):
                names[row] = track.uuid
        ids = [self._ids.get(name) or self._ids.setdefault(name, next(self._unused_ids)) for name in names]
        self._forget_lost_tracks()
        return np.array(ids, np.int64)

    def _forget_lost_tracks(self) -> None:
        active = {class_id: tracker.get_active_tracks() for class_id, tracker in self._trackers.items()}
        self._trackers = {class_id: tracker for class_id, tracker in self._trackers.items() if active[class_id]}
        self._ids = {each.info.uuid: self._ids[each.info.uuid] for tracks in active.values() for each in tracks}
