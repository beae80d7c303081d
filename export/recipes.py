"""A digest of everything that goes into a part, which tells a build whether the part is up to date."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from export.calibrate import shipped_ranges
from export.graphs import GraphBuilder
from export.options import BuildOptions
from export.parts import Source
from export.targets import target_versions
from runtime.bundle import checksum, digest
from runtime.media.images import find_images

# Code is followed through these imports. The runtime's other modules do not shape a graph.
_SHAPING = ("export.", "runtime.bundle.shapes", "runtime.vocabulary.packing", "runtime.pipeline.patches")


def recipe(source: Source, weights: str, options: BuildOptions, calibrated: bool) -> str:
    """`calibrated` says whether --calibration applies to the part."""
    configs = [checksum(file) for file in sorted(source.files[0].glob("*config.json"))]
    ranges: object = shipped_ranges(weights)
    if calibrated and options.calibration:
        ranges = [(each.name, each.stat().st_size) for each in find_images(options.calibration)]
    target = options.target, options.precision, options.batch, target_versions(options.target, options.device)
    code = code_digest(source.exporter.__module__, GraphBuilder.__module__)
    return digest(weights, configs, source.settings, target, ranges, code)


def code_digest(*modules: str) -> str:
    """Changes with the code of these modules and of what they import, but not with comments, docstrings or layout."""
    found: dict[str, str] = {}
    waiting = [each for each in modules if each.startswith(_SHAPING)]
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name], imports = _read(name)
            waiting += imports
    return digest(sorted(found.items()))


@cache
def _read(module: str) -> tuple[str, list[str]]:
    spec = find_spec(module)
    assert spec is not None and spec.origin is not None
    return bare_code(Path(spec.origin).read_text("utf-8"))


def bare_code(text: str) -> tuple[str, list[str]]:
    """Python source without its comments and docstrings, and the modules that it imports and that shape graphs."""
    tree, imports = ast.parse(text), []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(_SHAPING):
            imports.append(str(node.module))
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree), imports
