"""What `GET /metrics` reports. No label holds anything that a client chose."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Measured:
    """Counts and times the requests to /detect. `accepted` tells how many are in the queue or being searched."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, accepted: Callable[[], int]) -> None:
        self._app = app
        self._requests = Counter("ovdet_requests", "Requests to /detect.", ["status"], registry=registry)
        self._seconds = Histogram("ovdet_request_seconds", "Time to a 200, with the wait.", registry=registry)
        Gauge("ovdet_requests_in_progress", "Uploading, waiting or searching.", registry=registry).set_function(
            accepted
        )
        ProcessCollector(registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def write(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._requests.labels(message["status"]).inc()
                if message["status"] == 200:
                    self._seconds.observe(time.perf_counter() - start)
            await send(message)

        await self._app(scope, receive, write if scope["path"] == "/detect" else send)
