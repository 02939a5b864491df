"""The tuning store on disk.

A writer locks, reads what is there, adds to it and renames a new file into place. So no entry is lost, and a reader
needs neither a lock nor the right to write. A file that cannot be understood is never written.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from dnnkit.core import forking
from dnnkit.core.errors import InvalidArgument, TuningWarning
from dnnkit.dispatch.tuning import location
from dnnkit.dispatch.tuning.document import Document, Entry, key_of, parse

_writing = forking.new_lock()


def load(path: str) -> Document:
    try:
        return parse(Path(path).read_bytes(), path)
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read: {error.strerror}") from None


def read() -> Document:
    """Raises InvalidArgument if the file cannot be understood."""
    path = location.path()
    return load(path) if os.path.exists(path) else Document()


def current() -> Document:
    """What this process goes by: the file if it is sound, and the winners that could not be added to it."""
    path = location.path()
    try:
        status = os.stat(path)
        document = _read_once(path, status.st_ino, status.st_size, status.st_mtime_ns)
    except OSError:
        document = Document()
    unsaved = location.unsaved.get(path)
    return Document(document.entries | unsaved) if unsaved else document


@functools.lru_cache(maxsize=1)
def _read_once(path: str, *edition: int) -> Document:
    try:
        return load(path)
    except InvalidArgument as fault:
        warnings.warn(f"{fault}. It is left as it is, and the cost models choose", TuningWarning, stacklevel=1)
        return Document()


def add(entries: Iterable[Entry]) -> None:
    """Raises InvalidArgument, and changes nothing, if the file cannot be understood or written."""
    with _locked() as path:
        text, unfinished = read().with_entries(entries).text(), path.with_name(f"{path.name}.new")
        unfinished.unlink(missing_ok=True)  # A writer may have been killed.
        try:
            with unfinished.open("x") as file:
                file.write(text)
                file.flush()
                _share_like(path, file.fileno())
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def keep(entry: Entry) -> None:
    """Add it to the file or, failing that, remember it for as long as this process lasts."""
    path = location.path()
    unsaved = location.unsaved.get(path, {}) | {key_of(entry): entry}
    try:
        add(unsaved.values())
    except InvalidArgument as fault:
        location.unsaved[path] = unsaved
        warnings.warn(f"{fault}. New winners last only as long as this process", TuningWarning, stacklevel=1)
    else:
        location.unsaved.pop(path, None)


def clear() -> Path | None:
    """Remove the store. One that cannot be understood may be worth mending, so it is renamed: this gives its name."""
    location.unsaved.pop(location.path(), None)
    if not os.path.exists(location.path()):
        return None
    with _locked() as path:
        try:
            read()
        except InvalidArgument:
            names = (path.with_name(f"{path.name}.kept{number}") for number in itertools.count(1))
            return path.rename(next(name for name in names if not os.path.lexists(name)))
        path.unlink(missing_ok=True)
        return None


def _share_like(store: Path, descriptor: int) -> None:
    """Whoever may write the store must be able to lock it, and to write its next edition."""
    with contextlib.suppress(FileNotFoundError, PermissionError):  # no store yet, or another user's lock
        os.fchmod(descriptor, store.stat().st_mode & 0o777)


def _open_unless_linked(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


@contextlib.contextmanager
def _locked() -> Iterator[Path]:
    """A link to a shared store stays a link. Unlike `flock`, this lock does not pass to a forked child."""
    path = Path(os.path.realpath(location.path()))
    try:
        # A rename would replace even a file that its owner has protected.
        if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
            raise InvalidArgument(f"{path} is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        with _writing, open(f"{path}.lock", "a", opener=_open_unless_linked) as lock:
            _share_like(path, lock.fileno())
            fcntl.lockf(lock, fcntl.LOCK_EX)
            try:
                yield path
            finally:
                _read_once.cache_clear()
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be written: {error.strerror}") from None
