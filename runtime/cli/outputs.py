"""Where the annotated copies go, and which files `ovdet detect` may write."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from runtime.cli.sources import Source
from runtime.errors import InputError
from runtime.media.images import IMAGE_SUFFIXES
from runtime.media.video import VIDEO_SUFFIXES
from runtime.media.writing import WRITABLE_IMAGES, WRITABLE_VIDEOS, partial_path, read_mark


def place_copies(sources: list[Source], save: Path) -> list[Path]:
    """Give each source its `saved` path, and list the files that saving will write."""
    if save.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES and not save.is_dir():
        if len(sources) > 1:
            raise InputError(f"--save {save} takes one source. For several, give a folder.")
        suffixes = WRITABLE_IMAGES if sources[0].kind == "photo" else WRITABLE_VIDEOS
        if save.suffix.lower() not in suffixes:
            raise InputError(f"A {sources[0].kind} cannot be saved as {save}. Use {', '.join(sorted(suffixes))}.")
        sources[0].saved = save
    elif save.exists() and not save.is_dir():
        raise InputError(f"--save {save} is a file, and not one that ovdet can write. Give an image, video or folder.")
    else:
        taken: Counter[str] = Counter()
        for source in sources:
            path = save / source.relative
            if source.kind != "photo" and path.suffix != ".mp4":
                path = path.with_name(f"{path.name}.mp4")
            elif source.kind == "photo" and path.suffix.lower() not in WRITABLE_IMAGES:
                path = path.with_name(f"{path.name}.jpg")
            while taken[key := str(path).casefold()]:  # files of one name from different folders
                taken[key] += 1
                path = path.with_stem(f"{path.stem}-{taken[key]}")
            taken[key] += 1
            source.saved = path
    drafts = [partial_path(each.saved) for each in sources if each.saved and each.kind != "photo"]
    return [each.saved for each in sources if each.saved] + drafts


def protect_inputs(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    """Refuse to write over an input, under whatever name or link, or to write two things to one file."""

    def identity(path: Path) -> object:
        return ((status := path.stat()).st_dev, status.st_ino) if path.exists() else path.resolve()

    used = {identity(path): f"the input {path}" for path in inputs}
    for path in outputs:
        if (key := identity(path)) in used:
            raise InputError(f"Writing {path} would overwrite {used[key]}. Choose another output path.")
        if path.is_dir():
            raise InputError(f"{path} is a folder, so a file cannot be written there. Choose another output path.")
        used[key] = "another output"


def protect_existing(outputs: Iterable[Path]) -> None:
    """Refuse to replace any file but a picture or video that ovdet drew."""
    for path in outputs:
        if path.is_file() and path.stat().st_size and read_mark(path) is None:
            raise InputError(f"{path} is already there. Choose another output path, or add --overwrite to replace it.")
