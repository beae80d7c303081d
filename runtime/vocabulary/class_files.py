"""Reads files that list classes."""

import csv
import os
import re
from pathlib import Path

from runtime.errors import PromptError
from runtime.vocabulary.prompts import clean


def read_prompts(path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Read a UTF-8 file with one class a line: its name, then any synonyms. Lines that start with # are notes."""
    classes: dict[str, list[str]] = {}
    names: dict[str, str] = {}
    for cells in read_lines(path):
        classes.setdefault(names.setdefault(clean(cells[0]), cells[0]), []).extend(cells)
    return classes


def read_lines(path: str | os.PathLike[str]) -> list[list[str]]:
    """The names on each line of a class file."""
    try:
        text = Path(path).read_text("utf-8-sig")
        lines = [line.strip() for line in re.sub(r"[;|\t]|:\s", ",", text).splitlines()]
        rows = list(csv.reader((line for line in lines if not line.startswith("#")), skipinitialspace=True))
    except UnicodeDecodeError as error:
        raise PromptError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
    except (OSError, csv.Error) as error:
        raise PromptError(f"Cannot read the classes in {path}: {error}") from error
    rows = [cells for row in rows if (cells := [cell.strip() for cell in row if cell.strip()])]
    if not rows:
        raise PromptError(f"{path} has no classes. Write one class a line.")
    return rows
