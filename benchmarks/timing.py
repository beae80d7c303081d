"""Times rivals side by side, since a machine's speed drifts."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MEDIAN = "median ms"


def race(calls: Mapping[str, Callable[[], Any]], rounds: int = 5, seconds: float = 0.5) -> dict[str, dict[str, float]]:
    """After a warm-up, each call takes `rounds` turns, and repeats in a turn for at least `seconds`."""
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.2)  # lets the last library's threads stop spinning
            turn_ends = (now := time.perf_counter()) + seconds
            while now < turn_ends:
                call()
                times[name].append(-now + (now := time.perf_counter()))
    return {
        name: {MEDIAN: 1e3 * float(np.median(each)), "p95 ms": 1e3 * float(np.percentile(each, 95))}
        for name, each in times.items()
    }


def against(rows: dict[str, dict[str, float]], rival: str, *names: str) -> dict[str, dict[str, float]]:
    """Add a column that says how many times faster than `rival` the named rows, or all the others, are."""
    for name in names or rows.keys() - {rival}:
        rows[name][f"x {rival}"] = rows[rival][MEDIAN] / rows[name][MEDIAN]
    return rows
