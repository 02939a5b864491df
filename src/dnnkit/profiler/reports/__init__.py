"""Writing results out."""

from contextlib import ExitStack
from typing import Protocol

from dnnkit.profiler.rows import Row, Run


class Report(Protocol):
    def add(self, rows: list[Row]) -> None:
        """Take one layer's results as soon as they exist."""

    def finish(self) -> None:
        """Called once, even after an interruption."""


class RunReports:
    """The reports of one run, as one. It marks each row that has none with that run."""

    def __init__(self, run: Run, *reports: Report) -> None:
        self._run, self._reports = run, reports

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            row.run = row.run or self._run
        for report in self._reports:
            report.add(rows)

    def finish(self) -> None:
        """One that fails, as into a closed pipe, does not stop the others."""
        with ExitStack() as stack:
            for report in self._reports:
                stack.callback(report.finish)
