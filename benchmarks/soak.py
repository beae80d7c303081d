"""Mixed good and bad calls from four threads."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from PIL import Image
from skimage import data

from runtime import Engine, InputError


def soak(engine: Engine, count: int) -> list[int]:
    """Raises if a call's outcome differs from its serial one. Returns the resident bytes after each call."""
    cat, coffee, jpeg = data.chelsea(), data.coffee(), io.BytesIO()
    Image.fromarray(coffee).save(jpeg, "JPEG")
    calls = [
        (cat, ["cat", "dog"]),
        (jpeg.getvalue(), {"drink": ["coffee", "tea"], "spoon": []}),
        (Image.fromarray(coffee[:, 150:450]).convert("L"), None),
        *((cat[:, ::-1], ["kitten", f"thing {number}"]) for number in range(9)),  # more than an Engine remembers
        (jpeg.getvalue()[:4000], "cat"),
        (cat / 255, "cat"),
        (cat, []),
        (cat, ["very " * 90]),
    ]

    def outcome(index: int) -> str:
        try:
            return engine.detect(*calls[index], threshold=0.01).to_json()
        except InputError as error:
            return repr(error)

    expected, process = [outcome(index) for index in range(len(calls))], psutil.Process()

    def check(index: int) -> int:
        if outcome(index) != expected[index]:
            raise AssertionError(f"call {index} differs from its serial result")
        return process.memory_info().rss

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(check, np.random.default_rng(0).integers(len(calls), size=count)))
