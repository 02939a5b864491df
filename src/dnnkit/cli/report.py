"""`dnnkit report`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.reports.page import check_writable, write_page
from dnnkit.profiler.reports.terminal import Terminal
from dnnkit.profiler.saved import STANDARD_INPUT, read_rows


def report(
    files: Annotated[
        list[str] | None, Argument(metavar="[RESULTS]...", help="Rows that --json wrote. By default, standard input.")
    ] = None,
    html: Annotated[
        Path | None,
        Option("--html", "--output", "-o", metavar="FILE", help="By default the first file's name, ending in .html."),
    ] = None,
) -> None:
    """Draw a page from saved rows."""
    if not files and sys.stdin.isatty():
        raise InvalidArgument("report needs a file of rows that --json wrote, or such rows on standard input")
    files = list(dict.fromkeys(files or [STANDARD_INPUT]))
    if html:
        check_writable(html)
    rows = [row for file in files for row in read_rows(file)]
    page = html or (Path(files[0]).with_suffix(".html") if _is_file(files[0]) else Path("report.html"))
    if page.exists() and any(page.samefile(file) for file in files if _is_file(file)):
        raise InvalidArgument(f"the page would replace the rows in {page}; name another file with --html")
    write_page(page, rows)
    Terminal(stderr=True).line(f"wrote {page}")


def _is_file(file: str) -> bool:
    """As against a pipe, beside which no page can go."""
    return file != STANDARD_INPUT and Path(file).is_file() and not Path(file).is_relative_to("/dev")
