"""The options of the commands that take layers, and the profiler's loop over them."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from dnnkit.cli import values
from dnnkit.core import checks, settings
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.profiler import peers
from dnnkit.profiler.benches import Bench, open_bench
from dnnkit.profiler.measure import Method, check_algorithms, listed, measure
from dnnkit.profiler.peers import isa
from dnnkit.profiler.reports import Report
from dnnkit.profiler.reports.progress import working_on
from dnnkit.profiler.reports.records import CsvReport, JsonReport
from dnnkit.profiler.reports.tables import ListReport, TableReport
from dnnkit.profiler.reports.terminal import Terminal
from dnnkit.profiler.workload import Layer

run_option = functools.partial(typer.Option, rich_help_panel="Measuring and reporting")
AlgorithmOption = Annotated[str, run_option(metavar="NAMES", help="auto, all, or names with commas.")]
ThreadsOption = Annotated[int | None, run_option(metavar="N", help="CPU threads, for every side.")]


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """Those of every command that takes layers."""

    device: Annotated[str, run_option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu"
    threads: ThreadsOption = None
    batch_size: Annotated[int | None, run_option(metavar="N", help="Replace the batch size.")] = None
    as_json: Annotated[bool, run_option("--json", help="Write one JSON object a line.")] = False

    def __post_init__(self) -> None:
        if self.threads is not None:
            checks.integer("--threads", self.threads, 1, settings.MOST_THREADS)
        if self.batch_size is not None:
            checks.integer("--batch-size", self.batch_size, 1)

    def batched(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.batch_size or shape[0], *shape[1:])

    @property
    def has_peers(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class RunOptions(LayerOptions):
    algorithm: AlgorithmOption = "auto"
    against: Annotated[
        str | None, run_option(metavar="PEERS", help=f"Race peers: all, or some of {', '.join(peers.LIBRARIES)}.")
    ] = None
    cold: Annotated[bool, run_option("--cold", help="Flush the caches before each timed call.")] = False
    no_time: Annotated[bool, run_option("--no-time", help="Only verify.")] = False
    list_only: Annotated[bool, run_option("--list", help="Only parse, and list the problems.")] = False
    as_csv: Annotated[bool, run_option("--csv", help="Write CSV.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.as_json and self.as_csv:
            raise InvalidArgument("--json and --csv both write to standard output; give one of them")
        for name in self.peer_names:
            checks.one_of("each of --against", name, peers.LIBRARIES)

    @property
    def has_peers(self) -> bool:
        return bool(self.against)

    def method(self, rivals: tuple[peers.Peer, ...]) -> Method:
        return Method(algorithms=values.names(self.algorithm), peers=rivals, timed=not self.no_time, cold=self.cold)

    def tables(self, heading: Sequence[str]) -> Report:
        return TableReport(heading)

    @property
    def peer_names(self) -> Sequence[str]:
        """Those that were named, so none for `all`."""
        return () if self.against is None or self.against == "all" else values.names(self.against)


def run(title: str, layers: list[Layer], options: RunOptions) -> int:
    algorithms = values.names(options.algorithm)
    for layer in layers:
        check_algorithms(layer.workload, algorithms)
    listing = [listed(layer, algorithms) for layer in layers]  # which checks every problem before anything is written
    if options.list_only:
        report = _record_report(options) or ListReport()
        for layer, row in zip(layers, listing):
            report.add(layer, [row])
        report.finish()
        return 0

    bench = open_bench(values.device(options.device))
    primitives = dict.fromkeys(layer.workload.primitive_name for layer in layers)
    methods = {primitive: options.method(rivals) for primitive, rivals in _load_peers(options, primitives).items()}
    report = _record_report(options) or options.tables(_heading(title, layers, bench, list(methods.values())))
    failed = False
    try:
        for done, layer in enumerate(layers):
            with working_on(layer.name, done, len(layers)):
                rows = measure(layer, bench, methods[layer.workload.primitive_name])
            report.add(layer, rows)
            failed |= any(row.status == "failed" for row in rows)
    finally:
        report.finish()
    return int(failed)


def _load_peers(options: RunOptions, primitives: Collection[str]) -> dict[str, tuple[peers.Peer, ...]]:
    loaded: dict[str, tuple[peers.Peer, ...]] = dict.fromkeys(primitives, ())
    absences, device = [], values.device(options.device)
    for primitive in primitives:
        for name in peers.having(primitive, device) if options.against == "all" else options.peer_names:
            try:
                loaded[primitive] += (peers.load(name, primitive, device),)
            except Unsupported as absence:
                absences.append(str(absence))
    for line in dict.fromkeys(absences):
        Terminal(stderr=True).line(line, "yellow")
    return loaded


def _record_report(options: RunOptions) -> Report | None:
    return JsonReport() if options.as_json else CsvReport() if options.as_csv else None


def _heading(title: str, layers: list[Layer], bench: Bench, methods: list[Method]) -> list[str]:
    first, method = layers[0].workload, methods[0]
    subject = first.problem.command_line()
    if len(layers) > 1:
        batches = dict.fromkeys(str(layer.workload.batch) for layer in layers)
        subject = f"{title}, {first.compute_dtype or first.problem.out.dtype}, batch {' and '.join(batches)}"
    caches = f", {'cold' if method.cold else 'warm'} caches" if method.timed else ""
    lines = [subject, bench.description + caches]
    if versions := {peer.name: peer.version for each in methods for peer in each.peers}:
        lines.append(f"against {', '.join(map(' '.join, versions.items()))}")
        if first.problem.out.device.kind == "cpu":
            lines += isa.notes(list(versions))
    return lines
