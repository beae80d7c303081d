"""`ovdet serve` over loopback: its frame rate beside `stream`'s, and how it stands ten times the load."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.serve.serving import command

CLIENTS, FRAMES, ROUNDS, OVERLOAD_SECONDS = 8, 48, 5, 15
PROMPTS = ["cup", "spoon"]


@pytest.fixture(scope="module")
def service(bundle, backend):
    with command("--bundle", bundle, "--backend", backend, "--preset", "fast") as (process, address):
        yield psutil.Process(process.pid), address.removeprefix("http://")


@pytest.fixture(scope="module")
def frames(photo):
    files = [io.BytesIO() for _ in range(FRAMES)]
    for index, file in enumerate(files):
        Image.fromarray(np.roll(photo, 2 * index, 1)).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


def post(address, frame):
    """The status, the answer and the seconds that it took. The standard library's client takes the least CPU time."""
    start = time.perf_counter()
    with closing(HTTPConnection(address, timeout=120)) as connection:
        connection.request("POST", "/detect?" + "&".join(f"prompt={each}" for each in PROMPTS), frame)
        response = connection.getresponse()
        return response.status, json.loads(response.read()), time.perf_counter() - start


def served(address, frames):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return [answer for _, answer, _ in pool.map(lambda frame: post(address, frame), frames)]


def test_served_frame_rate(service, fast, frames, report):
    ways = {
        "stream": lambda: [found.to_dict() for found in fast.stream(frames, PROMPTS)],
        f"serve, {CLIENTS} clients": lambda: served(service[1], frames),
    }
    expected, rates = ways["stream"](), {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            start = time.perf_counter()
            answers = way()
            rates[name].append(FRAMES / (time.perf_counter() - start))
            assert answers == expected
    shares = {name: float(np.median(np.divide(each, rates["stream"]))) for name, each in rates.items()}
    rows = {name: {"frames/s": float(np.median(rates[name])), "share": shares[name]} for name in ways}
    report("Frame rate of fast on 640x480 JPEGs", rows)
    assert min(shares.values()) >= 0.9


def test_overload(service, fast, frames, report):
    process, address = service
    expected = [fast.detect(frame, PROMPTS).to_dict() for frame in frames]
    assert any(each["detections"] for each in expected)
    assert served(address, frames * 2) == expected * 2
    memory, end = [process.memory_info().rss], time.monotonic() + OVERLOAD_SECONDS

    def client(index):
        """Asks again at once after an answer, and 0.2 s after a 503, which is sooner than it is told to."""
        outcomes = []
        while time.monotonic() < end:
            status, answer, seconds = post(address, frames[index := (index + 1) % FRAMES])
            assert status == 503 or (status, answer) == (200, expected[index])
            outcomes.append((status, seconds))
            time.sleep(0.2 * (status == 503))
        return outcomes

    with ThreadPoolExecutor(10 * CLIENTS) as pool:
        clients = [pool.submit(client, index) for index in range(10 * CLIENTS)]
        while not all(each.done() for each in clients):
            memory.append(process.memory_info().rss)
            time.sleep(0.1)
    outcomes, rows = np.array([outcome for each in clients for outcome in each.result()]), {}
    for status in (200, 503):
        if len(ms := 1e3 * outcomes[outcomes[:, 0] == status, 1]):
            rows[str(status)] = {"requests": len(ms), "median ms": np.median(ms), "p95 ms": np.percentile(ms, 95)}
    rows["memory"] = {f"MiB with {CLIENTS} clients": memory[0] / 2**20, "peak / that": max(memory) / memory[0]}
    report(f"{10 * CLIENTS} clients for {OVERLOAD_SECONDS} s, each answer equal to detect's", rows)
    assert max(memory) <= 1.05 * memory[0]
