"""Runs an Engine over the sources of `ovdet detect`."""

import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from runtime.cli.results import Journal
from runtime.cli.sources import Source
from runtime.errors import ImageError
from runtime.media.streaming import overlapped
from runtime.media.video import Video, VideoWriter
from runtime.results.detections import Detections


@dataclass
class Batch:
    """A bad source is reported, counted in `failures` and skipped."""

    detect: Callable[..., Detections]
    journal: Journal | None  # without one, results are printed
    progress: "tqdm[Any]"
    failures: int = 0

    def run(self, sources: Iterable[Source]) -> None:
        done = self.journal.done if self.journal else set()
        for is_video, group in groupby(sources, lambda source: source.is_video):
            if is_video:
                for source in group:
                    try:
                        self._video(
                            source, {frame for name, frame in done if name == source.name and frame is not None}
                        )
                    except ImageError as error:
                        self._fail(error)
                continue
            images = list(group)
            todo = [
                each for each in images if (each.name, None) not in done or (each.saved and not each.saved.exists())
            ]
            self.progress.update(len(images) - len(todo))
            for source, result in zip(todo, overlapped(self._image, todo), strict=True):
                if isinstance(result, ImageError):
                    self._fail(result)
                else:
                    self._record(source, None, result)

    def _image(self, source: Source) -> dict[str, Any] | ImageError:
        assert isinstance(source.address, Path)
        try:
            found = self.detect(source.address)
            if source.saved:
                source.saved.parent.mkdir(parents=True, exist_ok=True)
                found.draw(source.address).save(source.saved, quality=90)
        except ImageError as error:
            return error
        return found.to_dict()

    def _video(self, source: Source, done: set[int]) -> None:
        video = Video(source.address, source.name)
        first = max(done, default=-1) + 1 if video.live else 0
        # A video file cannot be appended to: an unfinished one is drawn again from its start.
        saved = None if done and source.saved and source.saved.exists() and not video.live else source.saved
        if saved and first:
            saved = saved.with_stem(f"{saved.stem}-from-{first}")
        writer = VideoWriter(saved, video.rate) if saved else None
        self.progress.total = None if video.live or not self.progress.total else self.progress.total + video.length - 1
        self.progress.update(0 if writer else len(done))
        whole = video.live
        try:
            with closing(video.frames()) as frames:
                todo = (each for each in enumerate(frames, first) if writer or each[0] not in done)
                for number, found, drawn in overlapped(partial(self._frame, writer is not None), todo):
                    if writer and drawn is not None:
                        writer.write(drawn)
                    self._record(source, number, found)
            whole = True
        finally:
            if writer:
                writer.finish(whole)

    def _frame(self, draw: bool, numbered: tuple[int, np.ndarray]) -> tuple[int, dict[str, Any], np.ndarray | None]:
        number, frame = numbered
        found = self.detect(frame, bgr=True)
        return number, found.to_dict(), np.asarray(found.draw(frame, bgr=True)) if draw else None

    def _record(self, source: Source, frame: int | None, found: dict[str, Any]) -> None:
        if self.journal:
            self.journal.write(source.name, frame, found)
        else:
            place = source.name if frame is None else f"{source.name} frame {frame}"
            lines = [
                f"  {each['score']:.2f}  {each['label']}  {[round(edge) for edge in each['box']]}"
                for each in found["detections"]
            ]
            self.progress.write("\n".join([f"{_printable(place)}: {len(lines)} found", *lines]))
        self.progress.update()

    def _fail(self, error: ImageError) -> None:
        self.failures += 1
        self.progress.update()
        self.progress.write(f"ovdet: {_printable(str(error))}", sys.stderr)


def _printable(text: str) -> str:
    """A file name's control characters must not reach the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
