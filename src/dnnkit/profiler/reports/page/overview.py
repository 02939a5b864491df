"""The top of the page: what ran, the headline figures, and what went wrong."""

from collections import Counter
from collections.abc import Iterator

from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.page.markup import Content, Markup, section, tag
from dnnkit.profiler.reports.page.results import Results, weighted_seconds
from dnnkit.profiler.rows import Row
from dnnkit.profiler.summary import summarise

MOST_FAULTS = 5


def title(results: Results) -> str:
    titles = [row.run.title for row in results.rows if row.run and row.run.title]
    return spelling.few(titles or [row.primitive for row in results.rows], separator="; ") or "No results"


def header(results: Results) -> Markup:
    runs = [row.run for row in results.rows if row.run]
    machines = spelling.few([run.machine for run in runs if run.machine], separator="; ")
    days = spelling.few(sorted(run.date[:10] for run in runs))
    return tag(
        "header",
        tag("p.brand", "dnnkit report"),
        tag("h1", title(results)),
        tag("p.explanation", " · ".join(filter(None, (machines, days)))),
        tag("div.tiles", _tiles(results)) if results.rows else tag("p", "The run ended before any row was finished."),
    )


def faults(results: Results) -> Iterator[Markup]:
    failed, declined = ([row for row in results.rows if row.status == status] for status in ("failed", "unsupported"))
    if failed:
        lines = [_fault(results, row, f"{_where(row)}, {row.algorithm}") for row in failed[:MOST_FAULTS]]
        yield section("Failed", None, tag("ul", lines, _rest(len(failed), "row")), id="failed")
    if declined:
        reasons = Counter(row.reason for row in declined)
        first = {row.reason: row for row in reversed(declined)}
        lines = [
            _fault(results, first[reason], _where(first[reason]) if count == 1 else spelling.counted(count, "row"))
            for reason, count in reasons.most_common(MOST_FAULTS)
        ]
        yield section("Unsupported", None, tag("ul", lines, _rest(len(reasons), "reason")), id="unsupported")


def _where(row: Row) -> str:
    return f"{row.name} ({row.source})" if row.source and row.source != row.name else row.name


def _fault(results: Results, row: Row, subject: str) -> Markup:
    return tag("li", tag("a", subject, href=f"#row-{results.number(row)}"), ": ", row.reason)


def _rest(count: int, noun: str) -> Content:
    more = spelling.counted(count - MOST_FAULTS, f"more {noun}")
    return tag("li.quiet", f"and {more}, in the table") if count > MOST_FAULTS else None


def _tiles(results: Results) -> Iterator[Markup]:
    yield _verdict(results)
    for row in results.models:
        if row.seconds:
            lead = f"{spelling.ratio(row.ratio)} {row.peer}, the fastest peer" if row.ratio else row.variant
            yield _tile("The whole model", spelling.duration(row.seconds), lead)
    if not results.leaders:
        if errors := [
            (row.error, row.name) for row in results.rows if row.status == "passed" and row.error is not None
        ]:
            yield _tile("Largest error that passed", f"{max(errors)[0]:.1e}", max(errors)[1])
        return
    seconds, is_suite = sum(map(weighted_seconds, results.leaders)), len(results.layers) > 1
    calls = spelling.counted(sum(row.repeats for row in results.leaders), "call")
    detail = f"{calls} of {spelling.counted(len(results.leaders), 'layer')}" if is_suite else calls
    yield _tile(
        "Time", spelling.duration(seconds), detail if is_suite else f"{detail}, by {results.leaders[0].algorithm}"
    )

    units = list({row.unit for row in results.leaders})
    if len(units) == 1 and (speed := summarise(results.leaders, "gflops" if units[0] else "gbytes_per_second")):
        counting = "by the plain method" if units[0] else "inputs read and output written"
        yield _tile("Rate", (spelling.figure(speed.total), tag("small", f" {units[0] or 'GB/s'}")), counting)
    for label, score, spell in (
        ("Share of the roofline" if any(units) else "Share of copy bandwidth", "roofline", spelling.share),
        ("Over the fastest peer", "ratio", spelling.ratio),
    ):
        if summary := summarise(results.leaders, score):
            spread = f"geometric mean {spell(summary.geometric_mean)}, worst {spell(summary.worst)}"
            alone = results.leaders[0].peer if score == "ratio" else "of the measured ceiling"
            yield _tile(label, spell(summary.total), spread if is_suite else alone)


def _verdict(results: Results) -> Markup:
    counts: Counter[str] = Counter(row.status for row in results.rows)
    status = next(status for status in ("failed", "passed", "listed", "unsupported") if counts[status])
    others = ", ".join(f"{count:,} {other}" for other, count in counts.items() if other != status)
    whole = "nothing was run" if status == "listed" else "against the reference" if status == "passed" else None
    return _tile("Checks", f"{counts[status]:,} {status}", others or whole, status)


def _tile(label: str, value: Content, detail: str | None, status: str = "") -> Markup:
    return tag("div.tile", tag("span", label), tag(f"strong.{status}", value), tag("span", detail))
