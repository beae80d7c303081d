"""Reads a request's images into memory, within the limits on size and time."""

from collections.abc import AsyncGenerator

import anyio
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.errors import InputError
from runtime.serve.schema import MAX_BYTES, MAX_EXAMPLES, UPLOAD_SECONDS

_LINGER_SECONDS = 5


class _InMemoryParser(MultiPartParser):
    spool_max_size = MAX_BYTES  # the file system may be read-only, and a client's photo has no place on it


async def read_images(request: Request) -> dict[str, bytes]:
    """The files by their field names. A body that is not multipart is the field "image"."""
    with anyio.move_on_after(UPLOAD_SECONDS) as deadline:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            images = await _files(request)
        else:
            images = {"image": b"".join([chunk async for chunk in _chunks(request)])}
    if deadline.cancelled_caught:
        raise HTTPException(408, f"The upload took more than {UPLOAD_SECONDS} seconds.")
    if not images.get("image"):
        raise InputError("There is no image. Send its bytes as the body, or as a file in the multipart field `image`.")
    return images


async def _chunks(request: Request) -> AsyncGenerator[bytes, None]:
    cause = f"The request is over {MAX_BYTES // 10**6} MB. Shrink the image."
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise HTTPException(413, cause)
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > MAX_BYTES:
            raise HTTPException(413, cause)
        yield chunk


async def _files(request: Request) -> dict[str, bytes]:
    try:
        form = await _InMemoryParser(request.headers, _chunks(request), max_files=1 + MAX_EXAMPLES).parse()
    except MultiPartException as error:
        raise InputError(f"Cannot read the form: {error.message}") from error
    try:
        files = {}
        for field, value in form.multi_items():
            if not isinstance(value, UploadFile):
                raise InputError(f"The field {field!r} is not a file. Images go in files, and options in the query.")
            if field in files:
                raise InputError(f"The field {field!r} has several files. Send one image in each request.")
            files[field] = await value.read()
        return files
    finally:
        await form.close()


class LingeringClose:
    """After an early refusal, discards the rest of the upload.

    Closing on unread data resets the connection, and a client that is still sending would never see the answer.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread = scope.get("method") == "POST"

        async def read() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def write(message: Message) -> None:
            if unread and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with anyio.move_on_after(_LINGER_SECONDS):
                    while unread:
                        await read()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, read, write)
