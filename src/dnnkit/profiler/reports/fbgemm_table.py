"""Results in the columns of FBGEMM's benchmark."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from dnnkit.profiler.reports.columns import STATUS_STYLES, figures
from dnnkit.profiler.reports.tables import TableReport
from dnnkit.profiler.reports.terminal import Column
from dnnkit.profiler.rows import PHASES
from dnnkit.profiler.workload import Layer

FUSED, UNFUSED = "implicit_gemm", "gemm"
TYPES = {FUSED: "FusedIm2Col", UNFUSED: "UnfusedIm2Col"}


class FbgemmTable(TableReport):
    def __init__(self, heading: Sequence[str], layers: Sequence[Layer]) -> None:
        """Its columns spell out sizes that a row only sketches, so it needs the layers too."""
        super().__init__(heading)
        self._workloads = {layer.command_line(): layer.workload for layer in layers}

    def _print_algorithms(self) -> None:
        rows = self._rows
        shapes = [_shape_cells(self._workloads[row.problem].problem) for row in rows]
        spare = {"pad": 4, "KW": 3, "IW": 2}  # which the others imply
        self._terminal.line()
        self._terminal.table(
            [
                *(Column(name, [str(each[name]) for each in shapes], spare=spare.get(name, 0)) for name in shapes[0]),
                Column("Type", [TYPES.get(row.algorithm, row.algorithm) for row in rows], numeric=False),
                *(Column(name.upper(), [str(getattr(row, name)) for row in rows]) for name in "mnk"),
                Column("status", ["" if row.seconds else row.status for row in rows], numeric=False),
                *(
                    figures(phase.title(), _milliseconds, [(row.breakdown or {}).get(phase) for row in rows])
                    for phase in PHASES
                ),
                figures("Total ms", _milliseconds, (row.seconds for row in rows)),
                figures("GOPS", "{:.2f}".format, (row.gflops for row in rows)),
            ],
            [STATUS_STYLES.get(row.status, "") for row in rows],
        )
        if any(row.breakdown for row in rows):
            note = "The parts are ms of warm calls on one thread, with clocks inside, and need not add up to the total."
            self._terminal.line(note, "dim")

    def _print_summary(self) -> None:
        gains: dict[str, list[float]] = {}
        for problem, workload in self._workloads.items():
            seconds = {row.algorithm: row.seconds for row in self._rows if row.problem == problem and row.seconds}
            if FUSED in seconds and UNFUSED in seconds:
                label = f"{workload.options['accumulate']}, batch {workload.problem.out.shape[0]}"
                gains.setdefault(label, []).append(seconds[UNFUSED] / seconds[FUSED])
        if gains:
            self._terminal.line()
        for label, each in gains.items():
            self._terminal.line(f"{label}: fused is {geometric_mean(each):.2f}x unfused, by the geometric mean", "bold")


def _shape_cells(problem: Any) -> dict[str, Any]:
    height, width = problem.axes
    return {
        "acc": problem.accumulate,
        "MB": problem.batch,
        "IC": problem.in_channels,
        "OC": problem.out_channels,
        "IH": height.size,
        "IW": width.size,
        "G": problem.groups,
        "KH": height.window,
        "KW": width.window,
        "stride": height.stride,
        "pad": height.before,
    }


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"
