"""Photos, videos and streams that have a URL."""

import hashlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, Literal
from urllib.parse import quote, unquote, urlsplit

from runtime.errors import ImageError
from runtime.media.images import IMAGE_SUFFIXES

if TYPE_CHECKING:
    from http.client import HTTPResponse

TIMEOUT_SECONDS = 10
_MAX_PHOTO_BYTES = 500_000_000
_PHOTO_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM|....ftyp(avif|hei|mif1)", re.S)
_SECRET = re.compile("pass|pw|token|key|secret|sig|auth|user|usr|login|cred|session|pin|code|expire|^x-|^[pu]$", re.I)
_NO_LOGIN = re.compile(r"\w+://([^/@:]+|([^/@:]+\.[^/@:]+|localhost):\d+)/")  # a later @ then belongs to the path


def is_url(text: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]+://", text, re.IGNORECASE))


class Url:
    """`address` may hold secrets. `name`, for results and messages, does not."""

    def __init__(self, address: str) -> None:
        self.address, self.name = address, _public_name(address)
        self._held: HTTPResponse | None = None

    @cached_property
    def kind(self) -> Literal["photo", "video", "http stream", "stream"]:
        """What the server has there. A "stream" is one that FFmpeg connects to itself: RTSP, HLS and the like."""
        if not re.match("https?:", self.address, re.IGNORECASE):
            return "stream"
        response = self.open()
        with self._named_errors():
            start, media = response.peek(16), response.headers.get_content_type()
        named_photo = PurePosixPath(urlsplit(self.address).path).suffix.lower() in IMAGE_SUFFIXES
        is_photo = _PHOTO_START.match(start) and (response.length or named_photo or media.startswith("image/"))
        if media.startswith("multipart/") or not (response.length or is_photo or start.startswith((b"#EXTM3U", b"<"))):
            self._held = response  # some cameras serve one connection only
            return "http stream"
        response.close()
        if start.startswith(b"#EXTM3U") or "dash" in media:
            return "stream"
        if media == "text/html" and not is_photo:
            raise ImageError(f"{self.name} is a web page. Give the address of the photo or video itself.")
        return "photo" if is_photo or media.startswith("image/") else "video"

    def open(self) -> "HTTPResponse":
        """The body of an HTTP address."""
        from urllib import request  # slow to import

        if self._held:
            held, self._held = self._held, None
            return held
        with self._named_errors():
            parts = urlsplit(self.address)
            host = parts.netloc.rpartition("@")[2]
            logins = request.HTTPPasswordMgrWithDefaultRealm()
            if parts.username:
                logins.add_password(None, host, unquote(parts.username), unquote(parts.password or ""))
            opener = request.build_opener(request.HTTPBasicAuthHandler(logins), request.HTTPDigestAuthHandler(logins))
            opener.addheaders = [("User-Agent", "ovdet")]
            path, query = (quote(each, safe="%/:=&?~+!$,;'@()*[]") for each in (parts.path, parts.query))
            return opener.open(parts._replace(netloc=host, path=path, query=query).geturl(), timeout=TIMEOUT_SECONDS)

    @contextmanager
    def downloaded(self) -> Iterator[IO[bytes]]:
        """The whole file, in a temporary one: most videos are not read from front to back."""
        with tempfile.TemporaryFile() as file:
            with self.open() as response, self._named_errors():
                while chunk := response.read(1 << 20):
                    file.write(chunk)
                    if self.kind == "photo" and file.tell() > _MAX_PHOTO_BYTES:
                        raise OSError(f"it is past the limit of {_MAX_PHOTO_BYTES:,} bytes for a photo")
                if response.length:
                    raise OSError("the server stopped before the end of the file")
            file.seek(0)
            yield file

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        from http.client import HTTPException

        try:
            yield
        except OSError as error:
            raise ImageError(f"Cannot read {self.name}: {error}.") from None
        except (HTTPException, ValueError):  # their messages may quote the address
            raise ImageError(f"Cannot read {self.name}: the address or the server's reply is not valid.") from None


def _public_name(address: str) -> str:
    """The address without its login. In the query, secrets go, small numbers stay and other values become digests."""
    bare = address if _NO_LOGIN.match(address) else re.sub(r"://.*@", "://", address)
    place, _, query = bare.partition("#")[0].partition("?")
    place = re.sub(r"(?i)(pass\w*|pwd|token)=[^&/]*", r"\1=", place)  # some recorders take the login in the path
    shown = []
    for key, equals, value in (field.partition("=") for field in query.split("&") if field):
        if not equals:
            shown.append(_disguised(key))
        elif not _SECRET.search(key):
            shown.append(f"{key}={_disguised(value)}")
    return f"{place}?{'&'.join(shown)}" if shown else place


def _disguised(value: str) -> str:
    return value if re.fullmatch(r"\d{0,3}", value) else hashlib.sha256(ascii(value).encode()).hexdigest()[:6]
