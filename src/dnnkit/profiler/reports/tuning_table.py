"""The winners of `dnnkit tune`, beside the cost models' choices."""

from collections.abc import Sequence
from statistics import geometric_mean

from dnnkit.profiler.reports.columns import STATUS_STYLES, figures, microseconds
from dnnkit.profiler.reports.terminal import Column, Terminal
from dnnkit.profiler.summary import TIE
from dnnkit.profiler.tuning import Tuned


def print_winners(rows: Sequence[Tuned], terminal: Terminal) -> None:
    def beaten(row: Tuned) -> bool:
        return (row.model_algorithm, row.model_variant) != (row.algorithm, row.variant)

    terminal.table(
        [
            Column("layer", [row.name for row in rows], numeric=False),
            Column("winner", [row.algorithm or "" for row in rows], numeric=False),
            Column("variant", [row.variant or "" for row in rows], numeric=False, spare=1),
            microseconds("us", (row.seconds for row in rows)),
            Column("untuned", [(row.model_algorithm or "") * beaten(row) for row in rows], numeric=False),
            Column("variant", [(row.model_variant or "") * beaten(row) for row in rows], numeric=False, spare=2),
            microseconds("us", (row.model_seconds for row in rows)),
            figures("ratio", "{:.2f}x".format, (row.model_ratio for row in rows)),
        ],
        [STATUS_STYLES.get(row.status, "green" if (row.model_ratio or 1) > 1 + TIE else "") for row in rows],
    )
    ratios = [(row.model_ratio, row.name) for row in rows if row.model_ratio]
    if len(ratios) > 1:
        mean, (worst, layer) = geometric_mean(ratio for ratio, _ in ratios), max(ratios)
        terminal.line()
        terminal.line(f"untuned over the winner, {len(ratios)} layers: geometric mean {mean:.3f}x", "bold")
        terminal.line(f"at worst {worst:.2f}x, on {layer}")
    for row in rows:
        if row.reason:
            terminal.line(f"{row.name}: {row.status}: {row.reason}", STATUS_STYLES[row.status])
