"""The built-in background vocabulary: common things and surfaces that every prompt is weighed against."""

import re
from importlib.resources import files
from typing import NamedTuple


class Background(NamedTuple):
    """B entries. A bundle keeps its own copy, in the order of its embeddings."""

    groups: list[list[str]]  # each entry's names, which mean exactly the same
    kinds: list[list[str]]  # the wider words that cover each entry, such as "animal"
    things: list[bool]  # whether each entry is an object, not a surface, scene or part


def read_background() -> Background:
    text = re.sub(r"(?m)^#.*$", "", (files("runtime") / "data" / "background.txt").read_text("utf-8"))
    background = Background([], [], [])
    for mark, heading, entries in re.findall(r"\[(~?)(.*?)\]([^[]*)", text):
        for entry in entries.split(","):
            background.groups.append(_names(entry))
            background.kinds.append(_names(heading))
            background.things.append(not mark)
    return background


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split("/") if name.strip()]
