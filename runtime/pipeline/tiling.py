"""Searches a large picture in overlapping tiles, and joins what the seams cut."""

import math
from collections.abc import Callable

import numpy as np

from box_kernels import bcc
from runtime.errors import InputError
from runtime.media.images import Picture
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stages.segment import segment
from runtime.results.masks import Patch

MAX_TILES = 1000
_OVERLAP = 0.2
_EDGE = 0.01  # a box this close to a seam, in tile sizes, counts as cut
_PER_TILE = 100
_INSIDE = 0.7  # a piece belongs to an object that was seen whole if this share of it lies in that box ...
_WHOLE_SCORE = 0.5  # ... and the object has at least this share of the piece's score
_ALIGNED = 0.6  # two pieces continue each other if they share this much of their joint width or height ...
_PIECE_SCORE = 0.3  # ... and the weaker has at least this share of the stronger's score


def tile_windows(size: tuple[int, int], tile: int) -> np.ndarray:
    """Integer windows (T, 4): the whole picture, then 4:3 tiles whose long side is `tile`."""
    sides = (tile, tile * 3 // 4) if size[0] >= size[1] else (tile * 3 // 4, tile)
    spans = []
    for length, side in zip(size, map(min, size, sides), strict=True):
        starts = np.linspace(0, length - side, math.ceil((length - side) / (side * (1 - _OVERLAP))) + 1)
        spans.append([(round(start), round(start) + side) for start in starts])
    if len(spans[0]) * len(spans[1]) > MAX_TILES:
        raise InputError(f"tile={tile} cuts this image into more than {MAX_TILES} tiles. Use larger tiles.")
    tiles = [(x1, y1, x2, y2) for y1, y2 in spans[1] for x1, x2 in spans[0]]
    return np.array(list(dict.fromkeys([(0, 0, *size), *tiles])))


def search_tiles(frame: Frame, windows: np.ndarray, search: Callable[[Frame], Candidates]) -> Candidates:
    """Run `search` on every window. Returns merged candidates in the whole picture's pixels."""
    seen_whole, cut = [search(frame).best(_PER_TILE)], []
    for window in windows[1:]:
        found = search(_window_frame(frame, window)).best(_PER_TILE)
        found = found._replace(boxes=found.boxes + np.tile(window[:2], 2).astype(np.float32))
        near = np.abs(found.boxes - window) < _EDGE * (window[2:] - window[:2]).max()
        at_seam = (near & (window != windows[0])).any(1)
        seen_whole.append(found.take(~at_seam))
        cut.append(found.take(at_seam))
    whole, origins = Candidates.concatenate(*seen_whole), np.repeat(range(len(cut)), [len(each.rows) for each in cut])
    found = Candidates.concatenate(whole, _join_pieces(Candidates.concatenate(*cut), origins, whole))
    return found.merged(bcc(found.boxes, found.scores, found.rows))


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
        found, _ = segment(_window_frame(frame, windows[index]) if index else frame, boxes[rows] - offset)
        patches |= {int(row): Patch(each.logits, each.window + offset) for row, each in zip(rows, found, strict=True)}
    return [patches[row] for row in range(len(boxes))]


def _window_frame(frame: Frame, window: np.ndarray) -> Frame:
    frame.segmenting = False  # the lane is about to hold another picture's features
    shown = frame.picture.image.crop(tuple(window.tolist()))
    return Frame(Picture(shown, shown.size), frame.vocabulary, frame.models, frame.lane)
