"""From a seed to a problem, its settings and one kernel for it, and the verdict on that kernel."""

import contextlib
import functools
import random
import re
import traceback
from typing import NamedTuple

import dnnkit as dk
from dnnkit.backends.cpu import targets
from tests.shuffled import shuffled_tasks
from tests.soak.draw import FAMILY
from tests.soak.problems import draw_call
from tests.soak.trial import Trial


class Outcome(NamedTuple):
    seed: int
    kernel: tuple[str, ...]  # the primitive, the instruction set, the algorithm and the kind of variant
    fault: str | None


def run_drawn(d, functions, isas, announce=lambda text: None, variants=()):
    """`announce` is told of the problem before it runs, in case that is the end of the process.

    With `variants`, a problem is passed over unless it has one whose name holds one of those words.
    """
    seed, text, kernel = d.seed, "", ()
    try:
        call = draw_call(d, functions)
        # The best instruction set is what most callers get.
        isa, dtype = d.pick(*isas, *[isas[-1]] * (len(isas) // 2)), next(iter(call.given.values())).dtype
        chosen = {"max_isa": isa, "threads": d.size.choice((1, 2, 2, 3, 7)), "flush_subnormals": d.chance(0.1)}
        chosen["workspace_limit"] = d.pick(*[None] * 8, 30_000, 1_000_000)
        if chosen["workspace_limit"] and not _fits(call, chosen):
            chosen["workspace_limit"] = None
        shuffles = d.size.random() < 0.8  # Real threads show what they do to each other, but may not do it again.
        with dk.config(**chosen), shuffled_tasks(seed) if shuffles else contextlib.nullcontext():
            offers = [o for o in call.offers() if not variants or set(variants) & set(o.candidate.variant.split())]
            if variants and not offers:
                return Outcome(seed, (), None)
            algorithm, candidate = offers[0] if d.chance(0.25) else _family_favourite(offers, seed // FAMILY)
            target = targets.current(dtype).name if d.device.kind == "cpu" else "gpu"
            kernel = call.function.__name__, target, algorithm, kind_of(candidate.variant)
            announce(text := f"{call}\n  {algorithm}, {candidate.variant}, under {chosen}" + ", shuffled" * shuffles)
            fault = Trial(call, seed).fault_of(candidate)
    except Exception:
        fault = traceback.format_exc()
    return Outcome(seed, kernel, fault and f"{text}\n  {fault}")


def _fits(call, chosen):
    with dk.config(**chosen):
        try:
            return bool(call.offers())
        except dk.Unsupported:
            return False


def kind_of(variant):
    """Its name without the sizes of its tiles."""
    return " ".join(word for word in variant.split() if not re.search(r"\d", word))


def _family_favourite(offers, family):
    """A family ranks all kinds and variants at random, so its members agree wherever their offers do."""

    def rank(offer):
        names = (offer.algorithm, kind_of(offer.candidate.variant)), offer.candidate.variant
        return [_lot(family, name) for name in names]

    return min(offers, key=rank)


@functools.lru_cache(maxsize=1024)
def _lot(family, name):
    return random.Random(f"{family} {name}").random()
