"""Results for people: a table of the algorithms, a table of the race, a summary, and what went wrong."""

from collections.abc import Sequence

from dnnkit.profiler.reports.columns import STATUS_STYLES, figures, microseconds
from dnnkit.profiler.reports.spelling import error, rate, size, span
from dnnkit.profiler.reports.terminal import Column, Terminal
from dnnkit.profiler.rows import WHOLE_MODEL, Row, peer_seconds
from dnnkit.profiler.summary import STEADY, TIE, steadiness, summarise, verdict

VERDICT_STYLES = {"win": "green", "loss": "red", "tie": ""}


class TableReport:
    def __init__(self, heading: Sequence[str]) -> None:
        self._heading, self._terminal = heading, Terminal()
        self._rows: list[Row] = []
        self._layers: list[list[Row]] = []
        self._models: list[Row] = []

    def add(self, rows: list[Row]) -> None:
        if rows and rows[0].primitive == WHOLE_MODEL:
            self._models += rows
        else:
            self._rows += rows
            self._layers.append(rows)

    def finish(self) -> None:
        if not (self._rows or self._models):
            return
        for line in self._heading:
            self._terminal.line(line, "bold")
        if self._rows:
            self._print_ceilings()
            self._print_algorithms()
            self._print_race()
            self._print_summary()
        for row in self._models:
            self._terminal.line()
            self._terminal.line(_whole_model(row), STATUS_STYLES.get(row.status, "bold"))
        self._print_faults([*self._rows, *self._models])

    @property
    def _units(self) -> list[str | None]:
        """Those of the timed rows' operations. Work that only memory bounds has none."""
        return list(dict.fromkeys(row.unit for row in self._rows if row.seconds))

    def _print_ceilings(self) -> None:
        peaks: dict[tuple[str | None, str | None], list[float]] = {}
        for row in self._rows:
            if row.peak_gflops:
                peaks.setdefault((row.compute_dtype, row.unit), []).append(row.peak_gflops)
        if bandwidths := [row.peak_gbytes_per_second for row in self._rows if row.peak_gbytes_per_second]:
            rates = [
                f"{dtype} " * (len(peaks) > 1) + f"{span(each, rate)} {unit}" for (dtype, unit), each in peaks.items()
            ]
            self._terminal.line(f"measured ceilings: {', '.join([*rates, f'copy {span(bandwidths, rate)} GB/s'])}")
        if steadiness(self._rows) < STEADY:
            self._terminal.line("The peak varied from layer to layer: other work is sharing these cores.", "yellow")

    def _print_algorithms(self) -> None:
        rows, units, has_rivals = self._rows, self._units, len(self._rows) > len(self._layers)
        all_timed = all(row.seconds for row in rows)
        on_gpu = any(row.launch_seconds for row in rows)

        def marked(row: Row) -> str:
            return row.algorithm + "*" * (has_rivals and row.best) + "^" * (has_rivals and row.auto)

        self._terminal.line()
        self._terminal.table(
            [
                *self._layer_columns(self._layers),
                Column("algorithm", [marked(row) for row in rows], numeric=False),
                Column("variant", [row.variant or "" for row in rows], numeric=False, spare=4),
                Column("status", ["" if all_timed else row.status for row in rows], numeric=False),
                microseconds("device us" if on_gpu else "median us", (row.seconds for row in rows)),
                figures("+-", "{:.0%}".format, (row.spread for row in rows)),
                microseconds("launch", (row.launch_seconds for row in rows)),
                *(
                    figures(unit, rate, [row.gflops if row.unit == unit else None for row in rows])
                    for unit in units
                    if unit
                ),
                figures("GB/s", rate, (row.gbytes_per_second for row in rows)),
                figures("roof" if any(units) else "of copy", "{:.0%}".format, (row.roofline for row in rows)),
                figures("workspace", size, (row.workspace_bytes if has_rivals else None for row in rows), spare=1),
                figures("error", error, (row.error for row in rows), spare=1 if has_rivals else 3),
            ],
            [STATUS_STYLES.get(row.status, "green" if has_rivals and row.best else "") for row in rows],
        )
        if has_rivals:
            self._terminal.line("* the fastest   ^ the choice of auto", "dim")
        if any(row.unit and row.roofline and row.roofline > 1 + TIE for row in rows):
            self._terminal.line("Rates count the plain method's operations, so doing fewer can pass 100%.", "dim")

    def _print_race(self) -> None:
        rows = [row for row in self._rows if row.best and row.ratio]
        if not rows:
            return
        peers = dict.fromkeys(peer.peer for row in rows for peer in row.peers)
        self._terminal.line()
        self._terminal.table(
            [
                *self._layer_columns([[row] for row in rows]),
                microseconds("dnnkit us", (row.seconds for row in rows)),
                *(microseconds(peer, [peer_seconds(row, peer) for row in rows]) for peer in peers),
                figures("ratio", "{:.2f}x".format, (row.ratio for row in rows)),
                figures("over fbgemm", "{:.2f}x".format, (row.fbgemm_ratio for row in rows)),
                Column("fastest peer", [_fastest_peer(row) for row in rows], numeric=False, spare=1),
            ],
            [VERDICT_STYLES[verdict(row.ratio or 1)] for row in rows],
        )

    def _layer_columns(self, layers: Sequence[Sequence[Row]]) -> list[Column]:
        """A layer with several rows is named on the first."""
        first = [None if index else row for rows in layers for index, row in enumerate(rows)]
        return [
            Column("layer", [row.name if row else "" for row in first], numeric=False),
            Column("shape", [(row and row.shape) or "" for row in first], numeric=False, spare=2),
            Column(
                "n", [str(row.repeats) if row and (len(self._layers) > 1 or row.repeats > 1) else "" for row in first]
            ),
        ]

    def _print_summary(self) -> None:
        units = self._units
        unit = units[0] if len(units) == 1 else None  # operations of different kinds do not add up
        speed = summarise(self._rows, "gflops" if unit else "gbytes_per_second")
        if len(self._layers) < 2 or speed is None:
            return
        self._terminal.line()
        self._terminal.line(
            f"{speed.layers} of {len(self._layers)} layers, weighted by n: {speed.seconds * 1e3:,.3f} ms"
            + f", {rate(speed.total)} {unit or 'GB/s'}" * (len(units) == 1),
            "bold",
        )
        scores = {
            "share of the roofline" if any(units) else "share of copy bandwidth": ("roofline", "{:.0%}"),
            "over the fastest peer": ("ratio", "{:.2f}x"),
            "over fbgemm": ("fbgemm_ratio", "{:.2f}x"),
        }
        found = [
            (label, summary, form)
            for label, (score, form) in scores.items()
            if (summary := summarise(self._rows, score))
        ]
        primitives = dict.fromkeys(row.primitive for row in self._rows)
        for primitive in primitives if len(primitives) > 1 else ():
            if summary := summarise([row for row in self._rows if row.primitive == primitive], "ratio"):
                found.append((f"  {primitive}", summary, "{:.2f}x"))
        self._terminal.table(
            [
                Column("", [label for label, _, _ in found], numeric=False),
                Column("layers", [str(s.layers) if s.layers < speed.layers else "" for _, s, _ in found]),
                Column("total", [form.format(summary.total) for _, summary, form in found]),
                Column("geometric mean", [form.format(summary.geometric_mean) for _, summary, form in found]),
                Column("worst", [form.format(summary.worst) for _, summary, form in found]),
                Column("", [summary.worst_layer for _, summary, _ in found], numeric=False),
            ]
        )

    def _print_faults(self, rows: Sequence[Row]) -> None:
        """The peers' too, since a ratio means less where a peer was not at its best."""
        faults: dict[str, str] = {}
        for row in rows:
            if row.note:
                faults[f"{row.name}: {row.note}"] = "dim"
            if row.reason:
                where = ": ".join(dict.fromkeys(filter(None, (row.source, row.name))))
                what = f"{row.algorithm} {row.status}".lstrip()
                faults[f"{where}: {what}: {row.reason}"] = STATUS_STYLES.get(row.status, "")
            for peer in row.peers:
                if peer.status == "failed":
                    faults[f"{row.name}: {peer.peer} ({peer.variant}) is discarded: {peer.reason}"] = "yellow"
                elif peer.status == "unsupported":
                    faults[f"{peer.peer} ({peer.variant}) declined: {peer.reason}"] = "dim"
        if faults:
            self._terminal.line()
        for fault, style in faults.items():
            self._terminal.line(fault, style)


def _whole_model(row: Row) -> str:
    ours = f"{row.seconds * 1e3:,.3f} ms" if row.seconds else row.status
    times = {peer.peer: peer_seconds(row, peer.peer) for peer in row.peers}
    theirs = "".join(f", {peer} {seconds * 1e3:,.3f} ms" for peer, seconds in times.items() if seconds)
    return f"The whole model: dnnkit {ours}{theirs}" + (f"; {row.ratio:.2f}x the fastest peer" if row.ratio else "")


def _fastest_peer(row: Row) -> str:
    return next(f"{peer.peer} ({peer.variant})" for peer in row.peers if peer.seconds == row.peer_seconds)
