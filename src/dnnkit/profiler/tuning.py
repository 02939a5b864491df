"""Tuning one layer, and how the cost models' choice compares with the winner."""

import math
import time
from dataclasses import dataclass
from typing import Any, Literal

from dnnkit.core.errors import Unsupported
from dnnkit.dispatch.find import subject_of
from dnnkit.dispatch.tuning import store
from dnnkit.dispatch.tuning.finding import Finding
from dnnkit.dispatch.tuning.search import entry_for, search
from dnnkit.profiler.benches import Bench
from dnnkit.profiler.trial import Trial
from dnnkit.profiler.workload import Layer


@dataclass(kw_only=True)
class Tuned:
    """The fields are those of the JSON output."""

    primitive: str
    problem: str
    name: str
    repeats: int
    status: Literal["passed", "failed", "unsupported"]
    reason: str | None = None
    algorithm: str | None = None  # the winner
    variant: str | None = None
    seconds: float | None = None
    workspace_bytes: int | None = None
    model_algorithm: str | None = None  # what "auto" takes with an empty store
    model_variant: str | None = None
    model_seconds: float | None = None
    model_ratio: float | None = None  # model_seconds / seconds
    search_seconds: float | None = None
    candidates: tuple[dict[str, Any], ...] = ()


def tune(layer: Layer, bench: Bench, algorithm: str, seconds: float | None, *, keep: bool) -> Tuned:
    workload = layer.workload
    arguments = workload.arguments(Trial(workload, bench, layer.arrangement).arrays)
    arguments |= workload.options | workload.parameters
    row = Tuned(
        primitive=workload.primitive_name,
        problem=layer.command_line(),
        name=layer.name,
        repeats=layer.repeats,
        status="passed",
    )
    return tune_call(row, workload.primitive.function, (), arguments | {"algorithm": algorithm}, seconds, keep=keep)


def tune_call(
    row: Tuned,
    function: Any,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    seconds: float | None,
    *,
    keep: bool,
) -> Tuned:
    """It fills in `row`."""
    subject, name = subject_of(function, arguments, keywords)
    start = time.perf_counter()
    try:
        findings = search(subject, name, seconds)
    except Unsupported as refusal:
        row.status, row.reason = "unsupported", str(refusal)
        return row
    row.search_seconds = time.perf_counter() - start

    every = [each for finding in findings for each in finding.variants or [finding]]
    row.candidates = tuple(map(_record, every))
    winner, model = findings[0], next(each for each in every if each.modelled)
    if wrong := [f"{each.algorithm} ({each.variant}) {each.why_not}" for each in every if each.wrong]:
        row.status, row.reason = "failed", "; ".join(wrong)
    elif winner.seconds is None:
        row.status, row.reason = "unsupported", f"{winner.algorithm} {winner.why_not}"
    if winner.seconds is not None:
        row.algorithm, row.variant = winner.algorithm, winner.variant
        row.seconds, row.workspace_bytes = winner.seconds, winner.workspace_bytes
        row.model_algorithm, row.model_variant, row.model_seconds = model.algorithm, model.variant, model.seconds
        row.model_ratio = model.seconds / winner.seconds if model.seconds and winner.seconds else None
        if keep:
            store.add([entry_for(subject, winner)])
            subject.primitive.forget_plans()
    return row


def _record(finding: Finding) -> dict[str, Any]:
    record = {
        name: getattr(finding, name) for name in ("algorithm", "variant", "seconds", "workspace_bytes", "why_not")
    }
    return record | {"estimate": None if finding.estimate == math.inf else finding.estimate}
