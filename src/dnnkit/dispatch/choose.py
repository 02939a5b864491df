"""Choosing an algorithm and its tile variant by estimated cost. Nothing is timed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dnnkit.core import extras
from dnnkit.core.errors import Unsupported
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Algorithm, Candidate, Problem

MOST_WORKSPACE_BYTES = 2**47  # what a process can address


class Offer(NamedTuple):
    algorithm: str
    candidate: Candidate


def survey(
    algorithms: Sequence[Algorithm], name: str, problem: Problem, settings: Settings, *, long_shots: bool = True
) -> tuple[list[Offer], dict[str, str]]:
    """The candidates of the algorithm called `name`, or of all for "auto", cheapest first; and why others have none.

    Those that are not expected to win come last, and without `long_shots` are left out.
    Raises Unsupported if there is no candidate.
    """
    device, limit = problem.out.device, settings.workspace_limit
    most = MOST_WORKSPACE_BYTES if limit is None else min(limit, MOST_WORKSPACE_BYTES)
    if device.kind == "gpu" and (absence := extras.why_missing("gpu")):
        raise Unsupported(absence)
    present = [algorithm for algorithm in algorithms if algorithm.device == device.kind]
    asked = [algorithm for algorithm in present if name in ("auto", algorithm.name)]
    if not asked:
        others = ", ".join(algorithm.name for algorithm in present)
        raise Unsupported(f"algorithm {name} has no kernel for {device}, which has {others}")

    likely = [algorithm for algorithm in asked if name != "auto" or algorithm.may_win(problem)]
    offers, reasons = [], {}
    for algorithm in asked if long_shots else likely:
        if name == "auto" and algorithm.transforms and not settings.transforms:
            reasons[algorithm.name] = "is ruled out by transforms=False"
        elif name == "auto" and algorithm.only_by_name:
            reasons[algorithm.name] = "is wrong on some inputs, so it runs only by name"
        elif reason := algorithm.why_not(problem, settings):
            reasons[algorithm.name] = reason
        elif not (candidates := algorithm.candidates(problem, settings)):
            reasons[algorithm.name] = "would need more scratch memory for one tile than a thread may have"
        elif fitting := [each for each in candidates if each.workspace_bytes <= most]:
            offers += [Offer(algorithm.name, candidate) for candidate in fitting]
        else:
            least = min(candidate.workspace_bytes for candidate in candidates)
            bound = f"workspace_limit is {limit}" if most == limit else "no process can address so many"
            reasons[algorithm.name] = f"needs {least} bytes of workspace, and {bound}"
    if not offers:
        raise Unsupported("; ".join(map(" ".join, reasons.items())))
    names = {algorithm.name for algorithm in likely}
    return sorted(offers, key=lambda offer: (offer.algorithm not in names, offer.candidate.seconds)), reasons


def still_offered(offers: Sequence[Offer], choices: Iterable[tuple[str, str | None]]) -> Offer | None:
    """The first of these algorithms and variants that is among the offers. No variant stands for the cheapest."""
    for algorithm, variant in choices:
        for offer in offers:
            if offer.algorithm == algorithm and variant in (None, offer.candidate.variant):
                return offer
    return None
