"""Reads video files, cameras and network streams."""

import logging
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import ImageError
from runtime.media.decoding import decoded, displayed, opened
from runtime.media.urls import Url, is_url

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv"}
VIDEO_SUFFIXES |= {".asf", ".flv", ".3gp", ".ogv", ".mxf", ".vob", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
RECONNECT_SECONDS = 30.0
_RETRY_SECONDS = 1.0
_RESTART_SECONDS = 0.5  # a longer step back in time is where two recordings were joined
_USUAL_RATE = 25.0


class VideoFrame(NamedTuple):
    number: int
    time: float  # seconds from the start of a file, or from a live source's first frame
    pixels: np.ndarray  # RGB uint8 (height, width, 3), as displayed


class Video:
    """A video file, a camera's number or a URL. Iterating gives RGB arrays, and `frames()` adds numbers and times.

    A file gives every frame. A live source gives its newest, so that results never lag behind, and one that
    drops or stalls is tried again for `reconnect` seconds. Any failure is an ImageError, after the good frames.
    """

    def __init__(self, source: str | os.PathLike[str] | int | Url, reconnect: float = RECONNECT_SECONDS) -> None:
        if isinstance(source, str) and is_url(source):
            source = Url(source)
        self._source = source if isinstance(source, int | Url) else Path(source)
        self.name = source_name(self._source)
        self._reconnect, self._closed = reconnect, threading.Event()
        self._waiting: SimpleQueue[tuple[float, Any] | Exception | None] = SimpleQueue()
        self._unread = ExitStack()  # holds the container until it is first read
        self._container = self._unread.enter_context(opened(self._source, self.name))
        stream = self._container.streams.best("video")
        is_stream = isinstance(source, Url) and source.kind.endswith("stream") and not self._container.duration
        self.live = isinstance(source, int) or is_stream
        self.rate = float(stream.guessed_rate or stream.average_rate or _USUAL_RATE)
        self.length = stream.frames or round((self._container.duration or 0) / 1e6 * self.rate)  # an estimate

    def __iter__(self) -> Iterator[np.ndarray]:
        return (frame.pixels for frame in self.frames())

    def frames(self) -> Generator[VideoFrame, None, None]:
        for number, (seconds, frame) in enumerate(self._newest() if self.live else self._every()):
            yield VideoFrame(number, round(seconds, 6), displayed(frame))

    def close(self) -> None:
        """End the frames, from any thread. Without this, the source is closed when its frames end or are let go."""
        self._closed.set()
        self._waiting.put(None)
        self._unread.close()

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decoded(self) -> Iterator[tuple[float | None, Any]]:
        """The frames of the container that is open, or else of a new one."""
        with self._unread.pop_all() as stack:
            container, self._container = self._container, None
            if self._closed.is_set():
                return
            container = container or stack.enter_context(opened(self._source, self.name))
            yield from takewhile(lambda _: not self._closed.is_set(), decoded(container, self.name))

    def _every(self) -> Iterator[tuple[float, Any]]:
        last, following, shift = 0.0, 0.0, 0.0
        for stated, frame in self._decoded():
            if stated is not None and stated + shift < last - _RESTART_SECONDS:
                shift = following - stated
            last = following if stated is None else max(stated + shift, last)
            following = last + 1 / self.rate
            yield last, frame

    def _newest(self) -> Iterator[tuple[float, Any]]:
        waiting = self._waiting = SimpleQueue()
        stopped, first = threading.Event(), None

        def read() -> None:
            try:
                for frame in self._reconnecting(stopped):
                    with suppress(Empty):
                        waiting.get_nowait()
                    waiting.put((time.monotonic(), frame))  # MJPEG has no times, and the others' restart
                waiting.put(None)
            except Exception as error:
                waiting.put(error)

        reader = threading.Thread(target=read, name="ovdet-video", daemon=True)
        reader.start()
        try:
            while (entry := waiting.get()) is not None:
                if isinstance(entry, Exception):
                    raise entry
                first = first or entry[0]
                yield entry[0] - first, entry[1]
        finally:
            stopped.set()
            reader.join(_RETRY_SECONDS)  # a stalled source holds it until the timeout

    def _reconnecting(self, stopped: threading.Event) -> Iterator[Any]:
        lost = None
        while not (stopped.is_set() or self._closed.is_set()):
            cause = "It ended."
            try:
                for _, frame in self._decoded():
                    if stopped.is_set():
                        return
                    lost = None
                    yield frame
            except ImageError as error:
                cause = str(error)
            if self._closed.is_set():
                return
            if lost is None and self._reconnect:
                logging.getLogger("ovdet").warning("Lost %s. Reconnecting.", self.name)
            lost = lost or time.monotonic()
            if time.monotonic() - lost >= self._reconnect:
                raise ImageError(f"Lost {self.name}, and it was not back within {self._reconnect:g} seconds. {cause}")
            stopped.wait(_RETRY_SECONDS)


def source_name(source: Path | int | Url) -> str:
    """What results and messages call a source."""
    return source.name if isinstance(source, Url) else f"camera {source}" if isinstance(source, int) else str(source)
