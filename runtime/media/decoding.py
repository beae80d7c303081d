"""Opens and decodes one file or one connection with PyAV, and tells a damaged file from a whole one."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from runtime.errors import BackendError, ImageError
from runtime.media.images import check_size
from runtime.media.urls import TIMEOUT_SECONDS, Url
from runtime.optional import require

_TIMED_FORMATS = ("matroska", "flv", "asf")  # these state how long their longest stream lasts
_SLACK_SECONDS = 0.15  # containers round their durations, and count an audio codec's padding


@contextmanager
def opened(source: Path | int | Url, name: str) -> Iterator[Any]:
    """A PyAV container that has a video stream. Errors within the block become ImageErrors that quote no address."""
    from http.client import HTTPException  # slow to import

    try:
        av = require("av", "video")
    except BackendError as error:
        raise ImageError(f"Cannot read {name}: {error}") from error
    try:
        with ExitStack() as stack:
            file, options = _input(av, source, stack)
            if int(av.__version__.split(".")[0]) < 19:  # these refuse a tag that is not UTF-8, unless told otherwise
                options["metadata_errors"] = "replace"
            container = stack.enter_context(av.open(file, **options))
            if not container.streams.video:
                raise ImageError(f"{name} has no video in it.")
            yield container
    except av.ExitError:
        raise ImageError(f"Cannot read {name}: it sent nothing for {TIMEOUT_SECONDS} seconds.") from None
    except (av.InvalidDataError, av.EOFError):
        raise ImageError(f"Cannot read {name}: it is damaged or not a video.") from None
    except (av.FFmpegError, OSError, HTTPException) as error:
        raise ImageError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _input(av: Any, source: Path | int | Url, stack: ExitStack) -> tuple[object, dict[str, Any]]:
    """What to pass to `av.open`."""
    if isinstance(source, Path):
        return str(source.absolute()), {}  # FFmpeg would take the "12:" of "12:30.mp4" for a protocol
    if isinstance(source, int):
        return _camera(av, source)
    if source.kind == "stream":
        return source.address, {"timeout": TIMEOUT_SECONDS, "options": {"rtsp_flags": "prefer_tcp"}}
    if source.kind == "http stream":
        response = stack.enter_context(source.open())
        # read1 gives what has arrived. Left to itself, FFmpeg would gather seconds of MJPEG before the first frame.
        is_mjpeg = response.headers.get_content_maintype() == "multipart"
        return SimpleNamespace(read=response.read1), {"options": {"probesize": "2048"} if is_mjpeg else {}}
    file = stack.enter_context(source.downloaded())
    return SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell), {}


def _camera(av: Any, number: int) -> tuple[str, dict[str, Any]]:
    if sys.platform == "darwin":
        return str(number), {"format": "avfoundation", "options": {"framerate": "30"}}
    if sys.platform == "win32":
        cameras = [each for each in av.enumerate_input_devices("dshow") if "video" in each.media_types]
        if number >= len(cameras):
            raise OSError("there is no such camera")
        return f"video={cameras[number].name}", {"format": "dshow"}
    return f"/dev/video{number}", {"format": "v4l2", "timeout": TIMEOUT_SECONDS}


def decoded(container: Any, name: str) -> Iterator[tuple[float | None, Any]]:
    """Every frame that can be decoded, with its time if it has one. Then an ImageError, if some were lost."""
    av, video = require("av", "video"), container.streams.best("video")
    if decoder := video.codec_context:
        check_size(decoder.width or 1, decoder.height or 1)
    kind, start = container.format.name.split(",")[0], (container.start_time or 0) / 1e6
    count, broken, reach = 0, 0, _Reach()
    for packet in container.demux(list(container.streams) if kind in _TIMED_FORMATS else video):
        is_video = packet.stream.index == video.index
        reach.add(packet, is_video)
        try:
            frames = packet.decode() if is_video else []
        except av.InvalidDataError:
            broken += count > 0  # a recording may start between two key frames
            continue
        for frame in frames:
            count, broken = count + 1, broken + frame.is_corrupt
            stamp = frame.dts if kind == "avi" else frame.pts  # an AVI file has decoding times only
            if kind == "avi" and count == 1:
                start = float((stamp or 0) * video.time_base)
            yield (None if stamp is None else float(stamp * video.time_base) - start), frame
    if count == 0:
        raise ImageError(f"{name} has no frame that can be read: it is damaged or not a video.")
    if _is_cut(container, video, kind, reach.seconds):
        raise ImageError(f"{name} ends early, after {count} frames: it is damaged.")
    if broken:
        raise ImageError(f"{name} is damaged: {broken} of its frames could not be decoded in full.")


@dataclass
class _Reach:
    """The time up to which the packets so far may last."""

    seconds: float = 0.0
    _latest: float | None = None  # when the latest frame starts
    _longest: float = 0.0  # between two frames; stands in for a duration that is not stated

    def add(self, packet: Any, is_video: bool) -> None:
        if (stamp := packet.dts if packet.pts is None else packet.pts) is None:
            return
        start, duration = float(stamp * packet.time_base), float((packet.duration or 0) * packet.time_base)
        if is_video and (self._latest is None or start > self._latest):
            self._longest = 0.0 if self._latest is None else max(self._longest, start - self._latest)
            self._latest = start
        self.seconds = max(self.seconds, start + (duration or self._longest))


def _is_cut(container: Any, video: Any, kind: str, reach: float) -> bool:
    """Whether the file holds less than its header says. A frame count or a guessed duration cannot tell."""
    if kind == "mov" and len(video.index_entries):
        last = video.index_entries[-1]
        return 0 < container.size < last.pos + last.size
    if kind == "avi":
        return reach + _SLACK_SECONDS < video.frames * video.time_base
    return kind in _TIMED_FORMATS and reach + _SLACK_SECONDS < (container.duration or 0) / 1e6


def displayed(frame: Any) -> np.ndarray:
    """A frame's RGB pixels, turned as a player would turn them."""
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
