"""Plain text and tables that fit the terminal. No text is ever read as markup or as an escape sequence."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

PIPED_WIDTH = 120


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[str]
    numeric: bool = True
    spare: int = 0  # where room is short, the column with the highest goes first; 0 always stays

    @functools.cached_property
    def width(self) -> int:
        return max(cell_len(printable(cell)) for cell in (self.heading, *self.cells))


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class Terminal:
    def __init__(self, *, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, soft_wrap=True)
        if not self.console.is_terminal and "COLUMNS" not in os.environ:
            self.console.width = PIPED_WIDTH

    def line(self, text: str = "", style: str = "") -> None:
        encoding = self.console.encoding
        self.console.print(Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style))

    def table(self, columns: Sequence[Column], styles: Sequence[str] = ()) -> None:
        """A row is always one line, and a cell is never cut: empty and spare columns make way instead."""
        shown = [column for column in columns if any(column.cells)]
        while not self._fits(shown, gap=2) and any(column.spare for column in shown):
            shown.remove(max(shown, key=lambda column: column.spare))
        gap = " " * (2 if self._fits(shown, gap=2) else 1)
        lines = zip(*map(_aligned, shown))
        for cells, style in zip(lines, ("bold", *(styles or [""] * len(columns[0].cells)))):
            self.line(gap.join(cells).rstrip(), style)

    def _fits(self, columns: Sequence[Column], gap: int) -> bool:
        return sum(column.width + gap for column in columns) - gap <= self.console.width


def _aligned(column: Column) -> list[str]:
    width, cells = column.width, [printable(cell) for cell in (column.heading, *column.cells)]
    fills = [" " * (width - cell_len(cell)) for cell in cells]
    return [fill + cell if column.numeric else cell + fill for cell, fill in zip(cells, fills)]
