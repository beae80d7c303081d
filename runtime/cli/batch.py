"""Runs an Engine over the sources of `ovdet detect`."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from runtime.bundle import digest
from runtime.cli.journal import Journal, Record
from runtime.cli.sources import Source
from runtime.errors import ImageError
from runtime.media.images import Picture, read_image
from runtime.media.streaming import overlapped
from runtime.media.urls import Url
from runtime.media.video import Video, VideoFrame
from runtime.media.writing import VideoWriter, WriteError, read_mark, write_image
from runtime.results.detections import Detections


@dataclass
class Batch:
    """A source that cannot be read or saved is reported, counted in `failures` and skipped."""

    detect: Callable[..., Detections]
    run_name: str  # a digest of the settings
    journal: Journal | None  # without one, results are printed
    progress: "tqdm[Any]"
    reconnect: float
    failures: int = 0
    _videos: set[Video] = field(default_factory=set)  # those that are being read
    _stopped: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, sources: list[Source]) -> None:
        """Files are read in order. A stream may never end, so each is read beside them in a thread of its own."""
        streams = [source for source in sources if source.kind == "stream"]
        with ThreadPoolExecutor(len(streams) + 1) as pool:
            try:
                running = [pool.submit(self._video, source) for source in streams]
                for kind, group in groupby(sources, lambda source: source.kind):
                    if kind == "photo":
                        self._photos(list(group))
                    elif kind == "video":
                        for source in group:
                            self._video(source)
                for each in as_completed(running):
                    each.result()
            finally:
                self._stopped.set()
                for video in self._videos.copy():
                    video.close()

    def _photos(self, photos: list[Source]) -> None:
        todo = [each for each in photos if not self._done(each) or self._needs_drawing(each)]
        self.progress.update(len(photos) - len(todo))
        for source, (found, error) in zip(todo, overlapped(self._photo, todo), strict=True):
            if found:
                self._record(source, found)
            if error:
                self._fail(error)

    def _photo(self, source: Source) -> tuple[Record | None, Exception | None]:
        record = None
        try:
            image = _readable(source)
            found = self.detect(image)
            record = found.to_dict()
            if source.saved:
                write_image(found.draw(image), source.saved, self._mark(source))
        except (ImageError, WriteError) as error:
            return record, error
        return record, None

    def _video(self, source: Source) -> None:
        try:
            with Video(source.address, self.reconnect) as video:
                self._videos.add(video)
                try:
                    if not self._stopped.is_set():
                        self._frames(source, video)
                finally:
                    self._videos.remove(video)
        except (ImageError, WriteError) as error:
            self._fail(error)

    def _frames(self, source: Source, video: Video) -> None:
        done = {frame for frame in self._done(source) if frame is not None}
        first = max(done, default=-1) + 1 if video.live else 0
        writer = None
        # A video cannot be appended to: a file is drawn again from its start, and a live source goes on in a new one.
        if source.saved and (video.live or not done or self._needs_drawing(source)):
            saved = source.saved.with_stem(f"{source.saved.stem}-from-{first}") if first else source.saved
            writer = VideoWriter(saved, video.rate, self._mark(source))
        self.progress.total = None if video.live or not self.progress.total else self.progress.total + video.length - 1
        self.progress.update(0 if writer else len(done))
        todo = (each for each in video.frames() if writer or first + each.number not in done)
        whole = video.live
        try:
            with closing(overlapped(partial(self._frame, writer is not None), todo)) as results:
                for frame, found, drawn in results:
                    self._record(source, {"frame": first + frame.number, "time": frame.time} | found)
                    if writer and drawn is not None:
                        writer.write(drawn, frame.time)
            whole = video.live or not self._stopped.is_set()
        finally:
            if writer:
                writer.finish(whole)

    def _frame(self, draw: bool, frame: VideoFrame) -> tuple[VideoFrame, Record, np.ndarray | None]:
        found = self.detect(frame.pixels)
        return frame, found.to_dict(), np.asarray(found.draw(frame.pixels)) if draw else None

    def _done(self, source: Source) -> set[int | None]:
        return self.journal.done.get(source.name, set()) if self.journal else set()

    def _mark(self, source: Source) -> str:
        return digest(self.run_name, source.content)

    def _needs_drawing(self, source: Source) -> bool:
        """Whether its copy is missing, or was drawn from another file or with other settings."""
        return source.saved is not None and read_mark(source.saved) != self._mark(source)

    def _record(self, source: Source, found: Record) -> None:
        with self._lock:
            if self.journal:
                self.journal.write(source, found)
            else:
                place = f"{source.name} frame {found['frame']}" if "frame" in found else source.name
                lines = [
                    f"  {each['score']:.2f}  {each['label']}  {[round(edge) for edge in each['box']]}"
                    for each in found["detections"]
                ]
                self.progress.write("\n".join([f"{_printable(place)}: {len(lines)} found", *lines]))
            self.progress.update()

    def _fail(self, error: Exception) -> None:
        with self._lock:
            self.failures += 1
            self.progress.update()
            self.progress.write(f"ovdet: {_printable(str(error))}", sys.stderr)


def _readable(source: Source) -> Path | Picture:
    """A photo as the Engine takes it."""
    if source.problem:
        raise source.problem
    if isinstance(source.address, Url):
        with source.address.downloaded() as file:
            return read_image(file.read(), name=source.name)
    return Path(source.name)


def _printable(text: str) -> str:
    """A file name's control characters must not reach the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
