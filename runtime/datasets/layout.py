"""Finds a set's label file and photos, wherever the labelling tool put them."""

from collections.abc import Sequence
from pathlib import Path

from runtime.errors import InputError

DEFAULT_LABELS = "instances.json"
_SAMPLES = 50  # how many of the photos are looked for in each place


def find_label_file(folder: Path, labels: str | Path) -> Path:
    """`labels` in `folder`. If the default name is not there, the only JSON file in it or in its annotations/."""
    if str(labels) != DEFAULT_LABELS or (folder / labels).exists():
        return folder / labels
    found = sorted(path for where in (folder, folder / "annotations") for path in where.glob("[!.]*.json"))
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found)
        raise InputError(f"{folder} has several JSON files ({names}). Name the label file with --labels.")
    return found[0] if found else folder / labels


def find_photos(folder: Path, label_file: Path, names: Sequence[str]) -> list[Path]:
    """The path of each name, all in the one place that holds the most of them."""
    subset = label_file.stem.partition("_")[2]  # instances_default.json labels images/default/
    above = label_file.resolve().parent.parent
    bases = [label_file.parent, folder, *([above] if label_file.resolve().parent.name == "annotations" else [])]
    roots = [base / below for base in bases for below in (f"images/{subset}", "images", subset, "", "data")]
    spellings = [[name.replace("\\", "/") for name in names]]
    bare = [name.rpartition("/")[2] for name in spellings[0]]
    if len(set(bare)) == len(bare):  # some tools write the folders of the machine that they ran on
        spellings.append(bare)
    step = len(names) // _SAMPLES + 1
    places = [(folder / "images", spellings[0]), *((root, each) for each in spellings for root in roots)]
    root, spelling = max(places, key=lambda place: sum((place[0] / name).is_file() for name in place[1][::step]))
    return [root / name for name in spelling]
