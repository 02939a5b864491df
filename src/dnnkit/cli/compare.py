"""`dnnkit compare`."""

import math
from typing import Annotated

from typer import Argument, Option

from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler import saved
from dnnkit.profiler.reports.terminal import Terminal
from dnnkit.profiler.summary import TIE


def compare(
    old: Annotated[str, Argument(metavar="OLD", help="Rows that --json wrote, or - for standard input.")],
    new: Annotated[str, Argument(metavar="NEW", help="Likewise.")],
    floor: Annotated[float, Option(metavar="PERCENT", help="A smaller change is always taken for noise.")] = 100 * TIE,
    fail_on_regression: Annotated[
        bool, Option("--fail-on-regression", help="Exit 1 if anything is slower, newly failing or newly unsupported.")
    ] = False,
    everything: Annotated[bool, Option("--all", help="List what did not change too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Write one JSON object a line, for every pair.")] = False,
) -> int:
    """Show what changed between two files of saved rows, beyond the noise."""
    from dnnkit.profiler import comparison  # so that other commands start without them
    from dnnkit.profiler.reports.cautions import cautions
    from dnnkit.profiler.reports.changes import print_changes, print_origin, print_records

    if not 0 <= floor < math.inf:
        raise InvalidArgument(f"--floor must be a percentage, 0 or more; got {floor}")
    if old == new == saved.STANDARD_INPUT:
        raise InvalidArgument("only one of OLD and NEW can be standard input")
    before, after = saved.read_rows(old), saved.read_rows(new)
    changes = comparison.compare(before, after, floor / 100)
    warnings = list(cautions(changes))
    if not any(change.old and change.new for change in changes):
        disjoint = f"{saved.file_label(old)} and {saved.file_label(new)} have no problem in common"
        if fail_on_regression:  # which must not pass for having compared nothing
            raise InvalidArgument(disjoint)
        warnings.append(f"{disjoint}.")

    if not as_json:
        print_origin(f"old  {saved.file_label(old)}", before)
        print_origin(f"new  {saved.file_label(new)}", after)
    for warning in warnings:
        Terminal(stderr=as_json).line(warning, "yellow")
    if as_json:
        print_records(changes)
    else:
        print_changes(changes, floor / 100, everything=everything)
    return int(fail_on_regression and any(change.kind in comparison.REGRESSIONS for change in changes))
