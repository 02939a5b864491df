"""The options of the commands that take layers, and the profiler's loop over them."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from dnnkit.cli import values
from dnnkit.core import checks, settings
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.profiler import peers
from dnnkit.profiler.arrangement import Arrangement
from dnnkit.profiler.benches import open_bench
from dnnkit.profiler.measure import Method, check_algorithms, listed, measure
from dnnkit.profiler.provenance import describe_run
from dnnkit.profiler.reports import Report, RunReports
from dnnkit.profiler.reports.listing import ListReport
from dnnkit.profiler.reports.page import PageReport, check_writable
from dnnkit.profiler.reports.progress import working_on
from dnnkit.profiler.reports.records import CsvReport, JsonReport
from dnnkit.profiler.reports.tables import TableReport
from dnnkit.profiler.rows import Row, Run
from dnnkit.profiler.workload import Layer

CHECK_FAILED, BAD_INPUT = 1, 2

run_option = functools.partial(typer.Option, rich_help_panel="Measuring and reporting")
AlgorithmOption = Annotated[str, run_option(metavar="NAMES", help="auto, all, or names with commas.")]
ThreadsOption = Annotated[int | None, run_option(metavar="N", help="CPU threads, for every side.")]


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    """Those of every command that takes layers."""

    device: Annotated[str, run_option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu"
    threads: ThreadsOption = None
    batch_size: Annotated[int | None, run_option(metavar="N", help="Replace the batch size.")] = None
    arrays: Annotated[
        str, run_option(metavar="NAME=HOW,..", help="Give arrays another layout or type, or run in place: x=out.")
    ] = ""
    fill: Annotated[str, run_option(metavar="LOW:HIGH", help="Fill the inputs with random integers.")] = ""
    as_json: Annotated[bool, run_option("--json", help="Write one JSON object a line.")] = False

    def __post_init__(self) -> None:
        if self.threads is not None:
            checks.integer("--threads", self.threads, 1, settings.MOST_THREADS)
        if self.batch_size is not None:
            checks.integer("--batch-size", self.batch_size, 1)

    def batched(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.batch_size or shape[0], *shape[1:])

    def arranged(self, layers: list[Layer]) -> list[Layer]:
        changes, fill = values.pairs("--arrays", self.arrays), values.span("--fill", self.fill)
        return [
            replace(layer, arrangement=Arrangement(own.changes + changes, fill or own.fill))
            for layer, own in ((layer, layer.arrangement) for layer in layers)
        ]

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
    html: Annotated[Path | None, run_option(metavar="FILE", help="Also draw the results on a page.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.as_json and self.as_csv:
            raise InvalidArgument("--json and --csv both write to standard output; give one of them")
        for name in self.peer_names:
            checks.one_of("each of --against", name, peers.LIBRARIES)
        if self.html is not None:
            check_writable(self.html)

    @property
    def has_peers(self) -> bool:
        return bool(self.against)

    def method(self, rivals: tuple[peers.Peer, ...]) -> Method:
        return Method(algorithms=values.names(self.algorithm), peers=rivals, timed=not self.no_time, cold=self.cold)

    def tables(self, heading: Sequence[str], layers: Sequence[Layer]) -> Report:
        return TableReport(heading)

    def reports(self, run: Run, for_people: Report) -> Report:
        """All that the options ask for. `for_people` takes standard output unless `--json` or `--csv` does."""
        printed = JsonReport() if self.as_json else CsvReport() if self.as_csv else for_people
        return RunReports(run, *([PageReport(self.html)] if self.html else []), printed)

    @property
    def peer_names(self) -> Sequence[str]:
        """Those that were named, so none for `all`."""
        return () if self.against is None or self.against == "all" else values.names(self.against)


def run(title: str, layers: list[Layer], options: RunOptions, whole: Row | None = None) -> int:
    """`whole` is the result of the model that the layers are from."""
    algorithms = values.names(options.algorithm)
    for layer in layers:
        check_algorithms(layer.workload, algorithms)
    listing = [listed(layer, algorithms) for layer in layers]  # which checks every problem before anything is written
    if options.list_only:
        report = options.reports(describe_run(title, algorithms), ListReport())
        for row in listing:
            report.add([row])
        report.finish()
        return 0

    bench = open_bench(values.device(options.device))
    primitives = dict.fromkeys(layer.workload.primitive_name for layer in layers)
    load = functools.partial(load_peers, options.against, options.device, if_it_has=whole is not None)
    methods = {name: options.method(load(name)) for name in primitives}
    rivals = [peer for method in methods.values() for peer in method.peers]
    subject = whole.problem if whole else _subject(title, layers)
    this_run = describe_run(subject, algorithms, bench, rivals, timed=not options.no_time)
    report = options.reports(this_run, options.tables(heading(this_run, rivals, cold=options.cold), layers))
    failed = bool(whole and whole.status == "failed")
    try:
        if whole:
            report.add([whole])
        for done, layer in enumerate(layers):
            with working_on(layer.name, done, len(layers)):
                rows = measure(layer, bench, methods[layer.workload.primitive_name])
            report.add(rows)
            failed |= any(row.status == "failed" for row in rows)
    finally:
        report.finish()
    return int(failed)


def load_peers(
    against: str | None, device_name: str, primitive: str, *, if_it_has: bool = False
) -> tuple[peers.Peer, ...]:
    """Each that cannot run is left out with a warning, or without one if `if_it_has` and it lacks the primitive."""
    loaded, device = [], values.device(device_name)
    for name in peers.having(primitive, device) if against == "all" else values.names(against) if against else ():
        if if_it_has and name not in peers.having(primitive, device):
            continue
        try:
            loaded.append(peers.load(name, primitive, device))
        except Unsupported as absence:
            warnings.warn(str(absence), stacklevel=1)
    return tuple(loaded)


def _subject(title: str, layers: list[Layer]) -> str:
    first = layers[0].workload
    if len(layers) == 1:
        return layers[0].command_line()
    batches = dict.fromkeys(str(layer.workload.batch) for layer in layers)
    return f"{title}, {first.compute_dtype or first.problem.out.dtype}, batch {' and '.join(batches)}"


def heading(run: Run, rivals: Sequence[peers.Peer], *, cold: bool) -> list[str]:
    """The lines above the tables."""
    caches = f", {'cold' if cold else 'warm'} caches" if run.timed else ""
    against = ", ".join(dict.fromkeys(f"{peer.name} {peer.version}" for peer in rivals))
    return [run.title, f"{run.machine}{caches}", *([f"against {against}"] if rivals else []), *run.notes]
