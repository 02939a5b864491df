"""Every row, failures first. It is whole without the script, which adds sorting, filtering and paging."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.page.markup import Content, Markup, facts, section, tag
from dnnkit.profiler.reports.page.results import Results, weighted_seconds
from dnnkit.profiler.rows import WHOLE_MODEL, PeerRow, Row
from dnnkit.profiler.summary import verdict


class Column(NamedTuple):
    heading: str
    meaning: str
    value: Callable[[Row], Any]  # what it sorts by; None leaves the cell empty
    spell: Callable[[Any], Content] | None = None  # for a number
    spare: bool = False  # whether a narrow screen leaves it out

    @property
    def classes(self) -> str:
        return ".number" * bool(self.spell) + ".spare" * self.spare


def table(results: Results) -> Markup | None:
    if not results.rows:
        return None
    columns = [each for each in _columns(results) if any(each.value(row) is not None for row in results.rows)]
    headings = [tag("th", tag("button", "layer"), scope="col")] + [
        tag(f"th{each.classes}", tag("button", each.heading, title=each.meaning), scope="col") for each in columns
    ]
    ordered = sorted(results.rows, key=lambda row: row.status != "failed")
    lines = ((_line(results, row, columns), Markup("\n")) for row in ordered)
    return section(
        "Results",
        "Failures come first. A layer's name opens its details, and the command that runs it alone.",
        _controls(results) if len(ordered) > 1 else None,
        tag("div.scroll", tag("table", tag("thead", tag("tr", headings)), tag("tbody", lines)), tabindex=0),
        tag("p.paging", tag("span", id="shown", role="status"), tag("button", "Show more", id="more", hidden="")),
        id="results",
    )


def _columns(results: Results) -> Iterator[Column]:
    repeated = any(row.repeats > 1 for row in results.rows)
    yield Column("status", "Against the reference", lambda row: row.status)
    yield Column("shape", "Its sizes", lambda row: row.shape, spare=True)
    yield Column("setup", "See the machine and method below", results.setup)
    if len({row.compute_dtype for row in results.rows} - {None}) > 1:
        yield Column("type", "That of the arithmetic", lambda row: row.compute_dtype, spare=True)
    yield Column("algorithm", "The fastest of a layer's is in bold", lambda row: row.algorithm)
    if repeated:
        yield Column("n", "The times that it is called", lambda row: row.repeats, "{:,}".format, spare=True)
    yield Column("time", "The median call; on a GPU, device time", lambda row: row.seconds, spelling.duration)
    yield Column("±", "Half the interquartile range", lambda row: row.spread, "{:.0%}".format, spare=True)
    if repeated:
        yield Column("total", "Its time, n times", lambda row: weighted_seconds(row) or None, spelling.duration)
    units = "GOP/s" if any(row.unit == "GOP/s" for row in results.timed) else "GFLOP/s"
    yield Column(units, "By the plain method's operations", lambda row: row.gflops, spelling.figure)
    yield Column("GB/s", "Inputs read and output written once", lambda row: row.gbytes_per_second, spelling.figure)
    yield Column("roof", "Its share of the measured ceiling", lambda row: row.roofline, spelling.share)
    yield Column("ratio", "The fastest peer's time over dnnkit's", lambda row: row.ratio, _ratio)
    if not results.timed:
        yield Column("operations", "By the plain method", lambda row: row.operations, "{:,}".format)
        yield Column("bytes", "Inputs read and output written once", lambda row: row.bytes_moved, spelling.size)
    yield Column("error", "Relative L2, against the reference", lambda row: row.error, spelling.error)


def _controls(results: Results) -> Markup:
    counts = Counter(row.status for row in results.rows)
    options = [tag("option", f"{status} ({count:,})", value=status) for status, count in counts.items()]
    statuses = tag("select", tag("option", "any status", value=""), options, id="status", aria_label="Status")
    search = tag("input", type="search", id="filter", placeholder="Filter by any text", aria_label="Filter")
    return tag("div.controls", search, statuses if len(counts) > 1 else None)


def _line(results: Results, row: Row, columns: list[Column]) -> Markup:
    name = tag(
        "td",
        tag("details", tag("summary", row.name), tag("div.across", facts(_details(row)))),
        *(tag("div.across", tag("p.reason", text)) for text in (row.reason, row.note) if text),
    )
    cells = (_cell(results, row, column) for column in columns)
    return tag("tr", name, cells, id=f"row-{results.number(row)}", data_status=row.status)


def _cell(results: Results, row: Row, column: Column) -> Markup:
    cell, value = f"td{column.classes}", column.value(row)
    if value is None:
        return tag(cell)
    if column.spell:
        return tag(cell, column.spell(value), data_value=f"{value:.6g}")
    if column.heading == "status":
        return tag(cell, tag(f"span.pill.{row.status}", value))
    if column.heading == "algorithm" and results.has_rivals:
        return tag(cell, tag("b", value) if row.best else value, tag("span.quiet", " auto") if row.auto else None)
    return tag(cell, value)


def _details(row: Row) -> Iterator[tuple[str, Content]]:
    if _is_ours(row):
        yield "command", tag("code", f"dnnkit profile {row.problem}")
    else:
        yield "problem", tag("code", row.problem)
    yield "original", tag("code", row.original) if row.original and row.original != row.problem else None
    yield "source", row.source
    yield "variant", row.variant
    yield "workspace", spelling.size(row.workspace_bytes) if row.workspace_bytes else None
    yield "launch", spelling.duration(row.launch_seconds) if row.launch_seconds else None
    yield "phases", ", ".join(f"{phase} {spelling.duration(each)}" for phase, each in (row.breakdown or {}).items())
    for peer in row.peers:
        yield peer.peer, _peer_outcome(peer)


def _is_ours(row: Row) -> bool:
    """A line that could not be translated has the other tool's text for its problem."""
    command, has_flags, _ = row.problem.partition(" --")  # A gradient of a convolution has the forward call's.
    is_command = row.primitive == WHOLE_MODEL or (bool(has_flags) and row.primitive.startswith(command))
    return is_command and row.problem != row.original


def _peer_outcome(peer: PeerRow) -> str:
    outcome = spelling.duration(peer.seconds) if peer.seconds else peer.status
    return ": ".join(filter(None, (peer.variant, outcome, peer.reason)))


def _ratio(ratio: float) -> Markup:
    return tag(f"span.{verdict(ratio)}", spelling.ratio(ratio))
