"""Video files, cameras and network streams, through OpenCV. Frames are BGR."""

import os
import threading
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue
from typing import Any

import numpy as np

from runtime.errors import ImageError
from runtime.optional import require

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".wmv"}
_TIMEOUT_MS = 10_000


def _opencv() -> Any:
    # Its own messages would repeat ours, and they quote stream addresses with their passwords.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    return require("cv2", "video")


class Video:
    """An open file (a Path), camera (its number) or stream (its URL). `name` is what messages call it."""

    def __init__(self, source: Path | int | str, name: str) -> None:
        cv2 = _opencv()
        self.name, self.live = name, not isinstance(source, Path)
        if isinstance(source, int):
            self._capture = cv2.VideoCapture(source)
        else:
            limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS]
            address = str(source.absolute()) if isinstance(source, Path) else source
            self._capture = cv2.VideoCapture(address, cv2.CAP_FFMPEG, limits)
        if not self._capture.isOpened():
            raise ImageError(f"Cannot open {name}: it is missing, damaged, unreachable or not a video.")
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = rate if 0 < rate <= 1000 else 25.0
        self.length = 0 if self.live else max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def frames(self) -> Generator[np.ndarray]:
        """Every frame of a file. From a live source, always the newest, so that results never lag behind."""
        return self._newest() if self.live else self._every()

    def _every(self) -> Generator[np.ndarray]:
        count = 0
        try:
            while (frame := self._capture.read()[1]) is not None:
                count += 1
                yield frame
        finally:
            self._capture.release()
        if count == 0 or count < 0.9 * self.length - 2:  # some containers only estimate their length
            raise ImageError(f"{self.name} ends after {count} of {self.length or 'its'} frames: it is damaged.")

    def _newest(self) -> Generator[np.ndarray]:
        waiting: Queue[np.ndarray | ImageError | None] = Queue()
        stopped = threading.Event()

        def read() -> None:
            try:
                for frame in self._every():
                    if stopped.is_set():
                        break
                    with suppress(Empty):
                        waiting.get_nowait()
                    waiting.put(frame)
            except ImageError as error:
                waiting.put(error)
            finally:
                waiting.put(None)

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            while (frame := waiting.get()) is not None:
                if isinstance(frame, ImageError):
                    raise frame
                yield frame
        finally:
            stopped.set()
            reader.join()


class VideoWriter:
    """Writes RGB frames as MPEG-4, under a `.partial` name until `finish` says that the video is whole."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path, self._rate, self._cv2 = path, rate, _opencv()
        self._writer: Any = None

    def write(self, frame: np.ndarray) -> None:
        cv2 = self._cv2
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self._writer = cv2.VideoWriter(str(partial_path(self._path)), codec, self._rate, frame.shape[1::-1])
            if not self._writer.isOpened():
                raise OSError(f"Cannot write a video to {self._path}. Use a .mp4, .mov, .mkv or .avi name.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def finish(self, whole: bool) -> None:
        if self._writer is not None:
            self._writer.release()
            if whole:
                partial_path(self._path).replace(self._path)


def partial_path(path: Path) -> Path:
    return path.with_suffix(f".partial{path.suffix}")
