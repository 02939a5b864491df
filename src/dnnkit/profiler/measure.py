"""Profiling one layer: plan each algorithm, verify every side, and race those that were right."""

import functools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dnnkit.core import settings
from dnnkit.core.errors import Unsupported
from dnnkit.dispatch.algorithm import Problem
from dnnkit.dispatch.plan import plan
from dnnkit.dispatch.verify import Verdict
from dnnkit.profiler.benches import Bench, Call
from dnnkit.profiler.peers import Peer
from dnnkit.profiler.race import race
from dnnkit.profiler.rows import Outcome, PeerRow, Row, Status
from dnnkit.profiler.trial import Contender, Trial
from dnnkit.profiler.workload import Layer, Workload

BREAKDOWN_CALLS = 5


@dataclass(frozen=True, kw_only=True)
class Method:
    """How layers are to be profiled."""

    algorithms: tuple[str, ...] = ("auto",)  # "auto", "all" or names
    peers: tuple[Peer, ...] = ()
    timed: bool = True
    cold: bool = False
    breakdown: bool = False  # for integer_conv on the CPU


def check_algorithms(workload: Workload, algorithms: Sequence[str]) -> None:
    for name in algorithms:
        workload.primitive.algorithm_named(name, "all")


def listed(layer: Layer, algorithms: Sequence[str]) -> Row:
    return _row(layer, ",".join(algorithms), "listed")


def measure(layer: Layer, bench: Bench, method: Method) -> list[Row]:
    trial = Trial(layer.workload, bench, layer.arrangement)
    requested = [layer.workload.primitive.algorithm_named(name, "all") for name in method.algorithms]
    ours = _verify_ours(layer, trial, requested)
    rows = [row for row, _ in ours]
    any_passed = any(row.status == "passed" for row in rows)
    # Empty arrays leave nothing to race, and some peers crash on them.
    rivals = method.peers if any_passed and all(spec.size for spec in layer.workload.specs.values()) else ()
    theirs = [side for peer in rivals for side in _verify_peer(peer, layer.workload, trial, bench)]
    for row in rows:
        row.max_isa = settings.current().max_isa
        row.threads, row.cold, row.peers = bench.threads, method.cold, [peer_row for peer_row, _ in theirs]

    if method.timed and any_passed:
        sides: list[tuple[Outcome, Call | None]] = [*ours, *theirs]
        right = [(outcome, call) for outcome, call in sides if call and outcome.status == "passed"]
        _add_rates(rows, layer.workload.problem, *_time(right, layer.workload, bench, cold=method.cold))
    for row in rows:
        if method.breakdown and row.seconds:
            row.breakdown = _breakdown(layer.workload, trial, row.algorithm)
    return sorted(rows, key=lambda row: row.seconds or math.inf) if "all" in requested else rows


def _verify_ours(layer: Layer, trial: Trial, requested: Sequence[str]) -> list[tuple[Row, Call | None]]:
    workload, primitive = layer.workload, layer.workload.primitive
    arrays = workload.arguments(trial.arrays)
    plan_with = functools.partial(plan, primitive.function, **arrays, **workload.options, **workload.parameters)
    present = [
        algorithm.name for algorithm in primitive.algorithms if algorithm.device == workload.problem.out.device.kind
    ]
    names = dict.fromkeys(name for entry in requested for name in (present if entry == "all" else [entry]))
    start = time.perf_counter()
    try:
        automatic = plan_with(algorithm="auto").algorithm
    except Unsupported:
        automatic = None
    choosing = time.perf_counter() - start

    sides: list[tuple[Row, Call | None]] = []
    for name in names:
        if name == "auto" and automatic in names:
            continue
        try:
            start, planned = time.perf_counter(), plan_with(algorithm=name)
        except Unsupported as refusal:
            row = _row(layer, name, "unsupported")
            row.reason = str(refusal)
            sides.append((row, None))
            continue
        planning = time.perf_counter() - start + choosing * (planned.algorithm == automatic)
        call, others = functools.partial(planned, **arrays), functools.partial(workload.other_results, arrays)
        contender = Contender(planned.variant, call, writes_out=True, others=others)
        row = _row(layer, planned.algorithm, "passed")
        row.auto, row.workspace_bytes = planned.algorithm == automatic, planned.workspace_bytes
        row.plan_seconds = planning
        _record(row, contender, trial.check(contender))
        sides.append((row, contender.call))
    if any(call for _, call in sides):
        return [(row, call) for row, call in sides if call or row.algorithm in requested]
    return sides


def _verify_peer(peer: Peer, workload: Workload, trial: Trial, bench: Bench) -> Iterator[tuple[PeerRow, Call | None]]:
    if peer.stand_in and peer.stand_in(workload) != workload:
        workload = peer.stand_in(workload)
        trial = Trial(workload, bench)
    for configure in peer.configurations:
        row = PeerRow(peer=peer.name, status="unsupported")
        try:
            if (contender := configure(workload, trial.arrays)) is None:
                continue
            _record(row, contender, trial.check(contender))
            if contender.solves and contender.solves.primitive is not workload.primitive:
                row.variant = f"{contender.variant}, as {contender.solves.primitive_name}"
        except Exception as refusal:  # the peers refuse with many types, which share no other base
            row.variant, row.reason = configure.__name__, str(refusal).strip().partition("\n")[0]
            yield row, None
        else:
            yield row, contender.call


def _row(layer: Layer, algorithm: str, status: Status) -> Row:
    workload, problem, dtype = layer.workload, layer.workload.problem, layer.workload.compute_dtype
    m, n, k = workload.matrix_sizes or (None, None, None)
    return Row(
        primitive=workload.primitive_name,
        problem=layer.command_line(),
        name=layer.name,
        repeats=layer.repeats,
        algorithm=algorithm,
        status=status,
        m=m,
        n=n,
        k=k,
        shape=workload.sketch,
        compute_dtype=dtype.name if dtype else None,
        operations=problem.operations if dtype else None,
        bytes_moved=problem.bytes_moved,
    )


def _record(outcome: Outcome, contender: Contender, verdict: Verdict) -> None:
    outcome.status = "failed" if verdict.fault else "passed"
    outcome.variant, outcome.error, outcome.reason = contender.variant, verdict.error, verdict.fault


def _time(
    sides: list[tuple[Outcome, Call]], workload: Workload, bench: Bench, *, cold: bool
) -> tuple[float | None, float]:
    """Fill in the sides' times, and give the peak rate and the bandwidth. The one that bounds them joins the race."""
    dtype, footprint = workload.compute_dtype, None if cold else workload.problem.bytes_moved
    calls, probe = [call for _, call in sides], bench.peak_probe(dtype) if dtype else bench.copy_probe(footprint)
    timings = race([*calls, probe[0]] if probe else calls, bench, cold=cold)
    for (outcome, _), timing in zip(sides, timings):
        timing.enter(outcome)
    # The probe counts by its fastest call: a ceiling that noise has lowered would flatter every side.
    raced = probe[1] / timings[-1].fastest if probe else None
    if dtype is None:
        return None, raced or bench.bandwidth(footprint)
    return raced or bench.peak_flops(dtype), bench.bandwidth(footprint)


def _breakdown(workload: Workload, trial: Trial, algorithm: str) -> dict[str, float]:
    """The median of each phase."""
    from dnnkit.ops.quantized.breakdown import breakdown  # which loads the CPU's generators

    arguments = workload.arguments(trial.arrays) | workload.options | workload.parameters
    calls = [breakdown(**arguments, algorithm=algorithm) for _ in range(BREAKDOWN_CALLS)]
    return {phase: statistics.median(call[phase] for call in calls) for phase in calls[0]}


def _add_rates(rows: list[Row], problem: Problem, peak: float | None, bandwidth: float) -> None:
    least_seconds = max(problem.operations / peak if peak else 0, problem.bytes_moved / bandwidth)
    fastest = min(row.seconds for row in rows if row.seconds)
    for row in rows:
        if row.seconds:
            row.best, row.roofline = row.seconds == fastest, least_seconds / row.seconds
            if peak:
                row.gflops, row.peak_gflops = problem.operations / row.seconds / 1e9, peak / 1e9
            row.gbytes_per_second, row.peak_gbytes_per_second = problem.bytes_moved / row.seconds / 1e9, bandwidth / 1e9
            row.compare_with_peers()
