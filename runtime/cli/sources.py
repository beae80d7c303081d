"""The arguments of `ovdet detect` -> the images and videos to read, and where their annotated copies go."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from runtime.errors import InputError
from runtime.media.images import IMAGE_SUFFIXES, find_images
from runtime.media.video import VIDEO_SUFFIXES


class Source(NamedTuple):
    name: str  # in results and messages; never holds a password
    address: Path | int | str  # a file, a camera's number or a stream's URL
    relative: Path  # its place under a --save folder
    saved: Path | None = None

    @property
    def is_video(self) -> bool:
        return not isinstance(self.address, Path) or self.address.suffix.lower() in VIDEO_SUFFIXES


def find_sources(arguments: list[str], save: Path | None) -> list[Source]:
    found = (source for argument in arguments for source in _expand(argument, save))
    sources = list(
        {each.address.resolve() if isinstance(each.address, Path) else each.address: each for each in found}.values()
    )
    if save is None:
        return sources
    if save.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not save.is_dir():
        if len(sources) > 1 or sources[0].is_video != (save.suffix.lower() in VIDEO_SUFFIXES):
            raise InputError(f"--save {save} takes one source of the same kind. For several, give a folder.")
        return [sources[0]._replace(saved=save)]
    taken: Counter[str] = Counter()
    placed = []
    for source in sources:
        path = save / source.relative
        if source.is_video and path.suffix != ".mp4":
            path = path.with_name(f"{path.name}.mp4")
        elif not source.is_video and path.suffix.lower() not in IMAGE_SUFFIXES:
            path = path.with_name(f"{path.name}.jpg")
        while taken[key := str(path).casefold()]:  # files of one name from different folders
            taken[key] += 1
            path = path.with_stem(f"{path.stem}-{taken[key]}")
        taken[key] += 1
        placed.append(source._replace(saved=path))
    return placed


def _expand(argument: str, save: Path | None) -> list[Source]:
    path = Path(argument)
    if re.match(r"[a-z][a-z0-9]+://", argument, re.IGNORECASE):
        url = urlsplit(re.sub(r"://.*@", "://", argument))
        name = f"{url.scheme}://{url.netloc}{url.path}"
        return [Source(name, argument, Path(re.sub(r"\W+", "_", name)))]
    if (camera := re.fullmatch(r"(?:/dev/video)?(\d{1,2})", argument)) and not (path.is_file() or path.is_dir()):
        return [Source(f"camera {camera[1]}", int(camera[1]), Path(f"camera{camera[1]}"))]
    if not path.is_dir():
        return [Source(str(path), path, Path(path.name))]
    files = find_images(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    if save and path.resolve() in save.resolve().parents:  # an earlier run's results are not input
        results = [file for file in files if file.resolve().is_relative_to(save.resolve())]
        for file in results:
            if not (path / file.resolve().relative_to(save.resolve())).exists() and ".mp4" not in file.suffixes:
                raise InputError(f"{file} is an input and lies in the --save path. Save somewhere else.")
        files = sorted(set(files) - set(results))
    if not files:
        raise InputError(f"There are no images or videos in {path}.")
    return [Source(str(file), file, file.relative_to(path)) for file in files]


def protect(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse to write over an input, under whatever name or link, or to write two things to one file."""

    def identity(path: Path) -> object:
        return ((status := path.stat()).st_dev, status.st_ino) if path.exists() else path.resolve()

    used = {identity(path): f"the input {path}" for path in inputs}
    for path in outputs:
        if (key := identity(path)) in used:
            raise InputError(f"Writing {path} would overwrite {used[key]}. Choose another output path.")
        used[key] = "another output"
