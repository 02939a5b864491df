"""Running every tile variant of a call, and not only the one that the cost model picks."""

import dnnkit as dk
from dnnkit.core import settings
from dnnkit.core.arrays import addresses
from dnnkit.dispatch.plan import bind
from dnnkit.ops.conv.algorithms import ALGORITHMS
from tests.conv_cases import check


def candidates_of(*args, **kwargs):
    """{(algorithm, variant): candidate} for that call of dk.conv, and its arrays."""
    primitive, arrays, options = bind(dk.conv, *args, **kwargs)
    problem, current = primitive.problem(primitive.describe(arrays), options), settings.current()
    able = [each for each in ALGORITHMS if each.device == "cpu" and not each.why_not(problem, current)]
    return {(each.name, c.variant): c for each in able for c in each.candidates(problem, current)}, arrays


def check_variants(case, wanted=lambda algorithm, variant: True, **options):
    """Check each variant that is wanted, and give their names."""
    names = []

    def list_variants(*args, **kwargs):
        names.extend(name for name in candidates_of(*args, **kwargs)[0] if wanted(*name))
        dk.conv(*args, **kwargs)

    check(case, list_variants, **options)
    for name in names:

        def run(*args, name=name, **kwargs):
            candidates, arrays = candidates_of(*args, **kwargs)
            candidates[name].build().run(arrays, addresses(arrays))

        try:
            check(case, run, **options)
        except AssertionError as error:
            error.add_note(f"in the variant {name}")
            raise
    return names
