"""Compiled kernels on disk. It holds machine code, so it trusts only what no other user can write.

It checks every byte, and is disposable: a bad entry is a miss, and a failed write is not an error.
"""

import contextlib
import hashlib
import os
import re
import stat

from dnnkit.core import folders

MOST_ENTRIES = 4096  # of 5 to 50 KB each; the oldest go first

_SUFFIX = ".kernel"
_NAMES = r"([0-9a-f]{64}|tmp\w{8})\.kernel"
_DIGEST_BYTES = 32


def folder() -> str:
    return os.path.join(folders.folder("XDG_CACHE_HOME", ".cache"), "cpu")


def read(description: str) -> bytes | None:
    key, where = _key(description), folder()
    try:
        _check_private(os.stat(where))
        with open(os.path.join(where, key.hex() + _SUFFIX), "rb", opener=_open_plainly) as file:
            _check_private(os.fstat(file.fileno()))
            entry = file.read() or b""
    except OSError:
        return None
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if digest == _digest(key + payload) else None


def write(description: str, payload: bytes) -> None:
    import tempfile  # slow to import, and not needed on a hit

    key, where = _key(description), folder()
    with contextlib.suppress(OSError):
        if not _STAMPS or any(_stamp(os.stat(path)) != stamp for path, stamp in _STAMPS.items()):
            return  # The source is in an archive, or changed under this process, so the key may not tell its version.
        os.makedirs(where, mode=0o700, exist_ok=True)
        _check_private(os.stat(where))
        _make_room()
        handle, unfinished = tempfile.mkstemp(_SUFFIX, dir=where)
        try:
            with open(handle, "wb") as file:
                file.write(_digest(key + payload) + payload)
            os.replace(unfinished, os.path.join(where, key.hex() + _SUFFIX))
        except OSError:
            os.remove(unfinished)


def entries() -> list[os.DirEntry[str]]:
    """Only files with the names that `write` gives, finished or not."""
    try:
        return [entry for entry in os.scandir(folder()) if re.fullmatch(_NAMES, entry.name) and entry.is_file()]
    except OSError:
        return []


def _check_private(status: os.stat_result) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError


def _open_plainly(path: str, flags: int) -> int:
    """Neither following a link nor waiting on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _make_room() -> None:
    if len(os.listdir(folder())) >= MOST_ENTRIES and len(found := entries()) >= MOST_ENTRIES:
        with contextlib.suppress(FileNotFoundError):  # Another process is at it.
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
        for parent, children, names in os.walk(os.path.join(package, layer)):
            children[:] = sorted(set(children) - {"__pycache__", "gpu"})
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(path := os.path.join(parent, name), "rb") as file:
                    stamps[path] = _stamp(os.fstat(file.fileno()))
                    digest.update(file.read())
    return digest.digest(), stamps


_AS_IMPORTED, _STAMPS = _read_generators()
