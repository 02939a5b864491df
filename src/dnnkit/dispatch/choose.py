"""Choosing an algorithm and its tile variant by estimated cost. Nothing is timed."""

from collections.abc import Sequence

from dnnkit.core.errors import Unsupported
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Algorithm, Candidate, Problem


def choose(algorithms: Sequence[Algorithm], name: str, problem: Problem, settings: Settings) -> tuple[str, Candidate]:
    """The cheapest candidate of the algorithm called `name`, or of any for "auto", with its algorithm's name."""
    device = problem.out.device
    present = [algorithm for algorithm in algorithms if algorithm.device == device.kind]
    if name == "auto":
        allowed = [algorithm for algorithm in present if settings.transforms or not algorithm.transforms]
    else:
        allowed = [algorithm for algorithm in present if algorithm.name == name]
    if not allowed:
        others = ", ".join(algorithm.name for algorithm in present)
        raise Unsupported(f"algorithm {name} has no kernel for {device}, which has {others}")

    limit = settings.workspace_limit
    offers: list[tuple[str, Candidate]] = []
    reasons = []
    for algorithm in allowed:
        if reason := algorithm.why_not(problem, settings):
            reasons.append(f"{algorithm.name} {reason}")
            continue
        candidates = algorithm.candidates(problem, settings)
        if not candidates:
            reasons.append(f"{algorithm.name} would need more scratch memory for one tile than a thread may have")
            continue
        least = min(candidate.workspace_bytes for candidate in candidates)
        if limit is not None and least > limit:
            reasons.append(f"{algorithm.name} needs {least} bytes of workspace, and workspace_limit is {limit}")
        offers += [(algorithm.name, c) for c in candidates if limit is None or c.workspace_bytes <= limit]
    if not offers:
        raise Unsupported("; ".join(reasons))
    return min(offers, key=lambda offer: offer[1].seconds)
