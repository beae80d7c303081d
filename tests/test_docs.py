"""The documents' own code, and the wheel that they tell users to install."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.support.videos import write_video

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/prompts.md"])
def test_the_examples_run(page, bundle, cat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(cat).save("photo.jpg")
    write_video(tmp_path / "clip.mp4", cat[:, :450].copy(), [0, 0.04])
    names = {}
    for block in python_blocks(page):
        exec(block, names)
    assert "cat" in names["found"].labels


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_wheel_has_its_data_and_leaves_the_name_kernels_alone(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assets = {f"export/assets/{each.name}" for each in (ROOT / "export/assets").iterdir()}
    assert {"export/assets/rpn.safetensors", "runtime/bundle/format1.json", *assets} <= names
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"runtime", "export", "box_kernels"}
