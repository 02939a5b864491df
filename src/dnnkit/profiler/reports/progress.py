"""Progress, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from dnnkit.profiler.reports.terminal import Terminal, printable


@contextmanager
def working_on(name: str, done: int, total: int, *, quiet: bool = False) -> Iterator[None]:
    """On a terminal, a bar that is gone before the layer's rows are written. In a log, a line for each layer."""
    if quiet:
        yield
        return
    terminal = Terminal(stderr=True)
    if not terminal.console.is_terminal:
        if total > 1:
            terminal.line(f"[{done + 1}/{total}] {name}")
        yield
        return
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # A thread that redraws would disturb the timings.
    with Progress(*columns, console=terminal.console, auto_refresh=False, transient=True) as progress:
        progress.add_task(printable(name), total=total, completed=done)
        yield
