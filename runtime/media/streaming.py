"""Overlaps the work on consecutive items, in order and in bounded memory."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_WORKERS = 3  # one for each lane, and one that decodes meanwhile
_GRACE_SECONDS = 0.5


def overlapped(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
    """Like `map`, with a few items in progress at once.

    `items` is read in a thread of its own, so that a finished result never waits for the next item.
    """
    pending: SimpleQueue[Future[_Result] | BaseException] = SimpleQueue()
    room, stopped = threading.Semaphore(_WORKERS), threading.Event()
    remaining = iter(items)

    def read() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                pending.put(pool.submit(work, next(remaining)))
        except BaseException as end:  # the source ended or failed: either way, its earlier items come first
            pending.put(end)

    reader = threading.Thread(target=read, name="ovdet-reader", daemon=True)
    with ThreadPoolExecutor(_WORKERS, "ovdet") as pool:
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
