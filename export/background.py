"""The built-in background vocabulary: common things and surfaces that every prompt is weighed against."""

import re
from pathlib import Path

from runtime.bundle.settings import Background

BACKGROUND = Path(__file__).parent / "assets" / "background.txt"


def read_background() -> Background:
    text = re.sub(r"(?m)^#.*$", "", BACKGROUND.read_text("utf-8"))
    background = Background([], [], [])
    for mark, heading, entries in re.findall(r"\[(~?)(.*?)\]([^[]*)", text):
        for entry in entries.split(","):
            background.groups.append(_names(entry))
            background.kinds.append(_names(heading))
            background.things.append(not mark)
    return background


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split("/") if name.strip()]
