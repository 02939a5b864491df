"""Profiling one layer: plan each algorithm, verify every side, and race those that were right."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dnnkit.core import checks
from dnnkit.core.dtypes import DType
from dnnkit.core.errors import Unsupported
from dnnkit.dispatch.algorithm import Problem
from dnnkit.dispatch.plan import plan
from dnnkit.ops.layout import pack
from dnnkit.profiler.benches import Bench, Call
from dnnkit.profiler.peers import Peer
from dnnkit.profiler.race import race
from dnnkit.profiler.rows import Outcome, PeerRow, Row, Status, peer_seconds
from dnnkit.profiler.trial import Contender, Trial
from dnnkit.profiler.verify import Verdict
from dnnkit.profiler.workload import Layer, Workload


@dataclass(frozen=True, kw_only=True)
class Method:
    """How layers are to be profiled."""

    algorithms: tuple[str, ...] = ("auto",)  # "auto", "all" or names
    peers: tuple[Peer, ...] = ()
    timed: bool = True
    cold: bool = False


def check_algorithms(workload: Workload, algorithms: Sequence[str]) -> None:
    for name in algorithms:
        checks.one_of("algorithm", name, ("auto", "all", *workload.primitive.algorithm_names))


def listed(layer: Layer, algorithms: Sequence[str]) -> Row:
    return _row(layer, ",".join(algorithms), "listed")


def measure(layer: Layer, bench: Bench, method: Method) -> list[Row]:
    trial = Trial(layer.workload, bench)
    ours = _verify_ours(layer, trial, method.algorithms)
    rows = [row for row, _ in ours]
    any_passed = any(row.status == "passed" for row in rows)
    theirs = [side for peer in method.peers if any_passed for side in _verify_peer(peer, layer.workload, trial, bench)]
    for row in rows:
        row.threads, row.cold, row.peers = bench.threads, method.cold, [peer_row for peer_row, _ in theirs]

    if method.timed and any_passed:
        sides: list[tuple[Outcome, Call | None]] = [*ours, *theirs]
        right = [(outcome, call) for outcome, call in sides if call and outcome.status == "passed"]
        problem = layer.workload.problem
        peak = _time(right, layer.workload.compute_dtype, bench, cold=method.cold)
        _add_rates(rows, problem, peak, bench.bandwidth(None if method.cold else problem.bytes_moved))
    return rows


def _verify_ours(layer: Layer, trial: Trial, requested: Sequence[str]) -> list[tuple[Row, Call | None]]:
    workload, primitive = layer.workload, layer.workload.primitive
    arrays = {name: pack(array) if workload.specs[name].packed else array for name, array in trial.arrays.items()}
    plan_with = functools.partial(plan, primitive.function, **arrays, **workload.options, **workload.parameters)
    present = [
        algorithm.name for algorithm in primitive.algorithms if algorithm.device == workload.problem.out.device.kind
    ]
    names = dict.fromkeys(name for entry in requested for name in (present if entry == "all" else [entry]))
    try:
        automatic = plan_with(algorithm="auto").algorithm
    except Unsupported:
        automatic = None

    sides: list[tuple[Row, Call | None]] = []
    for name in names:
        if name == "auto" and automatic in names:
            continue
        try:
            planned = plan_with(algorithm=name)
        except Unsupported as refusal:
            row = _row(layer, name, "unsupported")
            row.reason = str(refusal)
            sides.append((row, None))
            continue
        contender = Contender(planned.variant, functools.partial(planned, **arrays), writes_out=True)
        row = _row(layer, planned.algorithm, "passed")
        row.auto, row.workspace_bytes = planned.algorithm == automatic, planned.workspace_bytes
        _record(row, contender, trial.check(contender))
        sides.append((row, contender.call))
    if any(call for _, call in sides):
        return [(row, call) for row, call in sides if call or row.algorithm in requested]
    return sides


def _verify_peer(peer: Peer, workload: Workload, trial: Trial, bench: Bench) -> Iterator[tuple[PeerRow, Call | None]]:
    if peer.stand_in:
        workload = peer.stand_in(workload)
        trial = Trial(workload, bench)
    for configure in peer.configurations:
        row = PeerRow(peer=peer.name, status="unsupported")
        try:
            contender = configure(workload, trial.arrays)
            _record(row, contender, trial.check(contender))
        except Exception as refusal:  # the peers refuse with many types, which share no other base
            row.variant, row.reason = configure.__name__, str(refusal).strip().partition("\n")[0]
            yield row, None
        else:
            yield row, contender.call


def _row(layer: Layer, algorithm: str, status: Status) -> Row:
    return Row(
        primitive=layer.workload.primitive_name,
        problem=layer.workload.problem.command_line(),
        name=layer.name,
        repeats=layer.repeats,
        algorithm=algorithm,
        status=status,
    )


def _record(outcome: Outcome, contender: Contender, verdict: Verdict) -> None:
    outcome.status = "failed" if verdict.fault else "passed"
    outcome.variant, outcome.error, outcome.reason = contender.variant, verdict.error, verdict.fault


def _time(sides: list[tuple[Outcome, Call]], dtype: DType, bench: Bench, *, cold: bool) -> float:
    """Fill in the sides' times, and give the device's peak rate while they ran."""
    calls, probe = [call for _, call in sides], bench.peak_probe(dtype)
    timings = race([*calls, probe[0]] if probe else calls, bench, cold=cold)
    for (outcome, _), timing in zip(sides, timings):
        outcome.seconds, outcome.spread, outcome.launch_seconds = timing.seconds, timing.spread, timing.launch_seconds
    # The probe counts by its fastest call: a ceiling that noise has lowered would flatter every side.
    return probe[1] / timings[-1].fastest if probe else bench.peak_flops(dtype)


def _add_rates(rows: list[Row], problem: Problem, peak: float, bandwidth: float) -> None:
    least_seconds = max(problem.operations / peak, problem.bytes_moved / bandwidth)
    fastest = min(row.seconds for row in rows if row.seconds)
    rival = min(((peer.seconds, peer.peer) for peer in rows[0].peers if peer.seconds), default=None)
    for row in rows:
        if row.seconds:
            row.best, row.roofline = row.seconds == fastest, least_seconds / row.seconds
            row.gflops, row.peak_gflops = problem.operations / row.seconds / 1e9, peak / 1e9
            row.gbytes_per_second, row.peak_gbytes_per_second = problem.bytes_moved / row.seconds / 1e9, bandwidth / 1e9
            if rival:
                row.peer_seconds, row.peer = rival
                row.ratio = rival[0] / row.seconds
            if fbgemm_seconds := peer_seconds(row, "fbgemm"):
                row.fbgemm_ratio = fbgemm_seconds / row.seconds
