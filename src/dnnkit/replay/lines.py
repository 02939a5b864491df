"""Text as numbered lines, read as they are needed."""

import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dnnkit.core.errors import InvalidArgument

Line = tuple[int, str]

LONGEST_LINE = 2**24  # characters


def lines_of_file(path: Path) -> Iterator[Line]:
    try:
        with path.open("rb") as file:
            yield from lines_of_bytes(file)
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read: {error.strerror}") from None


def lines_of_bytes(file: BinaryIO) -> Iterator[Line]:
    text = io.TextIOWrapper(file, "utf-8-sig", errors="replace")
    for number, line in enumerate(iter(functools.partial(text.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise InvalidArgument(f"line {number} is longer than {LONGEST_LINE:,} characters")
        yield number, line


def lines_of_text(text: str) -> Iterator[Line]:
    return lines_of_bytes(io.BytesIO(text.encode(errors="replace")))
