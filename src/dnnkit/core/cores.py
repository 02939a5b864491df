"""The cores that this process may use, under its affinity and the quotas of its control groups."""

import contextlib
import functools
import os

from dnnkit.core.integers import ceil_div
from dnnkit.core.settings import MOST_THREADS


def available() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, quota())


@functools.cache
def quota(root: str = "/") -> int:
    """The least of those of the process's group and of the groups above it, rounded up to whole cores.

    A container may be told its group's full path and yet see that group at the top, so a missing folder is passed over.
    """
    least = MOST_THREADS
    for top, group, names in _hierarchies(root):
        steps = group.split("/")
        for depth in range(len(steps)):
            folder = os.path.join(root, top, *steps[: depth + 1])
            with contextlib.suppress(ValueError):  # no such files, or "max"
                allowed, period = map(int, " ".join(_read(f"{folder}/{name}") for name in names).split())
                if allowed > 0:
                    least = min(least, ceil_div(allowed, period))
    return least


def _hierarchies(root: str) -> list[tuple[str, str, list[str]]]:
    """For cgroup v2 and then v1: where it is mounted, the process's group in it, and the files of a quota."""
    lines = (line.split(":", 2) for line in _read(os.path.join(root, "proc/self/cgroup")).splitlines())
    groups = {controller: group for _, controllers, group in lines for controller in controllers.split(",")}
    return [
        ("sys/fs/cgroup", groups.get("", ""), ["cpu.max"]),
        ("sys/fs/cgroup/cpu", groups.get("cpu", ""), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ]


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
