"""Imports a library that only some installs have."""

import importlib
from types import ModuleType

from runtime.errors import BackendError


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendError(f"Cannot import {module} ({error}). It comes with ovdet[{extra}].") from error
