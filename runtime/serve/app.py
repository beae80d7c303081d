"""The routes."""

import logging
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from runtime.errors import InputError
from runtime.serve.access import Access, BrowserGuard
from runtime.serve.metrics import Measured
from runtime.serve.schema import MAX_BYTES, UPLOAD_SECONDS, Detections, Health, Info, Options, Problem
from runtime.serve.searcher import Searcher
from runtime.serve.uploads import LingeringClose, read_images
from runtime.serve.workers import Workers

_PAGE = Path(__file__).parent / "page"
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"image": _FILE}, "required": ["image"]}
_BODY = {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}}
_REFUSALS = {
    401: "The token is missing or wrong.",
    403: "The request is from another site, or to an unknown host name.",
}
_FAILURES = {
    408: f"The upload took more than {UPLOAD_SECONDS} seconds.",
    413: f"The request is over {MAX_BYTES:,} bytes.",
    422: "The image or an option cannot be used.",
    500: "The search failed. The server's log has the cause.",
    503: "The queue is full.",
}


def create_app(searcher: Searcher, access: Access, queue: int) -> ASGIApp:
    workers, registry = Workers(searcher.engine.concurrency, queue), CollectorRegistry()

    async def check_access(request: Request) -> None:
        access.check(request.headers)

    bearer = [Depends(HTTPBearer(auto_error=False))] if access.token else []  # this only describes the token
    guarded = APIRouter(dependencies=[Depends(check_access), *bearer], responses=_described(_REFUSALS))

    @guarded.post(
        "/detect",
        response_model=Detections,
        responses=_described(_FAILURES),
        openapi_extra={"requestBody": {"required": True, "content": _BODY}},
    )
    async def detect(request: Request, options: Annotated[Options, Query()]) -> Response:
        """Find objects in an image, which is the body or the multipart field `image`."""
        with workers.place():
            images = await read_images(request)
            return await workers.run(request, partial(_search, searcher, options, images))

    @guarded.get("/info")
    async def info() -> Info:
        """What this server offers."""
        return searcher.info

    @guarded.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Request counts, times and memory, in Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    # FastAPI's own /docs would load Swagger UI from another host.
    app: FastAPI = FastAPIOffline(title="ovdet", version=version("ovdet"), redoc_url=None)
    app.include_router(guarded)
    app.mount("/page", StaticFiles(directory=_PAGE))
    app.exception_handler(InputError)(_bad_input)
    app.exception_handler(RequestValidationError)(_bad_options)
    app.exception_handler(ClientDisconnect)(_gone)

    @app.get("/health")
    async def health() -> Health:
        """Answers once the models are loaded and probed. It needs no token."""
        return Health(status="ok")

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_PAGE / "index.html")

    return LingeringClose(Measured(BrowserGuard(app, access), registry, lambda: workers.accepted))


def _search(searcher: Searcher, options: Options, images: dict[str, bytes]) -> Response:
    """Runs in a worker. An error ends here, so that its traceback does not keep the pixels alive."""
    try:
        return Response(searcher(options, images), media_type="application/json")
    except InputError as error:
        cause = str(error).replace(str(searcher.engine.bundle.folder), "BUNDLE")
        return _problem(422, cause.removeprefix("--"))  # the options' parsers are the command line's
    except Exception:
        logging.getLogger("ovdet").exception("A search failed.")
        return _problem(500, _FAILURES[500])


def _described(causes: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": cause} for status, cause in causes.items()}


def _problem(status: int, cause: str) -> Response:
    return JSONResponse({"detail": cause}, status)


async def _bad_input(_: Request, error: InputError) -> Response:
    return _problem(422, str(error))


async def _bad_options(_: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    if first["type"] == "extra_forbidden":
        return _problem(422, f"There is no option {first['loc'][1]!r}. Choose from: {', '.join(Options.model_fields)}.")
    return _problem(422, f"{first['loc'][1]}: {first['msg']}.")


async def _gone(_: Request, __: ClientDisconnect) -> Response:
    return Response(status_code=499)  # only the metrics see this
