"""Where ovdet keeps what it can make again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """`$OVDET_CACHE`, or the per-user cache."""
    return Path(os.environ.get("OVDET_CACHE") or user_cache_path("ovdet"))


def default_bundle() -> Path:
    return cache_folder() / "bundle"
