"""Where the time goes: by layer, or for a lone layer by algorithm and peer."""

from collections.abc import Iterator

from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.page.bars import MOST_BARS, bar, layer_label
from dnnkit.profiler.reports.page.markup import Content, Markup, percent, section, tag
from dnnkit.profiler.reports.page.results import OTHERS, Results, weighted_seconds


def times(results: Results) -> Markup | None:
    if not results.leaders:
        return None
    if len(results.layers) == 1:
        return section("Time by algorithm", "The median call.", tag("ol.bars", _sides(results)), id="times")
    explanation = "Each layer's fastest algorithm, times its repeats."
    return section("Time by layer", explanation, _shares(results), tag("ol.bars", _layers(results)), id="times")


def _layers(results: Results) -> Iterator[Markup]:
    ordered = sorted(results.leaders, key=weighted_seconds, reverse=True)
    total, longest = sum(map(weighted_seconds, ordered)), weighted_seconds(ordered[0])
    for row in ordered[:MOST_BARS]:
        seconds, colour = weighted_seconds(row), results.colour(results.group(row))
        figures = tag("span", spelling.duration(seconds)), tag("span.quiet", spelling.share(seconds / total))
        yield bar(layer_label(results, row), colour, 0, seconds / longest, figures, results.number(row))
    if rest := ordered[MOST_BARS:]:
        seconds = sum(map(weighted_seconds, rest))
        amount = f"{spelling.duration(seconds)}, {spelling.share(seconds / total)} of the time"
        yield tag("li.rest", f"and {spelling.counted(len(rest), 'shorter layer')}: {amount}")


def _shares(results: Results) -> Content:
    """One bar for all the layers, since the list may leave most of them out."""
    seconds = dict.fromkeys(results.groups(results.leaders), 0.0)
    for row in results.leaders:
        seconds[results.group(row)] += weighted_seconds(row)
    parts = [(group, results.colour(group), each / sum(seconds.values())) for group, each in seconds.items()]
    stack = tag("div.stack", (tag(f"i.{colour}", style=f"width:{percent(share)}") for _, colour, share in parts))
    legend = (tag(f"li.{colour}", f"{group} ", tag("b", spelling.share(share))) for group, colour, share in parts)
    return stack if len(parts) > 1 else None, tag("ul.legend", legend)


def _sides(results: Results) -> Iterator[Markup]:
    (leader,) = results.leaders
    sides: list[tuple[float, str, str | None, str, int | None]] = [
        (row.seconds or 0, row.algorithm, row.variant, results.colour(results.group(row)), results.number(row))
        for row in results.timed
    ]
    sides += [(peer.seconds, peer.peer, peer.variant, OTHERS, None) for peer in leader.peers if peer.seconds]
    if leader.seconds and leader.roofline:
        ceiling = "the roofline" if leader.unit else "a copy"
        sides.append((leader.seconds * leader.roofline, ceiling, "for scale", "outline", None))
    longest = max(seconds for seconds, *_ in sides)
    for seconds, name, variant, colour, number in sorted(sides, key=lambda side: side[0]):
        label = name, " ", tag("span.quiet", variant)
        yield bar(label, colour, 0, seconds / longest, tag("span", spelling.duration(seconds)), number)
