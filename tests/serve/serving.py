"""Starts the service on a free loopback port, in a thread or as the real command."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx

from runtime.serve.access import Access
from runtime.serve.app import create_app
from runtime.serve.server import listen, make_server


def client_for(address):
    return httpx.Client(base_url=address, timeout=120, trust_env=False)


@contextmanager
def running(app):
    with listen("127.0.0.1", 0, False) as listener:
        server = make_server(app)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_for(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def serving(searcher, queue=16, **access):
    return running(create_app(searcher, Access(**access), queue))


@contextmanager
def command(*arguments):
    """`ovdet serve`: its process and its address."""
    words = [sys.executable, "-m", "runtime", "serve", "--port", "0", *arguments]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next((found[0] for line in process.stderr if (found := re.search(r"http://\S+", line))), None)
            assert address, "the service did not start"
            yield process, address
        finally:
            process.kill()
