"""The threads that search, and the bounded queue in front of them."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response


class Workers:
    """`count` searches run at once, and `queue` more requests may upload or wait. Only the event loop calls this."""

    def __init__(self, count: int, queue: int) -> None:
        self.accepted = 0
        self._capacity = count + queue
        self._idle = asyncio.Semaphore(count)
        self._pool = ThreadPoolExecutor(count, "ovdet")

    @contextmanager
    def place(self) -> Iterator[None]:
        """Hold a place in the queue. It is taken before the upload is read, so it bounds the memory too."""
        if self.accepted >= self._capacity:
            raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        self.accepted += 1
        try:
            yield
        finally:
            self.accepted -= 1

    async def run(self, request: Request, work: Callable[[], Response]) -> Response:
        """Wait for a thread and do the work, unless the client has given up by then."""
        async with self._idle:
            if await request.is_disconnected():
                raise ClientDisconnect
            return await asyncio.wrap_future(self._pool.submit(work))
