"""A lock for work that a fork must not interrupt: a child would inherit the locks of an import or a compilation."""

import importlib
import os
import threading
from types import ModuleType

guard = threading.RLock()
os.register_at_fork(before=guard.acquire, after_in_parent=guard.release, after_in_child=guard.release)


def import_module(name: str) -> ModuleType:
    """For modules that are loaded on first use."""
    with guard:
        return importlib.import_module(name)
