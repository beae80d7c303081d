"""How much of an object's middle has each of the basic colours. The open detector tells colours apart only faintly."""

import numpy as np
from PIL import Image

from runtime.media.images import Picture

COLOURS = ("red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white", "gray")
_HUES = {
    "red": 14,
    "orange": 38,
    "yellow": 70,
    "green": 170,
    "blue": 258,
    "purple": 310,
    "pink": 342,
}  # where each ends
_SAMPLES = 16
_MIDDLE = 0.15  # the share of a box that is left out at each side, where the background shows


def colour_shares(picture: Picture, boxes: np.ndarray) -> np.ndarray:
    """(N, len(COLOURS)) for boxes (N, 4), with rows that sum to 1."""
    inset = _MIDDLE * (boxes[:, 2:] - boxes[:, :2])
    crops = [picture.resized((_SAMPLES, _SAMPLES), box) for box in boxes + np.concatenate([inset, -inset], 1)]
    hue, saturation, value = (
        np.asarray(Image.fromarray(np.concatenate(crops)).convert("HSV")).reshape(len(boxes), -1, 3).T / 255
    )
    names = np.searchsorted(list(_HUES.values()), 360 * hue) % len(_HUES)
    warm, red = names <= COLOURS.index("orange"), names == COLOURS.index("red")
    exceptions = {
        "black": (value < 0.2) | ((value < 0.3) & (saturation < 0.4)),
        "white": (saturation < 0.2) & (value > 0.65),
        "gray": saturation < 0.2,
        "pink": red & (saturation < 0.45) & (value > 0.7),
        "brown": warm & ((saturation < 0.5) | (~red & (value < 0.7))),
    }
    names = np.select(list(exceptions.values()), list(map(COLOURS.index, exceptions)), names)
    return (names.T[..., None] == np.arange(len(COLOURS))).mean(1)
