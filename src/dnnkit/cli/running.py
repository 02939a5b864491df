"""What every command that profiles shares: its options, and the loop over its layers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from dnnkit.cli import values
from dnnkit.core import checks, settings
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.profiler import peers
from dnnkit.profiler.benches import Bench, open_bench
from dnnkit.profiler.measure import Method, check_algorithms, listed, measure
from dnnkit.profiler.reports import Report
from dnnkit.profiler.reports.progress import working_on
from dnnkit.profiler.reports.records import CsvReport, JsonReport
from dnnkit.profiler.reports.tables import ListReport, TableReport
from dnnkit.profiler.reports.terminal import Terminal
from dnnkit.profiler.workload import Layer

_option = functools.partial(typer.Option, rich_help_panel="Measuring and reporting")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    algorithm: Annotated[str, _option(metavar="NAMES", help="auto, all, or names with commas.")] = "auto"
    against: Annotated[
        str | None, _option(metavar="PEERS", help=f"Race peers: all, or some of {', '.join(peers.LIBRARIES)}.")
    ] = None
    device: Annotated[str, _option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu"
    threads: Annotated[int | None, _option(metavar="N", help="CPU threads, for every side.")] = None
    batch_size: Annotated[int | None, _option(metavar="N", help="Replace the batch size.")] = None
    cold: Annotated[bool, _option("--cold", help="Flush the caches before each timed call.")] = False
    no_time: Annotated[bool, _option("--no-time", help="Only verify.")] = False
    list_only: Annotated[bool, _option("--list", help="Only parse, and list the problems.")] = False
    as_json: Annotated[bool, _option("--json", help="Write one JSON object a line.")] = False
    as_csv: Annotated[bool, _option("--csv", help="Write CSV.")] = False

    def __post_init__(self) -> None:
        if self.as_json and self.as_csv:
            raise InvalidArgument("--json and --csv both write to standard output; give one of them")
        if self.threads is not None:
            checks.integer("--threads", self.threads, 1, settings.MOST_THREADS)
        if self.batch_size is not None:
            checks.integer("--batch-size", self.batch_size, 1)
        for name in self.peer_names:
            checks.one_of("each of --against", name, peers.LIBRARIES)

    @property
    def peer_names(self) -> Sequence[str]:
        if self.against is None:
            return ()
        return list(peers.LIBRARIES) if self.against == "all" else values.names(self.against)


def profiling_command(make_layers: Callable[..., list[Layer]]) -> Callable[..., int]:
    """Turn `make_layers(options, ...)` into a command that takes its other parameters and those of RunOptions."""

    @functools.wraps(make_layers)
    def command(context: typer.Context, **arguments: Any) -> int:
        options = RunOptions(**{field.name: arguments.pop(field.name) for field in fields(RunOptions)})
        with settings.config(threads=options.threads or settings.current().threads):
            return _run(str(context.info_name), make_layers(options, **arguments), options)

    _, *own = inspect.signature(make_layers).parameters.values()
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [context, *own, *inspect.signature(RunOptions).parameters.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _run(title: str, layers: list[Layer], options: RunOptions) -> int:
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
    method = Method(algorithms=algorithms, peers=_load_peers(options), timed=not options.no_time, cold=options.cold)
    report = _record_report(options) or TableReport(_heading(title, layers, bench, method))
    failed = False
    try:
        for done, layer in enumerate(layers):
            with working_on(layer.name, done, len(layers)):
                rows = measure(layer, bench, method)
            report.add(layer, rows)
            failed |= any(row.status == "failed" for row in rows)
    finally:
        report.finish()
    return int(failed)


def _load_peers(options: RunOptions) -> tuple[peers.Peer, ...]:
    loaded = []
    for name in options.peer_names:
        try:
            loaded.append(peers.load(name, values.device(options.device)))
        except Unsupported as absence:
            Terminal(stderr=True).line(str(absence), "yellow")
    return tuple(loaded)


def _record_report(options: RunOptions) -> Report | None:
    return JsonReport() if options.as_json else CsvReport() if options.as_csv else None


def _heading(title: str, layers: list[Layer], bench: Bench, method: Method) -> list[str]:
    first = layers[0].workload.problem
    subject = first.command_line() if len(layers) == 1 else f"{title}, {first.out.dtype}, batch {first.out.shape[0]}"
    caches = f", {'cold' if method.cold else 'warm'} caches" if method.timed else ""
    rivals = ", ".join(f"{peer.name} {peer.version}" for peer in method.peers)
    return [subject, bench.description + caches, *([f"against {rivals}"] if rivals else [])]
