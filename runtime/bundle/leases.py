"""Lets a running Engine keep the folders of its parts while a rebuild replaces them in the manifest."""

import shutil
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

PART_RECORD = "part.json"  # written last, so it marks a part's folder as complete


def lease(folders: Iterable[Path]) -> ExitStack:
    """Keep `remove_unless_leased` away from these folders, in any process, until the result is closed."""
    held = ExitStack()
    for folder in folders:
        with suppress(OSError):  # a file system without locks still serves the bundle
            _lock(held.enter_context((folder / PART_RECORD).open("rb")), exclusive=False)
    return held


def remove_unless_leased(folder: Path) -> bool:
    """Delete a part's folder. Returns False, and leaves it whole, if an Engine is using it."""
    if folder.is_symlink():  # what it leads to may serve another bundle
        folder.unlink()
        return True
    try:
        with suppress(FileNotFoundError):
            with (folder / PART_RECORD).open("rb") as record:
                _lock(record, exclusive=True)
            (folder / PART_RECORD).unlink()
    except (BlockingIOError, PermissionError):
        return False
    shutil.rmtree(folder)
    return True


def _lock(file: IO[bytes], *, exclusive: bool) -> None:
    if sys.platform != "win32":  # there, a file that is open cannot be deleted anyway
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
