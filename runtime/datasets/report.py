"""The page of `ovdet eval --report`. It has no script and loads only the pictures beside it."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

from runtime.datasets.mistakes import FOUND_COLOUR, TRUE_COLOUR, Mistake, false_boxes, misses, worst
from runtime.datasets.per_class import IOU, ClassResult, Judged, table_rows
from runtime.media.writing import mark_text, read_mark, replacing, write_image

_SHOWN = 24  # mistakes of each kind
_KINDS = {"miss": ("Worst misses", misses), "false": ("Worst false boxes", false_boxes)}
_RING = 'r="3.2" fill="none" stroke="currentColor" stroke-width=".7"'
_AXES = (
    '<path d="M0 0H100V100H0ZM50 0V100M0 50H100" fill="none" stroke="#8888" stroke-width=".4"/>'
    '<text x="-5" y="107">0</text><text x="100" y="107">1</text><text x="-6" y="2">1</text>'
    '<text x="50" y="108">recall</text><text transform="translate(-5 50) rotate(-90)">precision</text>'
)
_HEAD = f"""<!doctype html>
<!-- {mark_text("")} -->
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src 'self' file:; style-src 'unsafe-inline'">
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }}
body {{ max-width: 76rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }}
.table {{ overflow-x: auto; margin: 1rem 0 }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .25rem .7rem; border-bottom: 1px solid #8885; text-align: right }}
th:first-child, td:first-child {{ text-align: left }}
.grid {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)); gap: 1.2rem }}
figure {{ margin: 0; min-width: 0 }}
small {{ display: block; opacity: .7 }}
img {{ width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882 }}
svg text {{ font-size: 5px; fill: currentColor; text-anchor: middle }}
.key {{ border: 3px solid; padding: 0 .3rem }}
</style>
"""


def report_files(folder: Path) -> list[Path]:
    """Every file that a report may have."""
    pictures = [f"{kind}-{number}.jpg" for kind in _KINDS for number in range(1, _SHOWN + 1)]
    return [folder / name for name in ("index.html", *pictures)]


def write_report(
    folder: Path,
    title: str,
    figures: Mapping[str, float],
    classes: Sequence[ClassResult],
    judged: Sequence[Judged],
    names: Sequence[str],
    thresholds: np.ndarray,
) -> Path:
    """Write the page and its pictures, and return the page's path."""
    page, *pictures = report_files(folder)
    parts = [
        f"<title>{escape(title)}</title><h1>{escape(title)}</h1>",
        _table([list(figures), [f"{value:g}" for value in figures.values()]]),
        f"<h2>Classes</h2><p>A detection is right if it overlaps a labelled box of its class by an IoU of {IOU}. "
        "The best threshold gives the highest F1 on these photos.</p>",
        _table(table_rows(classes)),
        "<h2>Precision and recall</h2><p>The dot is the threshold in use, and the ring is the best one.</p>",
        _grid([_curve(each) for each in classes if each.boxes]),
    ]
    for kind, (heading, find) in _KINDS.items():
        mistakes = [mistake for each in judged for mistake in find(each, names, thresholds)]
        shown = {folder / f"{kind}-{number}.jpg": each for number, each in enumerate(worst(mistakes, _SHOWN), 1)}
        for path, mistake in shown.items():
            write_image(mistake.drawn(), path)
            pictures.remove(path)
        parts += [
            f"<h2>{heading}</h2><p>{len(shown)} of {len(mistakes):,}. "
            f'<span class="key" style="border-color: {TRUE_COLOUR}">labelled</span> '
            f'<span class="key" style="border-color: {FOUND_COLOUR}">found</span></p>',
            _grid([_card(path, mistake) for path, mistake in shown.items()]),
        ]
    with replacing(page) as file:
        file.write((_HEAD + "\n".join(parts) + "\n</html>\n").encode(errors="replace"))
    for path in pictures:  # of an earlier report that had more mistakes
        if read_mark(path) is not None:
            path.unlink()
    return page


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * (len(rows) - 1)], rows, strict=True)
    ]
    return f'<div class="table"><table>{"".join(lines)}</table></div>'


def _grid(cells: Sequence[str]) -> str:
    return f'<div class="grid">{"".join(cells)}</div>'


def _card(picture: Path, mistake: Mistake) -> str:
    return (
        f'<figure><img src="{picture.name}" alt="{escape(mistake.name)}"><figcaption><b>{escape(mistake.name)}</b>: '
        f"{escape(mistake.cause)}<small>{escape(mistake.photo.name)}</small></figcaption></figure>"
    )


def _curve(result: ClassResult) -> str:
    points = dict.fromkeys(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in result.curve())
    shapes = [f'<polyline points="{" ".join(points)}" fill="none" stroke="#2a7de1" stroke-linejoin="round"/>']
    for threshold, look in ((result.threshold, 'r="1.8" fill="currentColor"'), (result.best_threshold, _RING)):
        if threshold is not None:
            precision, recall, _ = result.at(threshold)
            shapes.append(f'<circle cx="{100 * recall:.1f}" cy="{100 - 100 * precision:.1f}" {look}/>')
    return (
        f"<figure><figcaption><b>{escape(result.name)}</b> AP50 {result.ap50:.1f}</figcaption>"
        f'<svg viewBox="-12 -5 118 118" role="img">{_AXES}{"".join(shapes)}</svg></figure>'
    )
