"""dnnkit against the peers: a summary for each, and each layer's ratio over the fastest."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.page.bars import MOST_BARS, bar, layer_label
from dnnkit.profiler.reports.page.markup import Markup, percent, section, tag
from dnnkit.profiler.reports.page.results import Results
from dnnkit.profiler.rows import Row, peer_seconds
from dnnkit.profiler.summary import TIE, summarise, verdict

BINS_AN_OCTAVE = 6
OCTAVES = 3  # either side of 1 in the histogram, whose end bins take all beyond
EXTREMES = 10  # at each end of a list that is too long


def ratios(results: Results) -> Markup | None:
    raced = sorted((row for row in results.leaders if row.ratio), key=_ratio)
    if not raced:
        return None
    explanation = "A peer's time over dnnkit's, so above 1 dnnkit is faster."
    if len(raced) > 1:
        explanation += f" Bars are over each layer's fastest peer, worst first; grey is within {TIE:.0%}."
    return section(
        "Ratios over peers",
        explanation,
        tag("div.scroll", _summary(raced)),
        _histogram(raced) if len(raced) > MOST_BARS else None,
        tag("ol.bars.diverging", _layers(results, raced)) if len(raced) > 1 else None,
        id="ratios",
    )


def _ratio(row: Row) -> float:
    return row.ratio or 1


def _summary(raced: Sequence[Row]) -> Markup:
    peers = dict.fromkeys(each.peer for row in raced for each in row.peers if each.seconds)
    contests = {peer: [_against(row, peer) for row in raced] for peer in peers}
    if len(peers) != 1:
        contests["the fastest"] = list(raced)
    headings = ("layers", "total", "geometric mean", "worst") if len(raced) > 1 else ("ratio",)
    lines = []
    for peer, rows in contests.items():
        if summary := summarise(rows, "ratio"):
            scores = summary.total, summary.geometric_mean, summary.worst
            cells = [tag(f"td.number.{verdict(score)}", spelling.ratio(score)) for score in scores]
            cells = [tag("td.number", f"{summary.layers:,}"), *cells] if len(raced) > 1 else cells[:1]
            lines.append(tag("tr", tag("td", peer), cells))
    return tag("table.peers", tag("tr", tag("th", "over"), (tag("th.number", each) for each in headings)), lines)


def _against(row: Row, peer: str) -> Row:
    theirs = peer_seconds(row, peer)
    return replace(row, ratio=theirs / row.seconds if theirs and row.seconds else None)


def _layers(results: Results, raced: Sequence[Row]) -> Iterator[Markup]:
    low, high = min(math.log2(_ratio(raced[0])), -0.25), max(math.log2(_ratio(raced[-1])), 0.25)
    hidden = range(EXTREMES, len(raced) - EXTREMES) if len(raced) > MOST_BARS else range(0)
    for index, row in enumerate(raced):
        if index not in hidden:
            ratio = _ratio(row)
            level, end = -low / (high - low), (math.log2(ratio) - low) / (high - low)
            figures = tag("span", spelling.ratio(ratio))
            yield bar(layer_label(results, row), verdict(ratio), level, end, figures, results.number(row))
        elif index == hidden.start:
            least, most = (spelling.ratio(_ratio(raced[each])) for each in (hidden[0], hidden[-1]))
            yield tag("li.rest", f"{spelling.counted(len(hidden), 'layer')} from {least} to {most}")


def _histogram(raced: Sequence[Row]) -> Markup:
    last = OCTAVES * BINS_AN_OCTAVE
    bins: dict[int, Counter[str]] = {step: Counter() for step in range(-last, last + 1)}
    for ratio in map(_ratio, raced):
        bins[min(max(round(math.log2(ratio) * BINS_AN_OCTAVE), -last), last)][verdict(ratio)] += 1
    tallest, columns = max(each.total() for each in bins.values()), []
    for step, counts in bins.items():
        parts = (tag(f"i.{key}", style=f"height:{percent(count / tallest)}") for key, count in counts.items())
        near = f"{'at or beyond' if abs(step) == last else 'near'} {spelling.ratio(2 ** (step / BINS_AN_OCTAVE))}"
        columns.append(tag("div", parts, title=f"{spelling.counted(counts.total(), 'layer')} {near}"))
    labels = [f"1/{2**-octave}" if octave < 0 else f"{2**octave}x" for octave in range(-OCTAVES, OCTAVES + 1)]
    labels[0], labels[-1] = f"≤{labels[0]}", f"≥{labels[-1]}"
    verdicts = sum(bins.values(), Counter[str]())
    words = {"loss": "slower", "tie": "level", "win": "faster"}
    return tag(
        "figure",
        tag("div.histogram", columns, role="img", aria_label="The number of layers at each ratio"),
        tag("div.ticks", (tag("span", label) for label in labels)),
        tag("ul.legend", (tag(f"li.{key}", f"{word} ", tag("b", f"{verdicts[key]:,}")) for key, word in words.items())),
    )
