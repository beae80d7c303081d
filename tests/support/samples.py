"""The stored tiny bundles: how they are packed, and the calls whose answers are stored with them.

A released sample holds the answers to these calls, so add new ones and never change one.
"""

import json
import tarfile
from pathlib import Path

from skimage import data

from runtime import Example

STORED = Path(__file__).parents[1] / "stored"
PAPERS = ("duce", "cooperative")
_NAMES = ["cat", "sofa", "person", "toothbrush", "red kettle", "animal", "brass drum", "space helmet", "saucer", "flag"]


def unpack(version, folder):
    with tarfile.open(STORED / f"bundle-{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def pack(folder, version):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(STORED / f"bundle-{version}.tar.xz", "w:xz") as archive:
        for each in sorted(folder.glob("[!.]*")):
            archive.add(each, each.name, filter=anonymous)


def by_example():
    return {"cat": ["cat", "kitten"], "mine": Example(data.coffee(), (170, 15, 412, 310)), "drum": "drum"}


def answers(engine):
    """What the engine finds in each call, as plain lists."""
    wide, tall = data.coffee(), data.astronaut()[:, 60:420]
    calls = {
        "landscape": (wide, _NAMES, {}),
        "portrait": (tall, _NAMES[4:], {}),
        "synonyms": (wide, {"seat": ["couch", "bench seat"], "pot": ["kettle", "teapot"], "cup": "cup"}, {}),
        "no prompts": (tall, None, {}),
        "masks": (wide, _NAMES[:5], {"masks": True}),
    }
    if engine.preset.name not in PAPERS:
        calls["example"] = tall, by_example(), {}
    return {
        name: listed(engine.detect(photo, prompts, 0, 12, **options))
        for name, (photo, prompts, options) in calls.items()
    }


def listed(found):
    rows = {"boxes": found.boxes.astype(float).round(2), "scores": found.scores.astype(float).round(5)}
    areas = [] if found.masks is None else [int(mask.sum()) for mask in found.masks]
    return {name: each.tolist() for name, each in rows.items()} | {"labels": found.labels, "areas": areas}


def stored_answers(folder):
    """Preset -> call -> what the code that wrote the sample found."""
    return json.loads((folder / "answers.json").read_text())
