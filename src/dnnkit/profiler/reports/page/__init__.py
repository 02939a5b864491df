"""Results as one HTML file that needs nothing else."""

import os
from collections.abc import Sequence
from pathlib import Path

from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.rows import Row


class PageReport:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: list[Row] = []

    def add(self, rows: list[Row]) -> None:
        self._rows += rows

    def finish(self) -> None:
        write_page(self._path, self._rows)


def check_writable(path: Path) -> None:
    """Refuse now what would fail after the measuring. An old page stays until the new one replaces it."""
    try:
        if not path.exists():
            path.touch()
            path.resolve().unlink()
        elif path.is_dir():
            raise _cannot_write(path, "it is a folder")
        elif not os.access(path, os.W_OK):
            raise _cannot_write(path, "it is read-only")
    except FileNotFoundError:
        raise _cannot_write(path, f"there is no folder {path.parent}") from None
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None


def write_page(path: Path, rows: Sequence[Row]) -> None:
    from dnnkit.profiler.reports.page.document import document  # so that other commands start without it

    text = document(rows)
    try:
        path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None


def _cannot_write(path: Path, cause: str | None) -> InvalidArgument:
    return InvalidArgument(f"cannot write the page to {path}: {cause}")
