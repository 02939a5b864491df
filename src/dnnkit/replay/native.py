"""Results in the lines of the tool that each job came from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from dnnkit.profiler.reports.terminal import Terminal
from dnnkit.profiler.rows import Row
from dnnkit.replay.job import Job


class NativeLines:
    def __init__(self) -> None:
        self._terminal = Terminal()
        self._statuses: dict[Callable[[Counter[str]], str] | None, Counter[str]] = defaultdict(Counter)

    def add(self, job: Job, rows: Sequence[Row]) -> None:
        statuses, status = self._statuses[job.closing], status_of(rows)
        is_mute = status == "listed" and not job.closing  # Only benchdnn has a line for that.
        self._print((row.problem for row in rows) if is_mute else job.native(job, rows, statuses.total()))
        statuses[status] += 1

    def finish(self) -> None:
        self._print(closing(statuses) for closing, statuses in self._statuses.items() if closing)

    def _print(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._terminal.line(line)


def winners(rows: Sequence[Row]) -> list[Row]:
    """The row that stands for each primitive: a failure, or else the fastest."""
    ranked = sorted(rows, key=lambda row: (row.status != "failed", row.status != "passed", not row.best))
    return [next(row for row in ranked if row.primitive == name) for name in dict.fromkeys(r.primitive for r in rows)]


def status_of(rows: Sequence[Row]) -> str:
    statuses = {row.status for row in winners(rows)}
    return next(status for status in ("failed", "unsupported", "listed", "passed") if status in statuses)


def kernel_name(row: Row) -> str:
    """Without the commas and spaces at which scripts split a line."""
    return "_".join(f"dnnkit:{row.algorithm}:{row.variant or ''}".replace(",", " ").split())
