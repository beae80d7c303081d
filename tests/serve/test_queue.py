"""A full queue, clients that stall or leave, and SIGTERM."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from runtime import BackendError
from runtime.serve import uploads
from tests.serve.serving import client_for, command, serving


class Gated:
    """A searcher whose searches wait until the test lets them through."""

    def __init__(self, searcher):
        self.searcher, self.engine, self.open, self.started = searcher, searcher.engine, threading.Event(), []

    def __call__(self, options, images):
        self.started += options.prompt
        assert self.open.wait(60)
        return self.searcher(options, images)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_accepted(client, count):
    wait_until(lambda: f"ovdet_requests_in_progress {count}.0" in client.get("/metrics").text)


def begin_upload(client, length):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 60)
    connection.sendall(
        f"POST /detect?prompt=cat HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()
    )
    return connection


def test_a_full_queue_gets_503_and_the_accepted_get_answers(searcher, engine, jpeg):
    gated, room = Gated(searcher), engine.concurrency + 2
    with serving(gated, queue=2) as client, ThreadPoolExecutor(room) as pool:
        accepted = [pool.submit(client.post, "/detect?prompt=cat", content=jpeg) for _ in range(room)]
        wait_for_accepted(client, room)
        wait_until(lambda: len(gated.started) >= engine.concurrency)
        refused = client.post("/detect", content=bytes(20_000_000), headers={"Connection": "close"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert client.get("/health").json() == {"status": "ok"}
        assert len(gated.started) == engine.concurrency
        gated.open.set()
        assert [each.result().json() for each in accepted] == [engine.detect(jpeg, "cat").to_dict()] * room
        assert client.post("/detect?prompt=cat", content=jpeg).status_code == 200


def test_a_client_that_gave_up_is_not_searched_for(searcher, engine, jpeg):
    gated = Gated(searcher)
    with serving(gated) as client, ThreadPoolExecutor(engine.concurrency) as pool:
        for _ in range(engine.concurrency):
            pool.submit(client.post, "/detect?prompt=cat", content=jpeg)
        wait_until(lambda: len(gated.started) == engine.concurrency)
        with pytest.raises(httpx.ReadTimeout):
            client.post("/detect?prompt=dog", content=jpeg, timeout=httpx.Timeout(60, read=0.3))
        wait_for_accepted(client, engine.concurrency + 1)
        gated.open.set()
        wait_for_accepted(client, 0)
    assert "dog" not in gated.started


def test_a_stalled_upload_gives_up_its_place(client, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.2)
    with begin_upload(client, 1000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
        wait_for_accepted(client, 0)


def test_a_backend_failure_is_logged_and_not_sent(client, engine, jpeg, monkeypatch, caplog):
    def fail(*_, **__):
        raise BackendError("out of memory")

    monkeypatch.setattr(engine, "detect", fail)
    answer = client.post("/detect?prompt=cat", content=jpeg)
    assert answer.status_code == 500
    assert "out of memory" in caplog.text
    assert "out of memory" not in answer.json()["detail"]


def test_sigterm_finishes_what_was_accepted(bundle, pets, jpeg):
    options = "--bundle", bundle, "--preset", "fast", "--vocabulary", f"pets={pets}"
    with command(*options) as (process, address), client_for(address) as client:
        assert address.startswith("http://127.0.0.1:")
        assert client.get("/info").json()["vocabularies"] == {"pets": str(pets)}
        connections = [begin_upload(client, len(jpeg)) for _ in range(6)]
        wait_for_accepted(client, 6)
        process.terminate()
        time.sleep(0.5)
        for each in connections:
            each.sendall(jpeg)
        for each in connections:
            with each, each.makefile("rb") as answer:
                assert answer.readline().startswith(b"HTTP/1.1 200")
                assert answer.read().endswith(b"]}")
        assert process.wait(60) == 0
        assert process.stderr.read() == ""
