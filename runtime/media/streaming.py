"""Overlaps the work on consecutive items, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_WORKERS = 3  # one for each lane, and one that decodes meanwhile


def overlapped(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like `map`, with a few items in progress at once. `items` is read in the caller's thread."""
    pending: deque[Future[_Result]] = deque()
    remaining = iter(items)
    with ThreadPoolExecutor(_WORKERS, "ovdet") as pool:
        while True:
            while pending and (len(pending) >= _WORKERS or pending[0].done()):
                yield pending.popleft().result()
            try:
                item = next(remaining)
            except Exception as stop:  # the source ended or failed: either way, its earlier items count
                yield from (each.result() for each in pending)
                if isinstance(stop, StopIteration):
                    return
                raise
            pending.append(pool.submit(work, item))
