"""Rates under their ceilings: a plot for each machine and type, and one for work that only memory bounds.

Positions are percentages, so a plot takes any width while its text and marks keep their size.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.page.markup import Content, Markup, percent, section, tag
from dnnkit.profiler.reports.page.results import Results, weighted_seconds
from dnnkit.profiler.reports.page.scale import LogScale, tick_label
from dnnkit.profiler.rows import Row

CROWD = 300  # points, past which they are drawn small and faint
COPY_STEPS = 12  # across the plot of bandwidth


class Point(NamedTuple):
    row: Row
    x: float
    y: float
    peak: float  # 0 where only memory bounds it
    bandwidth: float


def roofline(results: Results) -> Markup | None:
    groups: dict[tuple[str | None, str | None], list[Point]] = {}
    for row in results.timed:
        if point := _point(row):
            machine = row.run.machine if row.run else spelling.counted(row.threads, "thread") if row.threads else "GPU"
            groups.setdefault((machine, row.compute_dtype if point.peak else None), []).append(point)
    if not groups:
        return None
    several_machines = len({machine for machine, _ in groups}) > 1
    plots = [
        (_compute_plot if points[0].peak else _memory_plot)(results, points, machine if several_machines else None)
        for (machine, _), points in sorted(groups.items(), key=lambda entry: -len(entry[1]))
    ]
    explanation = "The nearer a point is to the line, the less there is to gain."
    if len(results.leaders) > 1:
        explanation += " A larger point takes more of the time."
    if results.has_rivals:
        explanation += " Rings are a layer's slower algorithms."
    if any(row.unit and (row.roofline or 0) > 1 for row in results.timed):
        explanation += " Rates count the plain method's operations, so an algorithm that does fewer can pass the line."
    return section("Roofline", explanation, tag("div.plots", plots), id="roofline")


def _point(row: Row) -> Point | None:
    moved, bandwidth = row.gbytes_per_second, row.peak_gbytes_per_second
    if not moved or not bandwidth:
        return None
    if row.gflops and row.peak_gflops:
        return Point(row, row.gflops / moved, row.gflops, row.peak_gflops, bandwidth)
    return Point(row, row.bytes_moved, moved, 0, bandwidth) if row.bytes_moved else None


def _compute_plot(results: Results, points: list[Point], machine: str | None) -> Markup:
    """A copy is faster the better it fits the caches, so the slope is a band from the slowest to the fastest."""
    first, bandwidths = points[0].row, [point.bandwidth for point in points]
    peak, slowest, quickest = median(point.peak for point in points), min(bandwidths), max(bandwidths)
    x = LogScale([peak / quickest / 2, peak / slowest * 2, *(point.x for point in points)])
    y = LogScale([peak * 1.3, peak / 4, *(point.y for point in points)])

    def roof(bandwidth: float) -> list[tuple[float, float]]:
        return [(x.least, x.least * bandwidth), (peak / bandwidth, peak), (x.most, peak)]

    lines = (
        tag("polygon.band", points=_path([*roof(quickest), *reversed(roof(slowest))], x, y)),
        tag("polyline.roof", points=_path(roof(quickest), x, y)),
    )
    ceilings = f"peak {spelling.figure(peak)} {first.unit}, copy {spelling.span(bandwidths)} GB/s"
    caption = (tag("b", first.compute_dtype), " ", tag("span.quiet", machine and f"{machine}: ", ceilings))
    return _plot(results, points, caption, lines, x, y, "operations per byte", first.unit or "")


def _memory_plot(results: Results, points: list[Point], machine: str | None) -> Markup:
    x = LogScale(point.x for point in points)
    y = LogScale(rate for point in points for rate in (point.y, point.bandwidth * 1.2))
    steps: dict[int, list[Point]] = {}
    for point in sorted(points, key=lambda point: point.x):
        steps.setdefault(int(x(point.x) * COPY_STEPS), []).append(point)
    copies = [(median(point.x for point in step), median(point.bandwidth for point in step)) for step in steps.values()]
    line = tag("polyline.roof", points=_path([(x.least, copies[0][1]), *copies, (x.most, copies[-1][1])], x, y))
    ceiling = f"copy {spelling.span([point.bandwidth for point in points])} GB/s"
    caption = (tag("b", "Bound by memory"), " ", tag("span.quiet", machine and f"{machine}: ", ceiling))
    return _plot(results, points, caption, line, x, y, "bytes moved by a call", "GB/s")


def _plot(
    results: Results,
    points: list[Point],
    caption: Content,
    ceilings: Content,
    x: LogScale,
    y: LogScale,
    x_title: str,
    y_title: str,
) -> Markup:
    picture = tag(
        "svg.crowded" if len(points) > CROWD else "svg",
        _axes(x, y),
        tag("text.title", x_title, x="50%", y="100%", dy=38, text_anchor="middle"),
        tag("text.title", y_title, x=-40, y=-10),
        tag("svg", ceilings, viewBox="0 0 100 100", preserveAspectRatio="none"),
        _marks(results, points, x, y),
        role="img",
        aria_label=f"{y_title} against {x_title}, for {spelling.counted(len(points), 'row')} of the table",
    )
    groups = results.groups(point.row for point in points)
    legend = tag("ul.legend", (tag(f"li.{results.colour(group)}", group) for group in groups))
    return tag("figure", tag("figcaption", caption), tag("div.plot", picture), legend)


def _axes(x: LogScale, y: LogScale) -> Iterator[Markup]:
    for tick in x.ticks():
        across = percent(x(tick))
        yield tag("line", x1=across, x2=across, y2="100%")
        yield tag("text", tick_label(tick), x=across, y="100%", dy=18, text_anchor="middle")
    for tick in y.ticks():
        down = percent(1 - y(tick))
        yield tag("line", y1=down, y2=down, x2="100%")
        yield tag("text", tick_label(tick), x=-8, y=down, dy=4, text_anchor="end")
    yield tag("rect.frame", width="100%", height="100%")


def _marks(results: Results, points: list[Point], x: LogScale, y: LogScale) -> Iterator[Markup]:
    """Rings go under the rest, and small points over large ones, so that each can be reached."""
    longest = max(map(weighted_seconds, results.leaders))
    least, growth = (2, 5) if len(points) > CROWD else (3.5, 6)
    for row, across, up, *_ in sorted(points, key=lambda point: (point.row.best, -weighted_seconds(point.row))):
        radius = least + growth * math.sqrt(weighted_seconds(row) / longest) * row.best
        yield tag(
            f"circle.{results.colour(results.group(row))}" + ".ring" * (not row.best),
            cx=percent(x(across)),
            cy=percent(1 - y(up)),
            r=f"{radius:.1f}",
            data_row=results.number(row),
        )


def _path(corners: Sequence[tuple[float, float]], x: LogScale, y: LogScale) -> str:
    return " ".join(f"{100 * x(across):.2f},{100 - 100 * y(up):.2f}" for across, up in corners)
