"""Compiled kernels on disk. It holds machine code, so it trusts only its own user's files, and checks every byte.

It is disposable: a bad entry is a miss, and a failed write is not an error.
"""

import contextlib
import hashlib
import os
import re
import stat

MOST_ENTRIES = 4096  # of 5 to 50 KB each; the oldest go first

_SUFFIX = ".kernel"
_NAMES = r"([0-9a-f]{64}|tmp\w{8})\.kernel"
_DIGEST_BYTES = 32


def folder() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.join(os.path.expanduser(os.environ.get("DNNKIT_CACHE_DIR") or f"{caches}/dnnkit"), "cpu")


def read(description: str) -> bytes | None:
    key = _key(description)
    try:
        with open(os.path.join(folder(), key.hex() + _SUFFIX), "rb") as file:
            status, entry = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    private = status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if private and digest == _digest(key + payload) else None


def write(description: str, payload: bytes) -> None:
    import tempfile  # slow to import, and not needed on a hit

    key, where = _key(description), folder()
    with contextlib.suppress(OSError):
        if any(_stamp(os.stat(path)) != stamp for path, stamp in _STAMPS.items()):
            return  # the source changed under this process, so its code may be of either version
        os.makedirs(where, mode=0o700, exist_ok=True)
        handle, unfinished = tempfile.mkstemp(_SUFFIX, dir=where)
        with open(handle, "wb") as file:
            file.write(_digest(key + payload) + payload)
        os.replace(unfinished, os.path.join(where, key.hex() + _SUFFIX))
        _trim()


def entries() -> list[os.DirEntry[str]]:
    """Only files with the names that `write` gives, finished or not."""
    try:
        return [entry for entry in os.scandir(folder()) if re.fullmatch(_NAMES, entry.name) and entry.is_file()]
    except OSError:
        return []


def _trim() -> None:
    if len(os.listdir(folder())) > MOST_ENTRIES and len(found := entries()) > MOST_ENTRIES:
        found.sort(key=lambda entry: entry.stat().st_mtime)
        for entry in found[: len(found) - MOST_ENTRIES * 3 // 4]:
            os.remove(entry)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _key(description: str) -> bytes:
    return _digest(_AS_IMPORTED + description.encode())


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_size


def _read_generators() -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The digest of the source that generates kernels, so that no upgrade or edit meets stale code, and its stamps."""
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    digest, stamps = hashlib.sha256(), {}
    for layer in ("core", "backends", "ops"):
        for parent, folders, names in os.walk(os.path.join(package, layer)):
            folders[:] = sorted(set(folders) - {"__pycache__", "gpu"})
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(path := os.path.join(parent, name), "rb") as file:
                    stamps[path] = _stamp(os.fstat(file.fileno()))
                    digest.update(file.read())
    return digest.digest(), stamps


_AS_IMPORTED, _STAMPS = _read_generators()
