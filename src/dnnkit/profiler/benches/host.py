"""Facts about the host. Linux tells most; elsewhere the answers are cautious."""

import os
import platform
import re
import sys
from pathlib import Path


def processor_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def has_amx() -> bool:
    return "amx_int8" in (_field("/proc/cpuinfo", "flags") or "")


def free_bytes() -> int:
    if available := _field("/proc/meminfo", "MemAvailable"):
        free = int(available.removesuffix("kB")) * 1024
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize
    container_limit = _text("/sys/fs/cgroup/memory.max")
    return min(free, int(container_limit)) if container_limit.isdecimal() else free


def cache_bytes() -> int:
    """All the caches of the cores that this process may use, or 0 if they are unknown."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    folders = [folder for core in cores for folder in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*")]
    sizes = {(folder.name, _text(folder / "shared_cpu_list")): _text(folder / "size") for folder in folders}
    return 1024 * sum(int(size.removesuffix("K") or 0) for size in sizes.values())


def _field(path: str, name: str) -> str | None:
    found = re.search(rf"^{name}\s*:\s*(.+)$", _text(path), re.MULTILINE)
    return found[1] if found else None


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
