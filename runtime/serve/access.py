"""Decides who may use the service."""

import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_POLICY = "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_SWAGGER_POLICY = f"{_POLICY}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"


@dataclass(frozen=True)
class Access:
    """`token` is the bearer token, if there is one. `hosts` are the names that the service has without one."""

    token: str | None = None
    hosts: Collection[str] = ()

    def check(self, headers: Headers) -> None:
        """Raise unless the request is from a program or from the service's own page, and has the token."""
        if site := headers.get("sec-fetch-site"):  # browsers send this to HTTPS and loopback addresses
            foreign = site not in ("same-origin", "none")
        else:
            foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
        if foreign:
            raise HTTPException(403, "A page on another site may not use this service.")
        if self.token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self.token.encode()):
                cause = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
                raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    def knows(self, host: str) -> bool:
        """Whether to answer to this Host header.

        Another site can point its own name at this machine (DNS rebinding), and its page then counts as ours. It
        cannot do that with a numeric address, and it gains nothing where a token is needed.
        """
        name = host_name(host)
        return bool(self.token) or name in ("localhost", *map(host_name, self.hosts)) or _is_address(name)


def host_name(host: str) -> str:
    """A Host header without its port."""
    return re.sub(r":\d+$", "", host).strip("[]").lower()


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


class BrowserGuard:
    """Refuses unknown host names, and tells browsers to load nothing from other sites and to let none frame a page."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["Content-Security-Policy"] = _SWAGGER_POLICY if scope["path"] == "/docs" else _POLICY
                headers["X-Content-Type-Options"] = "nosniff"
                headers["Cache-Control"] = "no-cache"
            await send(message)

        app, host = self._app, Headers(scope=scope).get("host", "localhost")
        if not self._access.knows(host):
            cause = f"This service does not answer to that name. Start it with --allow-host {host_name(host)}."
            app = JSONResponse({"detail": cause}, 403)
        await app(scope, receive, write)
