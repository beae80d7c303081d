"""One call of `Engine.detect`: the preset on the picture and on any closer views, and then the caller's options."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runtime.media.images import Picture
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.nesting import find_parents, one_label_each, without_orphans
from runtime.pipeline.presets import Preset
from runtime.pipeline.stages.segment import refined_boxes
from runtime.pipeline.tiling import search_close_ups, search_tiles, segment_tiles, window_frame
from runtime.pipeline.windows import close_ups, crowd_tiles, pattern_sample, strip_tiles, tile_windows
from runtime.results.detections import Detections
from runtime.results.masks import Masks

_FAINT = 0.3  # a candidate under this share of its threshold cannot matter when views are joined
_PER_VIEW = 100  # candidates that are kept from each view, unless the caller wants more


@dataclass(frozen=True)
class Search:
    preset: Preset
    floors: np.ndarray  # (C,) the lowest score to keep for each of the vocabulary's rows
    parents: np.ndarray  # (C,) the row that each row's objects must lie in, or -1
    most: int
    masks: bool
    exclusive: bool
    tile: int | None  # None lets the picture decide, and 0 is for no tiles

    def __call__(self, frame: Frame, in_full: Callable[[], Picture]) -> Detections:
        """`in_full` gives the picture with all of its pixels, of which the frame may hold fewer."""
        found, size = self.preset.search(frame), frame.picture.size
        windows = tile_windows(size, self.tile) if self.tile else np.array([(0, 0, *size)])
        if self.tile is None and self.preset.tiles:
            windows = max(strip_tiles(size), crowd_tiles(size, found), key=len)
            if len(windows) == 1 and (sample := pattern_sample(frame.picture, found)) is not None:
                windows = crowd_tiles(size, self._view(window_frame(frame.showing(in_full()), sample)), sample=True)
        if len(windows) > 1:
            frame = frame.showing(in_full())
            found = search_tiles(frame, windows, self._trimmed(found), self._view)
        nested, parent_rows = (self.parents >= 0).any(), np.setdiff1d(self.parents, -1)
        for row in sorted(parent_rows, key=self._depth):  # outer parents first
            if len(closer := close_ups(size, self._passing(found.take(found.rows == row)).best().boxes)):
                frame = frame.showing(in_full())
                found = search_close_ups(frame, closer, self._trimmed(found), self._view, self.parents == row)
        found = self._passing(found)
        found = without_orphans(found, self.parents) if nested else found
        found = (one_label_each(found, self.parents) if self.exclusive else found).best(self.most)
        found = without_orphans(found, self.parents) if nested else found
        boxes, masks = found.boxes, None
        if self.masks:
            patches = segment_tiles(frame, windows, boxes)
            boxes, masks = refined_boxes(frame, boxes, patches), Masks(patches, size)
        class_ids = frame.vocabulary.ids[found.rows]
        labels = [frame.vocabulary.names[index] for index in class_ids.tolist()]
        return Detections(boxes, found.scores, class_ids, labels, size, masks, find_parents(found, self.parents))

    def _view(self, frame: Frame) -> Candidates:
        return self._trimmed(self.preset.search(frame))

    def _trimmed(self, found: Candidates) -> Candidates:
        return found.take(found.scores >= _FAINT * self.floors[found.rows]).best(max(self.most, _PER_VIEW))

    def _passing(self, found: Candidates) -> Candidates:
        return found.take(found.scores >= self.floors[found.rows])

    def _depth(self, row: int) -> int:
        return 0 if self.parents[row] < 0 else 1 + self._depth(self.parents[row])
