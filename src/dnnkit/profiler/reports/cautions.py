"""Why the times in two files may not be comparable."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

from dnnkit.profiler.comparison import Change
from dnnkit.profiler.reports import spelling
from dnnkit.profiler.rows import Row, Run
from dnnkit.profiler.summary import TIE

# What can move a time though no kernel changed. None is a row that does not say.
CONDITIONS: dict[str, Callable[[Row], object]] = {
    "machines": lambda row: row.run and row.run.machine and row.run.machine.partition(",")[0],
    "devices": lambda row: "GPU" if " --device " in row.problem else "CPU",
    "threads": lambda row: row.threads,
    "caches": lambda row: "cold" if row.cold else "warm",
    "instruction sets": lambda row: row.max_isa or "the best",
    "settings": lambda row: row.run and _settings(row.run),
    "algorithms asked for": lambda row: row.run and row.run.algorithms,
    "systems": lambda row: row.run and row.run.system,
}


def cautions(changes: Sequence[Change]) -> Iterator[str]:
    pairs = [(change.old, change.new) for change in changes if change.slowdown and change.old and change.new]
    for subject, condition in CONDITIONS.items():
        values = ((condition(old), condition(new)) for old, new in pairs)
        if moves := [f"{was}, then {now}" for was, now in values if was and now and was != now]:
            yield f"The {subject} differ: {spelling.few(moves, separator='; ')}."
    if any(old.run is None or new.run is None for old, new in pairs):
        yield "Some rows do not record their machine, so it may differ."
    for ceiling, field in (("peak", "peak_gflops"), ("bandwidth", "peak_gbytes_per_second")):
        shares = [now / was for old, new in pairs if (was := getattr(old, field)) and (now := getattr(new, field))]
        if shares and abs(median(shares) - 1) > TIE:
            yield f"The machine's measured {ceiling} moved by {median(shares) - 1:+.0%}, which may explain a change."
    if any(c.old and c.new and bool(c.old.seconds) != bool(c.new.seconds) for c in changes if c.kind == "not timed"):
        yield "Some rows were timed in only one of the files, so only their statuses are compared."


def _settings(run: Run) -> str:
    """But for the instruction set, which older rows state too."""
    return " ".join(f"{name}={value}" for name, value in run.settings.items() if name != "max_isa") or "the defaults"
