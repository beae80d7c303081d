import threading
from itertools import count
from queue import Queue

import pytest

from runtime.media.streaming import overlapped


def test_a_producer_may_wait_for_each_answer(engine, cat_file):
    frames = Queue()
    results = engine.stream(iter(lambda: frames.get(timeout=20), None), "cat")
    for _ in range(3):
        frames.put(cat_file)
        assert next(results).image_size == (451, 300)
    frames.put(None)
    assert list(results) == []


def test_results_come_before_the_sources_error():
    def items():
        yield from range(5)
        raise KeyError("source")

    found = []
    with pytest.raises(KeyError, match="source"):
        found.extend(overlapped(str, items()))
    assert found == list("01234")


def test_leaving_early_stops_the_reading():
    before, numbers = set(threading.enumerate()), count()
    results = overlapped(str, numbers)
    assert next(results) == "0"
    results.close()
    assert next(numbers) <= 3 and set(threading.enumerate()) <= before
