"""Where the tuning store lies. This is all that a process loads of it while there is none."""

import os
from typing import Any

from dnnkit.core.folders import folder

unsaved: dict[str, dict[Any, Any]] = {}  # for each store, the winners that it could not take, by key


def path() -> str:
    """Users keep it, so by default it lies among their data and not their caches."""
    return os.path.join(folder("XDG_DATA_HOME", ".local/share"), "tuning.json")


def has_choices() -> bool:
    return os.path.exists(where := path()) or where in unsaved
