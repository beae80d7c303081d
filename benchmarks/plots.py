"""The plot that docs/benchmarks.md shows."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def plot_sizes(points: Mapping[str, tuple[float, float]], path: Path = Path("runs/sizes.png")) -> Path:
    """`points` holds each canvas size's milliseconds and AP."""
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*points.values(), strict=True), marker="o")
    for size, point in points.items():
        axes.annotate(size, point, (4, -12), textcoords="offset points")
    axes.set(xlabel="milliseconds a call", ylabel="AP", title="fast, by --size")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
    return path
