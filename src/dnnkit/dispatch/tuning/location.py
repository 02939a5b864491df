"""Where the tuning store lies. This is all that a process loads of it while there is none."""

import os

unsaved: dict[str, list[dict[str, object]]] = {}  # for each store, the winners that it could not take


def path() -> str:
    """Users keep it, so by default it lies among their data and not their caches."""
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.join(os.path.expanduser(os.environ.get("DNNKIT_CACHE_DIR") or f"{data}/dnnkit"), "tuning.json")


def has_choices() -> bool:
    return os.path.exists(where := path()) or where in unsaved
