"""What `--list` prints."""

from dnnkit.profiler.reports.terminal import Column, Terminal
from dnnkit.profiler.rows import Row


class ListReport:
    """Layers that were only parsed, each with the arguments that profile it alone."""

    def __init__(self) -> None:
        self._rows: list[Row] = []

    def add(self, rows: list[Row]) -> None:
        self._rows += rows

    def finish(self) -> None:
        Terminal().table(
            [
                Column("layer", [row.name for row in self._rows], numeric=False),
                Column("n", [str(row.repeats) for row in self._rows]),
                Column("problem", [row.problem + _remark(row) for row in self._rows], numeric=False),
            ]
        )


def _remark(row: Row) -> str:
    return f"  # {row.status}: {row.reason}" if row.reason else f"  # {row.note}" if row.note else ""
