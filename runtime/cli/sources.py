"""The arguments of `ovdet detect` -> the images and videos to read."""

import logging
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from runtime.bundle import digest
from runtime.errors import ImageError, InputError
from runtime.media.folders import find_files
from runtime.media.images import IMAGE_SUFFIXES
from runtime.media.streaming import overlapped
from runtime.media.urls import Url, is_url
from runtime.media.video import VIDEO_SUFFIXES, source_name
from runtime.media.writing import read_mark, sample

_LONGEST_NAME = 150  # of a file that is named after a URL
_NAMED_FILES = 3  # of each kind that is skipped


@dataclass
class Source:
    name: str  # in results and messages; never holds a password
    address: Path | int | Url  # a file, a camera's number or a URL
    relative: Path  # its place under a --save folder
    kind: Literal["photo", "video", "stream"]  # a stream may never end
    problem: ImageError | None = None  # why it cannot be read, if that is known at the start
    saved: Path | None = None

    @cached_property
    def place(self) -> str:
        """A digest of where it is, however that was spelled."""
        return digest(str(self.address.resolve()) if isinstance(self.address, Path) else self.name)

    @cached_property
    def content(self) -> str:
        """A digest of what is in a file."""
        return digest(sample(self.address) if isinstance(self.address, Path) else self.name)


def printable(text: str) -> str:
    """The control characters of a file's or class's name must not reach the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def find_sources(arguments: list[str], save: Path | None) -> list[Source]:
    """Each source once, under a name of its own."""
    sources: dict[str, Source] = {}
    names: Counter[str] = Counter()
    for found in overlapped(lambda argument: _expand(argument, save), dict.fromkeys(arguments)):
        for source in found:
            if isinstance(source.address, Url):  # two addresses may differ only in their secrets
                names[source.name] += 1
                source.name += f"#{names[source.name]}" if names[source.name] > 1 else ""
                source.address.name = source.name
            sources.setdefault(source.place, source)
    return list(sources.values())


def _expand(argument: str, save: Path | None) -> list[Source]:
    path = Path(argument)
    if is_url(argument):
        return [_remote(Url(argument))]
    if (camera := re.fullmatch(r"(?:/dev/video)?(\d{1,2})", argument)) and not (path.is_file() or path.is_dir()):
        return [Source(source_name(int(camera[1])), int(camera[1]), Path(f"camera{camera[1]}"), "stream")]
    if not path.is_dir():
        return [_file(path, Path(path.name))]
    files, skipped = [], defaultdict(list)
    for file in find_files(path):
        if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            files.append(file)
        else:
            skipped[file.suffix.lower()].append(repr(str(file)))
    for same in skipped.values():
        more = f" and {len(same) - _NAMED_FILES:,} more" if len(same) > _NAMED_FILES else ""
        logging.getLogger("ovdet").warning("Skipping %s%s: not a known format.", ", ".join(same[:_NAMED_FILES]), more)
    if save and not path.resolve().is_relative_to(drawn := save.resolve()):  # earlier results are not input
        files = [file for file in files if not file.resolve().is_relative_to(drawn) or read_mark(file) is None]
    if not files:
        raise InputError(f"There are no images or videos in {path}.")
    return [_file(file, file.relative_to(path)) for file in files]


def _file(path: Path, relative: Path) -> Source:
    problem = None if path.exists() else ImageError(f"Cannot read {path}: No such file or directory")
    return Source(str(path), path, relative, "video" if path.suffix.lower() in VIDEO_SUFFIXES else "photo", problem)


def _remote(url: Url) -> Source:
    relative = Path(re.sub(r"\W+", "_", url.name, flags=re.ASCII)[-_LONGEST_NAME:])
    try:
        return Source(url.name, url, relative, url.kind if url.kind in ("photo", "video") else "stream")
    except ImageError as error:
        return Source(url.name, url, relative, "photo", error)
