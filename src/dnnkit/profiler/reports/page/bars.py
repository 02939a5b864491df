"""The lines of a bar chart."""

from dnnkit.profiler.reports.page.markup import Content, Markup, percent, tag
from dnnkit.profiler.reports.page.results import Results
from dnnkit.profiler.rows import Row

MOST_BARS = 30


def bar(label: Content, colour: str, start: float, end: float, figures: Content, number: int | None = None) -> Markup:
    """`start` and `end` are shares of the track, and `number` is that of the row which it stands for."""
    fill = tag(f"i.{colour}", style=f"left:{percent(min(start, end))};width:{percent(abs(end - start))}")
    track = tag("span.track", fill, style=f"--start:{percent(start)}")
    return tag("li", tag("span.label", label), track, tag("span.figures", figures), data_row=number)


def layer_label(results: Results, row: Row) -> Content:
    """Names can repeat, so the shape follows."""
    return row.name, " ", tag("span.quiet", ", ".join(filter(None, (results.setup(row), row.shape))))
