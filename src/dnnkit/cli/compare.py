"""`dnnkit compare`."""

from typing import Annotated

from typer import Argument

from dnnkit.profiler.reports.terminal import Terminal
from dnnkit.profiler.saved import read_rows


def compare(
    old: Annotated[str, Argument(metavar="OLD", help="Rows that --json wrote.")],
    new: Annotated[str, Argument(metavar="NEW", help="Likewise.")],
) -> None:
    """Show what changed between two files of saved rows."""
    before, after = ({row.problem: row.seconds for row in read_rows(file) if row.best} for file in (old, new))
    for problem, seconds in after.items():
        if seconds and (earlier := before.get(problem)):
            Terminal().line(f"{seconds / earlier - 1:+6.0%}  {problem}")
