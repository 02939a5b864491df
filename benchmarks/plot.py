"""Draw the README's plot: each layer's rate on dnnkit and on its fastest peer.

dnnkit profile resnet50 --against all --threads 1 --json > resnet50.jsonl
python benchmarks/plot.py resnet50.jsonl > docs/resnet50.svg
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from dnnkit.profiler.reports import spelling
from dnnkit.profiler.reports.page.markup import Markup, tag
from dnnkit.profiler.rows import Row
from dnnkit.profiler.saved import read_rows
from dnnkit.profiler.summary import summarise

WIDTH, HEIGHT = 760, 260
LEFT, TOP, BOTTOM = 36, 72, 236
GAP = 0.6  # between groups, in layers
PEERS = {"torch": "oneDNN", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}

# Mid-tones on no background, which read on a light page and on a dark one.
OURS, THEIRS, TEXT = "#3b82e8", "#9aa3b0", "#737d8c"


def plot(rows: Sequence[Row]) -> Markup:
    summary, run = summarise(rows, "ratio"), rows[0].run
    peers = ", ".join(dict.fromkeys(PEERS.get(each.peer, each.peer) for row in rows for each in row.peers))
    title = f"{run.title}: in total {spelling.ratio(summary.total)} as fast as each layer's fastest peer"
    return tag(
        "svg",
        tag("title", title),
        tag("text", title, y=15, font_size=15, font_weight=600),
        tag("text", f"Effective GFLOP/s of each distinct layer on {run.machine}", y=36),
        legend(0, OURS, "dnnkit"),
        legend(75, THEIRS, f"fastest of {peers}"),
        chart(rows),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        width=WIDTH,
        font_family="system-ui, sans-serif",
        font_size=13,
        fill=TEXT,
    )


def legend(x: float, colour: str, label: str) -> list[Markup]:
    return [tag("rect", x=x, y=46, width=11, height=11, fill=colour), tag("text", label, x=x + 16, y=56)]


def chart(rows: Sequence[Row]) -> Iterator[Markup]:
    most = max(row.gflops / min(row.ratio, 1) for row in rows)
    power = 10 ** math.floor(math.log10(most / 4))
    step = next(power * each for each in (1, 2, 5, 10) if most <= 4 * power * each)
    scale = (BOTTOM - TOP) / most
    for tick in range(int(most / step) + 1):
        y = round(BOTTOM - tick * step * scale)
        yield tag("path", d=f"M{LEFT} {y}H{WIDTH}", stroke=TEXT, opacity=0.25)
        yield tag("text", f"{tick * step:g}", x=LEFT - 6, y=y + 4, text_anchor="end")

    groups = [(name, list(group)) for name, group in groupby(sorted(rows, key=window), window)]
    pitch = (WIDTH - LEFT) / (len(rows) + GAP * len(groups))
    x = LEFT + pitch * GAP / 2
    for name, group in groups:
        yield tag("text", name, x=round(x + pitch * len(group) / 2), y=BOTTOM + 18, text_anchor="middle")
        for row in group:
            for place, colour, rate in ((0.1, OURS, row.gflops), (0.5, THEIRS, row.gflops / row.ratio)):
                box = {"x": x + place * pitch, "y": BOTTOM - rate * scale, "width": 0.4 * pitch, "height": rate * scale}
                yield tag("rect", **{key: round(value, 1) for key, value in box.items()}, fill=colour)
            x += pitch
        x += pitch * GAP


def window(row: Row) -> str:
    """From a name such as res3a.dense.3x3s2."""
    size, _, stride = row.name.rpartition(".")[2].partition("s")
    return f"3x3, stride {stride}" if size == "3x3" else size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="saved rows of one network")
    if not (raced := [row for row in read_rows(parser.parse_args().file) if row.best and row.ratio and row.gflops]):
        parser.error("no layer was raced; profile with --against")
    print(plot(raced))
