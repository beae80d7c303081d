"""Opens the port, and serves until SIGTERM or Ctrl-C."""

import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from runtime.engine import Engine
from runtime.errors import InputError
from runtime.serve.access import Access
from runtime.serve.app import create_app
from runtime.serve.schema import MAX_HEAD_BYTES
from runtime.serve.searcher import Searcher


def serve(
    open_engine: Callable[[], Engine],
    vocabularies: Mapping[str, Path],
    *,
    host: str,
    port: int,
    token: str | None,
    no_auth: bool,
    allowed_hosts: list[str],
    queue: int,
) -> None:
    """The port opens first, so that a wrong address fails at once. Early clients wait until the models are ready."""
    with listen(host, port, bool(token) or no_auth) as listener, open_engine() as engine:
        address, port = listener.getsockname()[:2]
        searcher = Searcher(engine, vocabularies, ip_address(address).is_loopback)
        app = create_app(searcher, Access(token, [host, *allowed_hosts]), queue)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        logging.getLogger("ovdet").info("Serving %s on %s at %s", engine.preset.name, engine.backend, url)
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has finished the accepted requests
            make_server(app).run([listener])


def listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (ip_address(address[0]).is_loopback or may_be_public):
            raise InputError(
                f"Other machines can reach {host}. Set OVDET_TOKEN to a secret, or add --no-auth to let anyone in."
            )
        listener = socket.create_server(address[:2], family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body waits 40 ms after its headers
    return listener


def make_server(app: Callable) -> uvicorn.Server:
    """There is no access log, since the addresses hold the clients' prompts."""
    return uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            http="h11",
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        )
    )
