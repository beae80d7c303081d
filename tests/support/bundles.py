"""Cheap copies of a bundle, for tests that change one."""

import json

import pytest

from export.build import BuildOptions, build
from runtime.bundle import Bundle


def linked_copy(bundle, parent, edit=lambda manifest: None):
    """A bundle of links to the original's parts, with its own manifest, which `edit` may change."""
    copy, manifest = parent / "copy", json.loads((bundle / "manifest.json").read_text())
    copy.mkdir(parents=True)
    for part in manifest["parts"].values():
        (copy / part["folder"]).symlink_to(bundle / part["folder"])
    edit(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


def with_part(bundle, parent, name, **options):
    """A copy of `bundle` in which the real build has made one part anew, with these options."""
    copy = linked_copy(bundle, parent)
    kept = Bundle.open(copy).parts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("export.build.wanted_parts", lambda _: [name])
        built = build(BuildOptions(out=parent / "part", **options))
    (copy / built.part(name).folder).symlink_to(built.folder / built.part(name).folder)
    Bundle(copy, built.target, kept | built.parts).save()
    return copy


def keep_parts(*names):
    return lambda manifest: manifest.update(parts={name: manifest["parts"][name] for name in names})
