"""Running every tile variant of a call, and not only the one that the cost model picks."""

import functools
import zlib

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.backends.cpu import targets
from dnnkit.core import settings
from dnnkit.core.arrays import addresses
from dnnkit.core.dtypes import UINT8
from dnnkit.dispatch.plan import bind
from tests.conv_cases import check, on_cpu
from tests.effort import THOROUGH

ISAS = [target.name for target in targets.available() if not target.byte_dot]
INTEGER_ISAS = [target.name for target in targets.available() if target.serves(UINT8)]
each_isa = pytest.mark.parametrize("isa", [name for name in ISAS if not name.endswith("bf16")])


def candidates_of(*args, function=dk.conv, **kwargs):
    """{(algorithm, variant): candidate} for that call, cheapest first, and its arrays."""
    primitive, arrays, options = bind(function, *args, **kwargs)
    problem, current = primitive.problem(primitive.describe(arrays), options), settings.current()
    able = [each for each in primitive.algorithms if each.device == "cpu" and not each.why_not(problem, current)]
    found = [((each.name, c.variant), c) for each in able for c in each.candidates(problem, current)]
    return dict(sorted(found, key=lambda pair: pair[1].seconds)), arrays


def run_variant(name, *args, **kwargs):
    candidates, arrays = candidates_of(*args, **kwargs)
    candidates[name].build().run(arrays, addresses(arrays))


def cheapest_of_each_algorithm(names):
    return list({algorithm: (algorithm, variant) for algorithm, variant in reversed(names)}.values())


def one_of_each_kind(names):
    """Tiles that differ only in their size share their code, so the cheapest stands for them."""
    kinds = {
        (name[0], *(w for w in name[1].split() if not w.removeprefix("F")[0].isdigit())): name
        for name in reversed(names)
    }
    return list(kinds.values())


def share_of(case_name, parts, always):
    """Compiling is slow, so a case takes those of `always` and its own share of the rest."""

    def pick(names):
        first = always(names)
        rest = [name for name in one_of_each_kind(names) if name not in first]
        return first + (rest if THOROUGH else rest[zlib.crc32(case_name.encode()) % parts :: parts])

    return pick


def ending_in(word):
    """What picks the variants of one kernel."""
    return lambda names: one_of_each_kind([name for name in names if name[1].endswith(word)])


def without_transforms(names):
    return [name for name in names if name[0] not in ("winograd", "fft")]


def check_variants(case, pick=list, check=check, **options):
    """Check the variants that `pick` takes from the list of all, and give their names."""
    names = []

    def run_named(name, *args, **kwargs):
        if callable(args[0]):  # the checks of gradients say what they call
            kwargs["function"], *args = args
        if name is None:
            names.extend(pick(list(candidates_of(*args, **kwargs)[0])))
        run_variant(name or names[0], *args, **kwargs)

    check(case, functools.partial(run_named, None), **options)
    for name in names[1:]:
        try:
            check(case, functools.partial(run_named, name), **options)
        except AssertionError as error:
            error.add_note(f"in the variant {name}")
            raise
    return names


def check_beside_a_guard_page(case, pick, check, at_end):
    """On three threads. At least one variant must be picked."""
    with dk.config(threads=3):
        assert check_variants(case, pick, check, place=functools.partial(on_cpu, at_end=at_end))


def results_of_variants(x, *args, function=dk.conv, pick=list, **options):
    """{(algorithm, variant): result}, each written into a NaN-filled output."""
    shape, results = dk.plan(function, x, *args, algorithm="reference", **options).output_shape, {}
    for name in pick(list(candidates_of(x, *args, function=function, out=_blank(shape, x), **options)[0])):
        run_variant(name, x, *args, function=function, out=results.setdefault(name, _blank(shape, x)), **options)
    return results


def _blank(shape, like):
    return dk.channels_last(np.full(shape, np.nan, like.dtype))
