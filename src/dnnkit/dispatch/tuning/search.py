"""The timed search. Compiling is most of its cost, so the cost models decide what is worth a try.

It tries the model's choice, any stored one, and the likeliest variant of each algorithm that is close or quick. The
rest follow, the most promising first, while time remains. The front runners then take turns, so that noise hits
them alike.
"""

import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dnnkit.core import forking
from dnnkit.core.errors import TuningWarning, Unsupported
from dnnkit.dispatch.choose import Offer, still_offered, survey
from dnnkit.dispatch.tuning import store
from dnnkit.dispatch.tuning.document import Entry
from dnnkit.dispatch.tuning.finding import Finding
from dnnkit.dispatch.tuning.scratch import LONG_CALL, Scratch
from dnnkit.dispatch.tuning.subject import Subject

# In seconds.
TIME_ALLOWED = {"cpu": 1.6, "gpu": 20.0}
INSTANT = 1e-9
CHEAP_CALL = 0.01  # An algorithm that is expected to take less is tried, however far behind.

# Expected times, over the fastest so far.
CLOSE = 1.3  # up to which an algorithm is tried even when time is up, and stays in the final rounds
HOPELESS_ALGORITHM = 6
HOPELESS_VARIANT = 2
HEAD_START = 2  # for an algorithm that is yet untried: the models err more between algorithms than between tiles

FINAL_ROUNDS = 5
FINAL_SHARE = 0.15  # of the time allowed

_searching = forking.new_lock()  # Two searches at once would spoil each other's timings.


@dataclass(eq=False)
class _Entrant:
    offer: Offer
    call: Callable[[], None] | None = None
    seconds: float = math.inf
    workspace_bytes: int | None = None
    why_not: str | None = None
    wrong: bool = False

    @property
    def estimate(self) -> float:
        return max(self.offer.candidate.seconds, INSTANT)

    def finding(self, *, modelled: bool) -> Finding:
        candidate, timed = self.offer.candidate, self.seconds < math.inf
        return Finding(
            algorithm=self.offer.algorithm,
            seconds=self.seconds if timed else None,
            workspace_bytes=candidate.workspace_bytes if self.workspace_bytes is None else self.workspace_bytes,
            why_not=self.why_not,
            variant=candidate.variant,
            estimate=candidate.seconds,
            modelled=modelled,
            wrong=self.wrong,
        )


class _Search:
    def __init__(self, subject: Subject, offers: Sequence[Offer], seconds: float) -> None:
        self._deadline, self._final_seconds = time.perf_counter() + seconds, FINAL_SHARE * seconds
        self._subject, self._scratch = subject, Scratch(subject)
        self._build_seconds: list[float] = []
        distinct: dict[tuple[str, str], _Entrant] = {}
        for offer in offers:
            distinct.setdefault((offer.algorithm, offer.candidate.variant), _Entrant(offer))
        self.entrants = list(distinct.values())

    def run(self, stored: Offer | None) -> None:
        incumbents = [each for each in self.entrants if each is self.entrants[0] or each.offer is stored]
        for entrant in incumbents:
            self._try(entrant)
        waiting = [each for each in self.entrants if each not in incumbents]
        while waiting:
            entrant = min(waiting, key=self._place_in_line)
            waiting.remove(entrant)
            entrant.why_not = None if self._is_due(entrant) else self._why_skip(entrant)
            if entrant.why_not is None:
                self._try(entrant)
        self._final()

    @property
    def _timed(self) -> list[_Entrant]:
        return sorted((each for each in self.entrants if each.call), key=lambda each: each.seconds)

    def _expected(self, entrant: _Entrant) -> float:
        """Its estimate, corrected by how its algorithm has fared against its own estimates, or else the fastest."""
        known = [each for each in self._timed if each.estimate < math.inf]
        like = next((each for each in known if each.offer.algorithm == entrant.offer.algorithm), None)
        like = like or next(iter(known), None)
        return entrant.estimate * (like.seconds / like.estimate if like else 1)

    def _leads(self, entrant: _Entrant) -> bool:
        return all(each.offer.algorithm != entrant.offer.algorithm for each in self._timed)

    def _is_due(self, entrant: _Entrant) -> bool:
        """Whether it is tried even when time is up."""
        timed = self._timed
        return not timed or (
            self._leads(entrant) and self._expected(entrant) <= max(CLOSE * timed[0].seconds, CHEAP_CALL)
        )

    def _place_in_line(self, entrant: _Entrant) -> tuple[bool, float]:
        return not self._is_due(entrant), self._expected(entrant) / (HEAD_START if self._leads(entrant) else 1)

    def _why_skip(self, entrant: _Entrant) -> str | None:
        expected = self._expected(entrant)
        behind = expected / max(self._timed[0].seconds, INSTANT)
        if behind > (HOPELESS_ALGORITHM if self._leads(entrant) else HOPELESS_VARIANT):
            how_far = f"{behind:.1f} times" if behind < math.inf else "far"
            return f"was not tried: the cost model puts it {how_far} behind"
        build = max(self._build_seconds[1:] or self._build_seconds)  # The first also loaded the compiler.
        if time.perf_counter() + build + 3 * expected > self._deadline - self._final_seconds:
            return "was not tried: the search's time was up"
        return None

    def _try(self, entrant: _Entrant) -> None:
        subject, start = self._subject, time.perf_counter()
        try:
            kernel = subject.primitive.build(subject.problem, entrant.offer.candidate)
            self._build_seconds.append(time.perf_counter() - start)
            entrant.workspace_bytes, call = kernel.workspace_bytes, self._scratch.bind(kernel)
            fault, first = self._scratch.check(call)
        except _out_of_memory(Unsupported) as refusal:
            entrant.why_not = f"could not run: {str(refusal).partition('. ')[0] or 'out of memory'}"
            return
        if fault:
            entrant.why_not, entrant.wrong = f"gave a wrong result: {fault}", True
            return
        is_sample = first > 4 * LONG_CALL and subject.problem.out.device.kind == "cpu"
        entrant.call, entrant.seconds = call, first if is_sample else self._scratch.time(call, first)

    def _final(self) -> None:
        for round_number in range(FINAL_ROUNDS):
            timed = self._timed
            front = [each for each in timed if each.seconds <= CLOSE * timed[0].seconds]
            if round_number == 0:  # One turn may have met a noisy spell, as the first does after the reference.
                front = [each for each in timed if each.seconds <= 2 * timed[0].seconds or each is self.entrants[0]]
            if len(front) < 2 or time.perf_counter() + 2 * sum(each.seconds for each in front) > self._deadline:
                return
            for each in reversed(front):
                assert each.call
                each.seconds = min(each.seconds, self._scratch.time(each.call, each.seconds))


def search(subject: Subject, name: str = "auto", seconds: float | None = None) -> list[Finding]:
    """A finding for each algorithm, or for the one named, fastest first. It stores nothing."""
    primitive, device = subject.primitive, subject.problem.out.device
    offers, reasons = survey(primitive.algorithms, name, subject.problem, subject.settings)
    if _is_capturing(subject):
        raise Unsupported("nothing can be timed while a CUDA graph is being captured; call dk.find before that")
    with _searching, np.errstate(all="ignore"):
        trial = _Search(subject, offers, TIME_ALLOWED[device.kind] if seconds is None else seconds)
        trial.run(still_offered(offers, subject.stored_choices()))

    variants: dict[str, list[Finding]] = {}
    for entrant in sorted(trial.entrants, key=lambda each: (each.seconds, not each.wrong)):
        variants.setdefault(entrant.offer.algorithm, []).append(entrant.finding(modelled=entrant.offer is offers[0]))
    absent = [each for each in primitive.algorithm_names if name == "auto" and each not in {*variants, *reasons}]
    reasons |= dict.fromkeys(absent, f"has no kernel for {device}")
    return [
        *(replace(own[0], variants=tuple(own)) for own in variants.values()),
        *(Finding(algorithm, why_not=reason) for algorithm, reason in reasons.items()),
    ]


def entry_for(subject: Subject, winner: Finding) -> Entry:
    return subject.entry(algorithm=winner.algorithm, variant=winner.variant, seconds=float(f"{winner.seconds:.4g}"))


def search_and_store(subject: Subject, name: str = "auto") -> list[Finding]:
    with _searching:
        findings = search(subject, name)
        if findings[0].seconds is not None:
            store.keep(entry_for(subject, findings[0]))
            subject.primitive.forget_plans()
    for wrong in (each for finding in findings for each in finding.variants if each.wrong):
        call = subject.problem.command_line()
        warnings.warn(f"{wrong.algorithm} ({wrong.variant}) {wrong.why_not}, for {call}", TuningWarning, stacklevel=1)
    return findings


def search_on_a_miss(subject: Subject, offers: Sequence[Offer]) -> None:
    """The call itself needs no search, so it goes ahead where there can be none."""
    if still_offered(offers, subject.stored_choices()) or _is_capturing(subject):
        return
    with _searching:
        if still_offered(offers, subject.stored_choices()) is None:  # Another thread may have just found it.
            try:
                search_and_store(subject)
            except _out_of_memory():
                message = f"there is no memory for a search on {subject.problem.command_line()}"
                warnings.warn(message, TuningWarning, stacklevel=1)


def _is_capturing(subject: Subject) -> bool:
    return subject.problem.out.device.kind == "gpu" and sys.modules["torch"].cuda.is_current_stream_capturing()


def _out_of_memory(*others: type[Exception]) -> tuple[type[Exception], ...]:
    torch = sys.modules.get("torch")
    return MemoryError, torch.cuda.OutOfMemoryError if torch else MemoryError, *others
