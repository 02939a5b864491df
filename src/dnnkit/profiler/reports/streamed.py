"""A table for long runs, whose rows are printed as they finish."""

from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len

from dnnkit.profiler.reports.columns import STATUS_STYLES
from dnnkit.profiler.reports.spelling import rate
from dnnkit.profiler.reports.tables import TableReport
from dnnkit.profiler.reports.terminal import printable
from dnnkit.profiler.rows import Row

WIDEST_NAME = 40  # A longer one pushes its own row to the right, and no other.

# Each one's width, which is negative for text.
_COLUMNS = {"n": 4, "algorithm": -14, "us": 11, "+-": 4, "GOP/s": 7, "GB/s": 6, "roof": 5}


class StreamedTable(TableReport):
    def __init__(self, heading: Sequence[str], names: Sequence[str], shapes: Sequence[str]) -> None:
        super().__init__(heading)
        self._namesakes = Counter(names)
        self._columns = {
            title: -min(max(cell_len(printable(cell)) for cell in (title, *cells)), WIDEST_NAME)
            for title, cells in (("layer", names), ("shape", shapes))
        } | _COLUMNS

    def add(self, rows: list[Row]) -> None:
        if not self._rows:
            for line in self._heading:
                self._terminal.line(line, "bold")
            self._terminal.line()
            self._print(list(self._columns), "bold")
        super().add(rows)
        for row in rows:
            layer = [row.name, row.shape or "", str(row.repeats)] if row is rows[0] else [""] * 3
            algorithm = row.algorithm + "*" * (len(rows) > 1 and row.best)
            cells = [*layer, algorithm, *_results(row)]
            if self._namesakes[row.name] > 1 and row is rows[0]:
                cells.append(row.original or row.problem)
            self._print(cells, STATUS_STYLES.get(row.status, ""))

    def finish(self) -> None:
        if not self._rows:
            return
        counts = Counter(row.status for row in self._rows)
        self._terminal.line()
        self._terminal.line(", ".join(f"{count:,} {status}" for status, count in counts.most_common()), "bold")
        self._print_ceilings()
        self._print_summary()
        self._print_faults([row for row in self._rows if row.status != "unsupported"])

    def _print(self, cells: Sequence[str], style: str) -> None:
        widths = [*self._columns.values(), 0, 0]
        fills = [" " * (abs(width) - cell_len(printable(cell))) for cell, width in zip(cells, widths)]
        aligned = (cell + fill if width < 0 else fill + cell for cell, fill, width in zip(cells, fills, widths))
        self._terminal.line("  ".join(aligned).rstrip(), style)


def _results(row: Row) -> list[str]:
    if not row.seconds:
        return [f"{row.status}: {row.reason}" if row.reason else row.status]
    rates = ["" if each is None else rate(each) for each in (row.gflops, row.gbytes_per_second)]
    race = f"{row.ratio:.2f}x {row.peer}" if row.ratio else ""
    return [f"{row.seconds * 1e6:,.1f}", f"{row.spread:.0%}", *rates, f"{row.roofline:.0%}", *filter(None, [race])]
