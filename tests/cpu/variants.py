"""Running every tile variant of a call, and not only the one that the cost model picks."""

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.backends.cpu import targets
from dnnkit.core import settings
from dnnkit.core.arrays import addresses
from dnnkit.dispatch.plan import bind
from dnnkit.ops.conv.algorithms import ALGORITHMS
from tests.conv_cases import check

ISAS = [target.name for target in targets.available() if not target.byte_dot]
INTEGER_ISAS = [target.name for target in targets.available() if not target.bfloat16_dot]
each_isa = pytest.mark.parametrize("isa", [name for name in ISAS if not name.endswith("bf16")])


def candidates_of(*args, **kwargs):
    """{(algorithm, variant): candidate} for that call of dk.conv, cheapest first, and its arrays."""
    primitive, arrays, options = bind(dk.conv, *args, **kwargs)
    problem, current = primitive.problem(primitive.describe(arrays), options), settings.current()
    able = [each for each in ALGORITHMS if each.device == "cpu" and not each.why_not(problem, current)]
    found = [((each.name, c.variant), c) for each in able for c in each.candidates(problem, current)]
    return dict(sorted(found, key=lambda pair: pair[1].seconds)), arrays


def run_variant(name, *args, **kwargs):
    candidates, arrays = candidates_of(*args, **kwargs)
    candidates[name].build().run(arrays, addresses(arrays))


def cheapest_of_each_algorithm(names):
    return list({algorithm: (algorithm, variant) for algorithm, variant in reversed(names)}.values())


def check_variants(case, pick=list, **options):
    """Check the variants that `pick` takes from the list of all, and give their names."""
    names = []

    def list_variants(*args, **kwargs):
        names.extend(pick(list(candidates_of(*args, **kwargs)[0])))
        run_variant(names[0], *args, **kwargs)

    check(case, list_variants, **options)
    for name in names[1:]:
        try:
            check(case, lambda *args, name=name, **kwargs: run_variant(name, *args, **kwargs), **options)
        except AssertionError as error:
            error.add_note(f"in the variant {name}")
            raise
    return names


def results_of_variants(x, w, bias=None, *, pick=list, **options):
    """{(algorithm, variant): result}, each written into a NaN-filled output."""
    shape, results = dk.plan(dk.conv, x, w, algorithm="reference", **options).output_shape, {}
    for name in pick(list(candidates_of(x, w, bias, out=_blank(shape, x), **options)[0])):
        run_variant(name, x, w, bias, out=results.setdefault(name, _blank(shape, x)), **options)
    return results


def _blank(shape, like):
    return dk.channels_last(np.full(shape, np.nan, like.dtype))
