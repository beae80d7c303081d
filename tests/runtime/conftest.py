"""The command line, and files and a server to try it on."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from typer.testing import CliRunner

from runtime.cli import app


@pytest.fixture
def ovdet(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def detect(ovdet):
    """`ovdet detect` for a cat, with at least one detection in any picture."""
    return partial(ovdet, "detect", "-p", "cat", "--preset", "fast", "--threshold", "0", "--max-detections", "1")


@pytest.fixture
def photos(tmp_path, cat, coffee):
    (tmp_path / "photos/deep").mkdir(parents=True)
    Image.fromarray(cat).save(tmp_path / "photos/1.jpg")
    Image.fromarray(coffee).save(tmp_path / "photos/deep/2.PNG")
    (tmp_path / "photos/notes.txt").write_text("not an image")
    return tmp_path / "photos"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` at `url`, without ranges. A path in `routes` is answered by that function of the request."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            try:
                running.routes.get(self.path, SimpleHTTPRequestHandler.do_GET)(self)
            except ConnectionError:
                self.close_connection = True

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        running.url, running.routes, running.ending = f"http://127.0.0.1:{running.server_port}", {}, threading.Event()
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.ending.set()
        running.shutdown()
