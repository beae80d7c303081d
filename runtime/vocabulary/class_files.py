"""Reads files that list classes: lines of text, tables, YAML and JSON."""

import csv
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from runtime.errors import PromptError
from runtime.vocabulary.prompts import clean

Rows = list[list[str]]  # for each class its name, then its synonyms

_LIST_KEYS = ("names", "classes", "labels", "categories", "prompts", "id2label")
_NOT_CLASSES = ("#", "sep=", "```")  # a note, Excel's hint, a Markdown fence
_HEADER_ROWS = 5  # a title may stand above a header
_KIND = "(class(es)?|labels?|categor(y|ies)|objects?|prompts?)"
_ID_COLUMN = re.compile(f"{_KIND}?(id|index|idx|number|no)")
_NAME_COLUMN = re.compile(f"({_KIND}|display)?names?|{_KIND}")
_SYNONYM_COLUMN = re.compile(r"(synonyms?|alias(es)?)\d*")
_OTHER_COLUMN = re.compile("supercategory|colou?r|description|count|notes?")
_CODE = re.compile(r"-?\d+(\.\d+)?|#[0-9a-fA-F]{6}|n\d{8}( .*)?|/[mg]/\w+")  # a number, colour, WordNet or Freebase id


def read_prompts(path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Read a class file, as each class's name and the phrases that describe it."""
    classes: dict[str, list[str]] = {}
    names: dict[str, str] = {}
    rows, has_ids = _read(Path(path))
    for cells in rows:
        if has_ids and clean(cells[0]) in names:
            raise PromptError(f"{path} lists {cells[0]!r} twice, which would shift the later ids. Rename one.")
        classes.setdefault(names.setdefault(clean(cells[0]), cells[0]), []).extend(cells)
    return classes


def read_lines(path: str | os.PathLike[str]) -> Rows:
    """The names of each class in a class file."""
    return _read(Path(path))[0]


def _read(path: Path) -> tuple[Rows, bool]:
    """The classes, and whether the file gives them ids."""
    import yaml  # slow to import

    try:
        text, suffix = path.read_text("utf-8-sig"), path.suffix.lower()
        lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith(_NOT_CLASSES)]
        if suffix == ".json":
            rows, has_ids = _from_data(json.loads(text)), True
        elif suffix in (".yaml", ".yml") or re.search(r"\A([\[{]|- )|^names:", "\n".join(lines), re.MULTILINE):
            rows, has_ids = _from_data(yaml.load(text, yaml.BaseLoader)), True  # this loader keeps "no" as text
        else:
            rows, has_ids = _from_lines(lines, suffix in (".csv", ".tsv"))
    except UnicodeDecodeError as error:
        raise PromptError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
    except (OSError, ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        raise PromptError(f"Cannot read the classes in {path}: {' '.join(str(error).split())}") from error
    if not rows:
        raise PromptError(f"{path} has no classes. Write one class a line.")
    return rows, has_ids


def _from_data(data: object) -> Rows:
    """A list of names, a mapping from ids to names or from names to synonyms, or one of those under `names`."""
    if isinstance(data, dict) and (key := next((key for key in _LIST_KEYS if key in data), None)):
        data = data[key]
    if not data:
        return []
    if isinstance(data, list):
        return [_names(each) for each in data]
    if isinstance(data, dict) and all(key.isdecimal() for key in data):
        return _in_order(list(data), [_names(each) for each in data.values()])
    if isinstance(data, dict) and len(data) > 1 and all(isinstance(each, list) for each in data.values()):
        return [list(dict.fromkeys(_names([name, *synonyms]))) for name, synonyms in data.items()]
    raise ValueError("it is not clear which part lists them. Make the file one list, or put the list under `names`.")


def _names(entry: object) -> list[str]:
    names = entry if isinstance(entry, list) else [entry]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError("an entry is not a name or a list of names. For a COCO label file, use --labels.")
    return [str(name).strip() for name in names]


def _from_lines(lines: list[str], is_table: bool) -> tuple[Rows, bool]:
    numbered = [found for line in lines if (found := re.fullmatch(r"(\d+)[.):]? +(\w.*)|(\d+):(\w.*)", line))]
    numbers = [int(found[1] or found[3]) for found in numbered]
    if len(lines) > 1 and numbers in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        lines = [f"{number},{found[2] or found[4]}" for number, found in zip(numbers, numbered, strict=True)]
    separated = (re.sub(r"[;|\t]|:\s", ",", line) for line in lines)
    table = [[cell.strip() for cell in row] for row in csv.reader(separated, skipinitialspace=True)]
    table = _without_header([row for row in table if any(row)], is_table)
    rows = [[cell for cell in row if cell] for row in table]
    for column in (0, -1):
        if rows and all(len(row) > 1 and row[column].isdecimal() for row in rows):
            return _in_order([row.pop(column) for row in rows], rows), True
    if len(rows) > 1 and all(any(map(_CODE.fullmatch, row)) and not "".join(row).isdecimal() for row in rows[1:]):
        raise ValueError(f"{', '.join(rows[1])!r} holds an id or number. Keep only names and synonyms, and no header.")
    return rows, False


def _without_header(table: Rows, is_table: bool) -> Rows:
    """If a row names the columns, the later rows' id, name and synonyms, in that order."""
    for number, first in enumerate(table[:_HEADER_ROWS]):
        header = [re.sub(r"[\W_]", "", cell.lower()) for cell in first]
        ids, names, synonyms, others = (
            [index for index, cell in enumerate(header) if pattern.fullmatch(cell)]
            for pattern in (_ID_COLUMN, _NAME_COLUMN, _SYNONYM_COLUMN, _OTHER_COLUMN)
        )
        known = len(ids + names + synonyms + others)
        if known > 1 and len(names) == 1 and number == 0:
            # Synonyms in the last column may have been split at their own separators.
            synonyms += range(len(header), max(map(len, table))) if len(header) - 1 in synonyms else []
            if not all(any(row[names[0] : names[0] + 1]) for row in table):
                raise ValueError(f"a row has nothing under {first[names[0]]!r}. Give every class a name.")
            cells = [[row[index] for index in ids[:1] + names + synonyms if index < len(row)] for row in table[1:]]
            return [[part.strip() for cell in row for part in cell.split(",")] for row in cells]
        if known > 1 or (names and number == 0 and (is_table or header[0] != "label")):
            raise ValueError(
                f"the line {', '.join(first)!r} may be a header or a class. Remove a header and what is above it. "
                "If it is a class, write the classes as a JSON list."
            )
    return table


def _in_order(ids: Sequence[str], rows: Rows) -> Rows:
    """A class's id is its position, so the file's own ids must be those positions."""
    by_id = dict(zip(map(int, ids), rows, strict=True))
    if sorted(by_id) != list(range(len(rows))):
        raise ValueError(
            f"its ids ({', '.join(ids[:3])}, ...) do not count from 0 without a gap, as the ids in results would. "
            "Write the names alone, as a JSON list if they start with numbers, or use --labels to keep the ids."
        )
    return [by_id[index] for index in range(len(rows))]
