"""Writes images and videos. A file gets its name only when it is whole, and carries a mark that ovdet made it."""

import io
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from runtime.media.images import HEIC_SUFFIXES, IMAGE_SUFFIXES
from runtime.optional import require

WRITABLE_IMAGES = IMAGE_SUFFIXES - HEIC_SUFFIXES
WRITABLE_VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".avi"}
_MARK = "Drawn by ovdet, run "
_SAMPLE_BYTES = 1 << 14
_TICK = Fraction(1, 90_000)


class WriteError(OSError):
    """One output could not be written."""


def sample(path: Path) -> bytes:
    """A file's size and some bytes of its start, middle and end. Empty for anything but a readable file."""
    with suppress(OSError):
        if path.is_file():
            size, parts = path.stat().st_size, []
            with path.open("rb") as file:
                for start in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
                    file.seek(start)
                    parts.append(file.read(_SAMPLE_BYTES))
            return b"%d:" % size + b"".join(parts)
    return b""


def mark_text(mark: str) -> str:
    """What a file holds, near one of its ends, for `read_mark` to find."""
    return f"{_MARK}{mark}."


def read_mark(path: Path) -> str | None:
    """The mark that ovdet gave a file, or None if it did not write the file. Metadata lies at one end."""
    found = re.search(_MARK.encode() + rb"([0-9a-f]*)\.", sample(path))
    return found[1].decode() if found else None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write, which takes the place of `path` if the block ends without an error."""
    if path.exists() and not path.is_file():  # a device or a pipe
        with _named_errors(path), path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    draft = target.with_name(f".ovdet-{secrets.token_hex(6)}.partial")
    with _named_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                yield file
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_image(image: Image.Image, path: Path, mark: str = "") -> None:
    """Save the pixels alone: the source's compression and colour profile may not suit the copy."""
    kind, text, exif = Image.registered_extensions()[path.suffix.lower()], mark_text(mark), Image.Exif()
    exif[ExifTags.Base.Software] = text
    options: dict[str, Any] = {"GIF": {"comment": text}, "TIFF": {"software": text, "compression": "tiff_lzw"}}.get(
        kind, {"exif": exif.tobytes(), "quality": 90}
    )
    image.info, encoded = {}, io.BytesIO()
    with _named_errors(path, ValueError):
        image.save(encoded, kind, **options)
    with replacing(path) as file:
        file.write(encoded.getvalue() + (text.encode() if kind == "BMP" else b""))  # BMP has no place for metadata


class VideoWriter:
    """Writes RGB frames as H.264, under a `.partial` name until `finish` says that the video is whole."""

    def __init__(self, path: Path, rate: float, mark: str = "") -> None:
        self._path, self._mark, self._av = path, mark, require("av", "video")
        self._rate = Fraction(rate).limit_denominator(1001)
        self._tick = 1 / self._rate if path.suffix.lower() == ".avi" else _TICK  # AVI has a fixed rate
        self._container: Any = None
        self._last = -1

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        """Add a frame that is shown from that time on."""
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # players need even sides
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        with self._discarding_on_error():
            frame = self._av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            if self._container is None:
                self._start(frame)
            self._last = max(round(seconds / self._tick), self._last + 1)
            frame.pts, frame.time_base = self._last, self._tick
            self._mux(self._stream.encode(frame))

    def finish(self, whole: bool) -> None:
        if self._container is not None:
            with self._discarding_on_error():
                self._mux(self._stream.encode())
                self._container.close()
                if whole:
                    partial_path(self._path).replace(self._path)

    def _start(self, frame: Any) -> None:
        draft = partial_path(self._path)
        draft.parent.mkdir(parents=True, exist_ok=True)
        self._container = self._av.open(str(draft.absolute()), "w")
        self._container.metadata["comment"] = mark_text(self._mark)
        options = {"preset": "superfast", "bf": "0", "colorspace": "bt709"}
        self._stream = self._container.add_stream("h264", self._rate, options, time_base=self._tick)
        encoder = self._stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "yuv420p"

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = round(1 / self._rate / packet.time_base)  # without it, players skip the last frame
            self._container.mux(packet)

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        with _named_errors(self._path, self._av.FFmpegError):
            try:
                yield
            except Exception:
                if container := self._container:
                    self._container = None
                    with suppress(self._av.FFmpegError):
                        container.close()
                    partial_path(self._path).unlink(missing_ok=True)
                raise


def partial_path(path: Path) -> Path:
    return path.with_suffix(f".partial{path.suffix}")


@contextmanager
def _named_errors(path: Path, other: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (OSError, other) as error:
        raise WriteError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from error
