"""Cheap copies of a bundle, for tests that change one."""

import json

import msgspec
import pytest

from runtime.bundle import Bundle
from runtime.pipeline.presets import Preset


def linked_copy(bundle, parent, edit=lambda manifest: None):
    """A bundle of links to the original's parts, with its own manifest, which `edit` may change."""
    copy, manifest = parent / "copy", json.loads((bundle / "manifest.json").read_text())
    copy.mkdir(parents=True)
    for part in manifest["parts"].values():
        (copy / part["folder"]).symlink_to(bundle / part["folder"])
    edit(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


def with_part(bundle, parent, name, graphs=(), **options):
    """A copy of `bundle` in which the real build has made one part anew, with these options and `graphs`."""
    from export import build
    from export.options import BuildOptions

    copy = Bundle.open(linked_copy(bundle, parent, lambda manifest: manifest["parts"].pop(name, None)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "wanted", lambda *_: ([name], set(graphs)))
        built = build.build(parent / "part", **options)
    (copy.folder / built.part(name).folder).symlink_to(built.folder / built.part(name).folder)
    built.parts.update(copy.parts)
    built.manifest.unbuilt.clear()
    build._describe(built, BuildOptions(), copy.manifest, {})
    Bundle(copy.folder, built.manifest).save()
    return copy.folder


def keep_parts(*names):
    """An `edit` that drops the other parts, and the presets that need one of them."""

    def edit(manifest):
        manifest["parts"] = {name: manifest["parts"][name] for name in names}
        for name, record in list(manifest["presets"].items()):
            if not set(names) >= set(msgspec.convert(record, Preset).parts):
                del manifest["presets"][name]
                manifest["unbuilt"].append(name)

    return edit
