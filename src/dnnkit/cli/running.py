"""The profiler's loop over some layers, from loading their peers to the exit status."""

import functools
import warnings
from collections.abc import Sequence

from dnnkit.cli import values
from dnnkit.cli.options import RunOptions
from dnnkit.core.errors import Unsupported
from dnnkit.profiler import peers
from dnnkit.profiler.benches import open_bench
from dnnkit.profiler.measure import check_algorithms, listed, measure
from dnnkit.profiler.provenance import describe_run
from dnnkit.profiler.reports.listing import ListReport
from dnnkit.profiler.reports.progress import working_on
from dnnkit.profiler.rows import Row, Run
from dnnkit.profiler.workload import Layer

CHECK_FAILED, BAD_INPUT = 1, 2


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
    return CHECK_FAILED * failed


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
