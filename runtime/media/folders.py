"""Lists the files below a folder."""

import logging
import os
from pathlib import Path


def find_files(folder: Path) -> list[Path]:
    """Every file that is not hidden, sorted. Linked subfolders are followed, and each folder is listed once."""
    root, seen, files = folder.resolve(), set(), list[Path]()
    for parent, folders, names in os.walk(folder, onerror=_report, followlinks=True):
        wanted = []
        for name in sorted(folders):
            path = Path(parent, name)
            real = path.resolve()
            leads_back = path.is_symlink() and (real.is_relative_to(root) or root.is_relative_to(real))
            if not (name.startswith(".") or leads_back or real in seen):
                seen.add(real)
                wanted.append(name)
        folders[:] = wanted
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _report(error: OSError) -> None:
    logging.getLogger("ovdet").warning("Skipping the folder %r: %s.", error.filename, error.strerror)
