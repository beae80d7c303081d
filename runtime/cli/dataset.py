"""The data set of `ovdet detect --dataset`, made from the JSON Lines results."""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from PIL import ExifTags, Image
from tqdm import tqdm

from runtime.cli.journal import Journal, Record
from runtime.cli.ledger import Ledger
from runtime.cli.sources import Source
from runtime.datasets.formats import FORMATS, PHOTOS, library
from runtime.errors import InputError
from runtime.media.folders import find_files
from runtime.media.images import read_image
from runtime.media.urls import Url

_PLACES = {PHOTOS, *(place for each in FORMATS.values() for place in each.places)}
_COPIED = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}  # what every tool reads
_LOSSLESS = {"PNG", "BMP", "GIF", "TIFF"}
_LONGEST_STEM = 200  # in bytes


class DatasetFolder:
    """Holds a copy of each photo and its labels. A file that ovdet did not write is replaced only with `overwrite`."""

    def __init__(self, folder: Path, format: str, overwrite: bool) -> None:
        library()  # a missing extra is reported before the search
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--dataset {folder} is a file. Give a new folder.")
        self._folder, self._format, self._overwrite = folder, FORMATS[format], overwrite
        self._places = [(folder / place).resolve() for place in _PLACES]
        self._own_files(Ledger(folder))

    def inputs(self, sources: list[Source]) -> list[Source]:
        """The photos, without this set's own copies, which a folder around it holds after an earlier run."""
        ledger, root = Ledger(self._folder), self._folder.resolve()
        kept = []
        for source in sources:
            if source.kind != "photo":
                logging.getLogger("ovdet").warning("Skipping %r: a data set holds only photos.", source.name)
                continue
            path = source.address.resolve() if isinstance(source.address, Path) else Path()
            # A file that was found from further up has the set's folder in its path below the argument.
            from_above = root.name in source.relative.parts and path.is_relative_to(root)
            if not (from_above and ledger.origin(path.relative_to(root).as_posix())):
                kept.append(source)
        if not kept:
            raise InputError(f"There are no photos for the set in {self._folder}. Save a video's frames as photos.")
        return kept

    def protect(self, paths: Sequence[Path]) -> None:
        """Refuse any other input or output that lies where the set's files go."""
        for path in paths:
            if any(path.resolve().is_relative_to(place) for place in self._places):
                raise InputError(f"{path} is where the set in {self._folder} goes. Give --dataset another folder.")

    def write(self, journal: Journal, sources: list[Source], classes: Sequence[str]) -> None:
        ledger = Ledger(self._folder)
        earlier, written = self._own_files(ledger), set[str]()  # somebody may have edited a file during the search
        for name, text in self._format.files(self._photos(journal, sources, ledger, earlier, written), classes):
            ledger.write(name, text.encode())
            written.add(name)
        for name in earlier.keys() - written:  # what is left of an earlier run would become part of this set
            (self._folder / name).unlink()

    def _own_files(self, ledger: Ledger) -> dict[str, str]:
        """The set's files that are as ovdet wrote them, and what each was made from."""
        paths = [self._folder / place for place in sorted(_PLACES)]
        files = [file for path in paths if path.exists() for file in (find_files(path) if path.is_dir() else [path])]
        origins = {name: ledger.origin(name) for name in (file.relative_to(self._folder).as_posix() for file in files)}
        if not self._overwrite and (others := [name for name, origin in origins.items() if origin is None]):
            raise InputError(
                f"{self._folder / others[0]} is already there, and is not as ovdet wrote it. "
                "Give --dataset another folder, or add --overwrite to replace such files."
            )
        return {name: origin for name, origin in origins.items() if origin is not None}

    def _photos(
        self, journal: Journal, sources: list[Source], ledger: Ledger, earlier: dict[str, str], written: set[str]
    ) -> Iterator[tuple[str, Record]]:
        """Each result with its photo's name in the set, once the photo is there."""
        wanted = {record["input"] for record in journal.records()}
        copies = {origin: Path(name).name for name, origin in earlier.items() if origin in wanted}
        # Labels go by a photo's stem, whatever its case, and YOLO's tools keep their class list in classes.txt.
        taken = {"classes", *(Path(name).stem.casefold() for name in copies.values())}
        addresses = {source.name: source.address for source in sources}
        for record in tqdm(journal.records(), "Writing the set", len(wanted), leave=False, unit="image", disable=None):
            if not (name := copies.get(record["input"])):
                suffix, content = _portable(addresses.get(record["source"]), record["source"])
                name = _free_stem(Path(record["source"]), taken) + suffix
                ledger.write(f"{PHOTOS}/{name}", content, record["input"])
            written.add(f"{PHOTOS}/{name}")
            yield name, record


def _free_stem(path: Path, taken: set[str]) -> str:
    """The photo's own stem, or else that with its folder's name, and then a number too."""
    longer = f"{path.absolute().parent.name}_{path.stem}"
    for wish in chain([path.stem, longer], (f"{longer}-{number}" for number in count(2))):
        plain = re.sub(r'^\.|[\\/:*?"<>|]', "_", "".join(each if each.isprintable() else "_" for each in wish))
        stem = plain.encode()[-_LONGEST_STEM:].decode(errors="ignore")
        if stem.casefold() not in taken:
            break
    taken.add(stem.casefold())
    return stem


def _portable(address: object, name: str) -> tuple[str, bytes]:
    """A photo's suffix and bytes, in a form that every tool shows as ovdet saw it: upright, with 8 bits, and opaque."""
    if isinstance(address, Url):
        with address.downloaded() as file:
            content = file.read()
    else:
        content = Path(name).read_bytes()
    suffix, kind = Path(name).suffix.lower(), None
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", *_LOSSLESS]) as image:
            kind = "JPEG" if image.format == "MPO" else image.format
            deep = any("16" in str(tile.args) for tile in image.tile) if kind == "PNG" else False
            plain = image.mode in ("RGB", "L") and not (deep or image.has_transparency_data)
            if _COPIED.get(suffix) == kind and plain and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
                return suffix, content
    except Image.UnidentifiedImageError:
        pass
    pixels, encoded = read_image(content, name=name).image, io.BytesIO()
    pixels.info = {}
    pixels.save(encoded, "PNG" if kind in _LOSSLESS else "JPEG", quality=95)
    return ".png" if kind in _LOSSLESS else ".jpg", encoded.getvalue()
