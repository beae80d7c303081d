"""Overlaps the work on consecutive items, in order and in bounded memory."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from runtime.errors import InputError
from runtime.media.device_arrays import device_array, on_device, on_host
from runtime.media.images import ImageLike

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_WORKERS = 3  # one for each lane, and one that decodes meanwhile
_GRACE_SECONDS = 0.5


def owned_frames(frames: Iterable[ImageLike]) -> Iterator[ImageLike]:
    """Copies of the frames, since a source may refill or close one as soon as it is asked for the next."""
    if isinstance(frames, str | bytes | bytearray | memoryview | os.PathLike | Image.Image) or _is_one_array(frames):
        raise InputError("This takes an iterable of images. For one image, call detect.")
    if isinstance(frames, list | tuple) or on_device(frames):
        # These exist already, and only this thread knows the stream that they were made on.
        return map(_copy_on_host, [device_array(each) if on_device(each) else each for each in frames])
    return (device_array(each).copy() if on_device(each) else _copy_on_host(each) for each in frames)


def _is_one_array(frames: Any) -> bool:
    if not (on_host(frames) or on_device(frames)) or str(getattr(frames, "dtype", "")) == "object":
        return False
    shape = frames.shape if hasattr(frames, "shape") else device_array(frames).shape
    return len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4)


def _copy_on_host(frame: ImageLike) -> ImageLike:
    if isinstance(frame, Image.Image | bytearray):
        return frame.copy()
    return np.asarray(frame).copy() if on_host(frame) else frame


def overlapped(
    work: Callable[[_Item], _Result], items: Iterable[_Item], workers: int = _WORKERS
) -> Generator[_Result, None, None]:
    """Like `map`, with up to `workers` items in progress at once.

    `items` is read in a thread of its own, so that a finished result never waits for the next item.
    """
    pending: SimpleQueue[Future[_Result] | BaseException] = SimpleQueue()
    room, stopped = threading.Semaphore(workers), threading.Event()
    remaining = iter(items)

    def read() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                pending.put(pool.submit(work, next(remaining)))
        except BaseException as end:  # the source ended or failed: either way, its earlier items come first
            pending.put(end)

    reader = threading.Thread(target=read, name="ovdet-reader", daemon=True)
    with ThreadPoolExecutor(workers, "ovdet") as pool:
        reader.start()
        try:
            while isinstance(entry := pending.get(), Future):
                yield entry.result()
                room.release()
            if not isinstance(entry, StopIteration):
                raise entry
        finally:
            stopped.set()
            room.release()
            # The caller may close the source next, so let a read end. One that waits for a producer may never end.
            reader.join(_GRACE_SECONDS)
