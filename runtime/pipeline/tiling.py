"""Searches a picture in closer views, and joins what the seams cut."""

from collections.abc import Callable

import numpy as np

from box_kernels import bcc, gatherers
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stages.segment import segment
from runtime.results.masks import Patch

_EDGE = 0.01  # a box this close to a seam, in tile sizes, counts as cut
_NESTED = 0.8  # the share of its score that a box keeps inside a better one, which another view may have seen whole
_INSIDE = 0.7  # a piece belongs to an object that was seen whole if this share of it lies in that box ...
_WHOLE_SCORE = 0.5  # ... and the object has at least this share of the piece's score
_ALIGNED = 0.6  # two pieces continue each other if they share this much of their joint width or height ...
_PIECE_SCORE = 0.3  # ... and the weaker has at least this share of the stronger's score


def search_tiles(
    frame: Frame, windows: np.ndarray, whole: Candidates, search: Callable[[Frame], Candidates]
) -> Candidates:
    """Merges `whole`, which was found in the first window, with what `search` finds in each of the others."""
    uncut, cut = zip(*(_search_window(frame, window, search) for window in windows[1:]), strict=True)
    whole, origins = Candidates.concatenate(whole, *uncut), np.repeat(range(len(cut)), [len(each.rows) for each in cut])
    return _merged(whole, _join_pieces(Candidates.concatenate(*cut), origins, whole))


def search_close_ups(
    frame: Frame, windows: np.ndarray, whole: Candidates, search: Callable[[Frame], Candidates], wanted: np.ndarray
) -> Candidates:
    """Merges `whole` with the objects of the `wanted` (C,) classes that `search` finds uncut in the windows."""
    found = Candidates.concatenate(*(_search_window(frame, window, search)[0] for window in windows))
    return _merged(whole, found.take(wanted[found.rows]))


def _search_window(
    frame: Frame, window: np.ndarray, search: Callable[[Frame], Candidates]
) -> tuple[Candidates, Candidates]:
    """The candidates that lie within a window, and those that its edge cuts, in the whole picture's pixels."""
    found = search(window_frame(frame, window))
    found = found._replace(boxes=found.boxes + np.tile(window[:2], 2).astype(np.float32))
    near = np.abs(found.boxes - window) < _EDGE * (window[2:] - window[:2]).max()
    at_seam = (near & (window != (0, 0, *frame.picture.size))).any(1)
    return found.take(~at_seam), found.take(at_seam)


def _merged(*parts: Candidates) -> Candidates:
    found = Candidates.concatenate(*parts)
    found = found.merged(bcc(found.boxes, found.scores, found.rows, nested=_NESTED))
    return found.take(~gatherers(found.boxes, found.scores, found.rows))


def _join_pieces(cut: Candidates, origins: np.ndarray, whole: Candidates) -> Candidates:
    """Drop the pieces of objects that another window saw whole. Join those that continue across a seam.

    `origins` holds each piece's tile.
    """
    order = np.argsort(-cut.scores, kind="stable")
    cut, origins = cut.take(order), origins[order]
    kept = np.ones(len(cut.rows), bool)
    for row in np.unique(cut.rows):
        pieces, others = np.flatnonzero(cut.rows == row), whole.take(whole.rows == row)
        for piece in pieces:
            box = cut.boxes[piece]
            inside = _shared_sides(box, others.boxes).prod(1) > _INSIDE * (box[2:] - box[:2]).prod()
            kept[piece] = not (inside & (others.scores > _WHOLE_SCORE * cut.scores[piece])).any()
        for piece in pieces:
            box, tiles = cut.boxes[piece], [origins[piece]]
            while kept[piece]:
                boxes = cut.boxes[pieces]
                shared = _shared_sides(box, boxes)
                spanned = np.maximum(box[2:], boxes[:, 2:]) - np.minimum(box[:2], boxes[:, :2])
                continues = (
                    (shared.min(1) > 0) & ((shared / spanned).max(1) > _ALIGNED) & kept[pieces] & (pieces > piece)
                )
                continues &= ~np.isin(origins[pieces], tiles) & (cut.scores[pieces] > _PIECE_SCORE * cut.scores[piece])
                if not continues.any():
                    break
                other = pieces[continues.argmax()]
                box[:2], box[2:] = (np.minimum(box, cut.boxes[other])[:2], np.maximum(box, cut.boxes[other])[2:])
                kept[other] = False
                tiles.append(origins[other])
    return cut.take(kept)


def _shared_sides(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2]), 0)


def segment_tiles(frame: Frame, windows: np.ndarray, boxes: np.ndarray) -> list[Patch]:
    """Each box's mask, taken in a tile that holds the box if there is one, and else in the whole picture."""
    holds = (boxes[:, None, :2] >= windows[:, :2]).all(2) & (boxes[:, None, 2:] <= windows[:, 2:]).all(2)
    chosen = (holds * np.arange(len(windows))).argmax(1)
    patches: dict[int, Patch] = {}
    for index in np.unique(chosen):
        rows, offset = np.flatnonzero(chosen == index), np.tile(windows[index, :2], 2).astype(np.float32)
        found, _ = segment(window_frame(frame, windows[index]) if index else frame, boxes[rows] - offset)
        patches |= {int(row): Patch(each.logits, each.window + offset) for row, each in zip(rows, found, strict=True)}
    return [patches[row] for row in range(len(boxes))]


def window_frame(frame: Frame, window: np.ndarray) -> Frame:
    frame.segmenting = False  # the lane is about to hold another picture's features
    return frame.showing(frame.picture.cropped(*window.tolist()))
