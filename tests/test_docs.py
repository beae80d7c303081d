"""The documents' own code, and the wheel that they tell users to install."""

import re
import socket
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import uvicorn
from PIL import Image

from tests.support.videos import write_video

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page, bundle, cat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(cat).save("photo.jpg")
    write_video(tmp_path / "clip.mp4", cat[:, :450].copy(), [0, 0.04])
    names = {}
    for block in python_blocks(page):
        exec(block, names)
    assert "cat" in names["found"].labels


def test_the_service_under_concurrent_requests(bundle, cat_file):
    names = {}
    exec(python_blocks("docs/deployment.md")[0], names)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(names["app"], log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/detect"

        def post(index):
            body = b"junk" if index == 5 else bytes(30_000_000) if index == 6 else cat_file.read_bytes()
            prompts = {"prompt": ["dog", ["cat", "tabby cat"][index % 2]]}
            return httpx.post(address, params=prompts, content=body, timeout=120, trust_env=False)

        try:
            with ThreadPoolExecutor(6) as pool:
                replies = list(pool.map(post, range(10)))
        finally:
            server.should_exit = True
            thread.join()
    assert [reply.status_code for reply in replies] == [200] * 5 + [422, 413] + [200] * 3
    for index in (0, 1, 2, 3, 4, 7, 8, 9):
        assert replies[index].json()["detections"][0]["label"] == ["cat", "tabby cat"][index % 2]


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_wheel_has_its_data_and_leaves_the_name_kernels_alone(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {"export/assets/rpn.safetensors", "export/assets/ranges.json", "runtime/data/background.txt"} <= names
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"runtime", "export", "box_kernels"}
