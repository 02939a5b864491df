"""Profiling a whole ONNX model: verify each side against the primitives' references, and race those that were right."""

import functools
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dnnkit.core import settings
from dnnkit.core.command_lines import changed, listed
from dnnkit.core.dtypes import ARRAY_DTYPES
from dnnkit.core.spec import CPU, Device
from dnnkit.profiler.benches import Bench
from dnnkit.profiler.benches.cpu import CpuBench
from dnnkit.profiler.peers.whole_models import CONFIGURATIONS
from dnnkit.profiler.race import race
from dnnkit.profiler.rows import WHOLE_MODEL, Outcome, PeerRow, Row

if TYPE_CHECKING:
    from dnnkit.onnx import PreparedModel

LAYERS_OF_ERROR = 10  # how many times a primitive's error the outputs may have
CODES_TOLERANCE = 0.1  # A value next to a tie may round to either code, and later layers spread that.


def measure_model(
    path: Path,
    model: "PreparedModel",
    inputs: Mapping[str, np.ndarray],
    device: Device,
    peers: Sequence[str],
    bench: Bench,
    *,
    timed: bool,
    cold: bool,
) -> Row:
    """Its time is that of `run`, from NumPy arrays to NumPy arrays. It is not `best`, so no total of layers has it."""
    program, shapes = model.program_for(inputs), [f"--shape={name}={listed(x.shape)}" for name, x in inputs.items()]
    expected = program.reference(inputs)
    types = {ARRAY_DTYPES[tensor.dtype.name] for step in program.steps for tensor in step.tensors}
    has_codes = any("quantize" in step.function.__name__ for step in program.steps)
    tolerance = max(CODES_TOLERANCE * has_codes, LAYERS_OF_ERROR * max((each.tolerance for each in types), default=0))
    row = Row(
        primitive=WHOLE_MODEL,
        problem=" ".join([shlex.join([str(path), *shapes]), *changed([("device", device, CPU)])]),
        name="whole model",
        repeats=1,
        algorithm="auto",
        status="passed",
        variant=f"{len(program.steps)} calls",
        workspace_bytes=program.arena_bytes,
        threads=bench.threads,
        max_isa=settings.current().max_isa,
        cold=cold,
    )
    sides: list[tuple[Outcome, Callable[[], Any]]] = [(row, functools.partial(model.run, inputs))]
    _judge(row, model.run(inputs), expected, tolerance)
    for peer in peers:
        for variant, configure in CONFIGURATIONS[peer](path, inputs, has_codes):
            row.peers.append(outcome := PeerRow(peer=peer, variant=variant, status="unsupported"))
            try:
                _judge(outcome, (call := configure())(), expected, tolerance)
                sides.append((outcome, call))
            except Exception as refusal:  # the peers refuse with many types, which share no other base
                outcome.reason = str(refusal).strip().rpartition("\n")[2]
    if timed and row.status == "passed":
        _time(row, [side for side in sides if side[0].status == "passed"], bench)
    return row


def _judge(outcome: Outcome, found: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> None:
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        a, b = (np.asarray(each, np.float64).reshape(theirs.shape) for each in (ours, theirs))
        differs = ~((a == b) | (np.isnan(a) & np.isnan(b)))
        errors.append(np.linalg.norm(a[differs] - b[differs]) / (np.linalg.norm(b[np.isfinite(b)]) or 1))
    error = float(np.max(errors))
    outcome.status, outcome.error = "passed" if error <= tolerance else "failed", error if np.isfinite(error) else None
    outcome.reason = None if error <= tolerance else f"the error of {error:.1e} is over the limit of {tolerance:.1e}"


def _time(row: Row, sides: list[tuple[Outcome, Callable[[], Any]]], bench: Bench) -> None:
    """By the host's clock on a GPU too, since `run` waits for its outputs."""
    timings = race([call for _, call in sides], bench if bench.threads else CpuBench(), cold=row.cold)
    for (outcome, _), timing in zip(sides, timings):
        timing.enter(outcome)
    row.compare_with_peers()
