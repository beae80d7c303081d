"""Start-up, streams, the command line and a long soak."""

import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
from PIL import Image

from benchmarks.soak import soak
from benchmarks.timing import against, race
from export.checkpoints import fetch
from export.options import OWL
from runtime.media.writing import VideoWriter

FRAMES = 80
PIPELINE = """
import sys, transformers
detector = transformers.pipeline("zero-shot-object-detection", sys.argv[1])
print(detector(sys.argv[2], candidate_labels=["a photo of a cup", "a photo of a spoon"]))"""


def ovdet(bundle, backend, preset, *arguments):
    options = ["--bundle", bundle, "--backend", backend, "--preset", preset, "-p", "cup", "-p", "spoon"]
    return [sys.executable, "-m", "runtime", "detect", *options, *arguments]


def test_start_up(bundle, backend, photo, tmp_path, report):
    Image.fromarray(photo).save(tmp_path / "photo.jpg")
    commands = {name: ovdet(bundle, backend, name, tmp_path / "photo.jpg") for name in ("fast", "balanced")}
    commands["transformers"] = [sys.executable, "-c", PIPELINE, fetch(OWL), tmp_path / "photo.jpg"]
    calls = {name: partial(subprocess.check_output, command, text=True) for name, command in commands.items()}
    assert "cup" in calls["fast"]()
    report("From process start to the first result, with warm caches", against(race(calls, 3), "transformers"))


def test_frame_rates(fast, bundle, backend, photo, tmp_path, report):
    frames = [np.roll(photo, 2 * index, 1) for index in range(FRAMES)]
    (tmp_path / "folder").mkdir()
    writer = VideoWriter(tmp_path / "clip.mp4", 25)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"folder/{index}.jpg", quality=90)
        writer.write(frame, index / 25)
    writer.finish(True)
    prompts = ["cup", "spoon"]

    def command(*arguments):
        with subprocess.Popen(
            ovdet(bundle, backend, "fast", "--jsonl", "-", *arguments), stdout=subprocess.PIPE
        ) as run:
            yield from run.stdout

    ways = {
        "detect, frames in memory": lambda: (fast.detect(frame, prompts) for frame in frames),
        "stream, frames in memory": lambda: fast.stream(frames, prompts),
        "stream, JPEG files": lambda: fast.stream((tmp_path / "folder").iterdir(), prompts),
        "CLI, folder": lambda: command(tmp_path / "folder"),
        "CLI, video": lambda: command(tmp_path / "clip.mp4"),
        "CLI, video with --save": lambda: command(tmp_path / "clip.mp4", "--save", tmp_path / "out.mp4"),
    }
    rates = {name: [] for name in ways}
    for _ in range(3):
        for name, way in ways.items():
            stamps = [time.perf_counter() for _ in way()]
            assert len(stamps) == FRAMES
            rates[name].append((FRAMES - 12) / (stamps[-4] - stamps[8]))  # without the start and the end
    rates = {name: float(np.median(each)) for name, each in rates.items()}
    rows = {name: {"frames/s": rate, "share": rate / rates["detect, frames in memory"]} for name, rate in rates.items()}
    report("Sustained frame rate of fast", rows)


@pytest.mark.long
def test_soak(fast, report):
    memory = soak(fast, 10_000)
    warm = memory[len(memory) // 10]
    assert max(memory) < 2 * warm
    figures = {"MiB after 1,000": warm / 2**20, "MiB at the end": memory[-1] / 2**20, "peak / warm": max(memory) / warm}
    report("10,000 mixed calls from 4 threads, each equal to its serial result", {"resident memory": figures})
