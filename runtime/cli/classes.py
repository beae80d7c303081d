"""The options of `ovdet detect` that say what to find."""

import re
from pathlib import Path

from runtime.engine import Threshold
from runtime.errors import InputError
from runtime.vocabulary.class_files import read_prompts
from runtime.vocabulary.prompts import Description, Example
from runtime.vocabulary.vocabulary import Vocabulary
from runtime.vocabulary.wording import refuse_lists


def parse_classes(
    names: list[str], file: Path | None, examples: list[str]
) -> tuple[dict[str, list[Description]], list[Path]]:
    """The classes that the options describe, and the example images that they read."""
    for name in names:
        refuse_lists(name)
    classes: dict[str, list[Description]] = {name: [name] for name in names}
    for name, synonyms in (read_prompts(file) if file else {}).items():
        classes.setdefault(name, []).extend(synonyms)
    images = []
    for text in examples:
        parsed = re.fullmatch(r"(.+?)=(.+?)(?:@((?:-?\d+(?:\.\d*)?, ?){3}\d+(?:\.\d*)?))?", text)
        if not parsed:
            raise InputError(f"--example takes NAME=IMAGE or NAME=IMAGE@X1,Y1,X2,Y2, not {text!r}.")
        images.append(Path(parsed[2]))
        box = [float(edge) for edge in parsed[3].split(",")] if parsed[3] else None
        classes.setdefault(parsed[1], []).append(Example(images[-1], box))
    return classes, images


def parse_inside(texts: list[str]) -> dict[str, str]:
    parents: dict[str, str] = {}
    for text in texts:
        part, _, parent = map(str.strip, text.partition("="))
        if not (part and parent):
            raise InputError(f'--inside takes PART=PARENT, such as "hard hat=person", not {text!r}.')
        if parents.setdefault(part, parent) != parent:
            raise InputError(f"--inside gives {part!r} two parents. Keep one.")
    return parents


def parse_thresholds(texts: list[str], vocabulary: Vocabulary) -> Threshold:
    try:
        values = {name: float(number) for name, _, number in (text.rpartition("=") for text in texts)}
    except ValueError as error:
        raise InputError(f"--threshold takes NUMBER or NAME=NUMBER, such as 0.4 or cat=0.4: {error}") from error
    general = values.pop("", None)
    if not values:
        return general
    return values if general is None else dict.fromkeys(vocabulary.names, general) | values
