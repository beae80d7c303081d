"""Runs an Engine over the sources of `ovdet detect`."""

import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from runtime.bundle import digest
from runtime.cli.journal import Journal, Record
from runtime.cli.sources import Source, printable
from runtime.errors import ImageError
from runtime.media.images import Picture, read_image
from runtime.media.streaming import overlapped
from runtime.media.urls import Url
from runtime.media.video import Video, VideoFrame
from runtime.media.writing import VideoWriter, WriteError, read_mark, write_image
from runtime.results.detections import Detections
from runtime.results.tracking import Tracker


@dataclass
class Batch:
    """A source that cannot be read or saved is reported, counted in `failures` and skipped."""

    detect: Callable[..., Detections]
    run_name: str  # a digest of the settings
    journal: Journal | None  # without one, results are printed
    progress: "tqdm[Any]"
    reconnect: float
    workers: int
    track: bool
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
        for source, (found, error) in zip(todo, overlapped(self._photo, todo, self.workers), strict=True):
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
        skipped = set() if writer or video.live else done
        if self.track:  # tracks are restored from an unbroken run of frames
            skipped = set(takewhile(skipped.__contains__, count()))
        self.progress.total = None if video.live or not self.progress.total else self.progress.total + video.length - 1
        self.progress.update(len(skipped))
        todo = (each for each in video.frames() if each.number not in skipped)
        whole = video.live
        try:
            with closing(self._searched(source, todo, writer is not None, first > 0)) as results:
                for frame, found, drawn in results:
                    self._record(source, {"frame": first + frame.number, "time": frame.time} | found)
                    if writer and drawn is not None:
                        writer.write(drawn, frame.time)
            whole = video.live or not self._stopped.is_set()
        finally:
            if writer:
                writer.finish(whole)

    def _searched(
        self, source: Source, frames: Iterator[VideoFrame], draw: bool, reopened: bool
    ) -> Generator[tuple[VideoFrame, Record, np.ndarray | None], None, None]:
        """Each frame with its record and its drawing. The workers make those too, unless they must wait for ids."""

        def finished(frame: VideoFrame, found: Detections) -> tuple[VideoFrame, Record, np.ndarray | None]:
            return frame, found.to_dict(), np.asarray(found.draw(frame.pixels)) if draw else None

        if not self.track:
            yield from overlapped(lambda frame: finished(frame, self.detect(frame.pixels)), frames, self.workers)
            return
        tracker = None
        with closing(overlapped(lambda frame: (frame, self.detect(frame.pixels)), frames, self.workers)) as results:
            for frame, found in results:
                tracker = tracker or self._tracker(source, frame.number, reopened)
                yield finished(frame, tracker.tracked(found))

    def _tracker(self, source: Source, frames: int, reopened: bool) -> Tracker:
        """A file's tracks go on from the records of its first `frames`. A `reopened` live source gets new ids."""
        if not (self.journal and self._done(source) and (frames or reopened)):
            return Tracker()
        with self._lock:
            earlier = (each for each in self.journal.records() if each["source"] == source.name)
            if reopened:
                return Tracker(max((one["track_id"] for each in earlier for one in each["detections"]), default=0) + 1)
            boxes = {each["frame"]: [(one["box"], one["class_id"]) for one in each["detections"]] for each in earlier}
        tracker = Tracker()
        for frame in range(frames):
            tracker.update([box for box, _ in boxes[frame]], [class_id for _, class_id in boxes[frame]])
        return tracker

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
                    + (f"  #{each['track_id']}" if "track_id" in each else "")
                    for each in found["detections"]
                ]
                self.progress.write("\n".join([f"{printable(place)}: {len(lines)} found", *lines]))
            self.progress.update()

    def _fail(self, error: Exception) -> None:
        with self._lock:
            self.failures += 1
            self.progress.update()
            self.progress.write(f"ovdet: {printable(str(error))}", sys.stderr)


def _readable(source: Source) -> Path | Picture:
    """A photo as the Engine takes it."""
    if source.problem:
        raise source.problem
    if isinstance(source.address, Url):
        with source.address.downloaded() as file:
            return read_image(file.read(), name=source.name)
    return Path(source.name)
