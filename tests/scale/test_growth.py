"""At ten times the batch, or twelve times the pixels, memory grows no faster than the work.

`python -m benchmarks.scaling` measures the same for time.
"""

import tracemalloc

import pytest

import dnnkit as dk
from tests.effort import THOROUGH
from tests.guarded import guard_workspaces
from tests.scale import large
from tests.soak.seeds import kind_of
from tests.soak.usual import usual_calls

USUAL, LARGER = (4, 12), {"batch": (40, 12), "image": (4, 42)}  # the batch, and the side of an image
GROWTH = {"batch": 10, "image": (42 / 12) ** 2}
NAMES = list(usual_calls(*USUAL))
each_growth = pytest.mark.parametrize("growth", LARGER)


def bytes_of_arrays(call):
    return sum(spec.nbytes for operands in call.operands for _, spec in operands if spec)


@each_growth
def test_results_and_the_workspace_of_each_algorithm(growth):
    def needs(call):
        """For the preferred variant of each kind."""
        offers = reversed(call.offers())
        return {(name, kind_of(each.variant)): bytes_of_arrays(call) + each.workspace_bytes for name, each in offers}

    usual, larger = usual_calls(*USUAL), usual_calls(*LARGER[growth])
    for name in NAMES:
        before, after = needs(usual[name]), needs(larger[name])
        for kind in before.keys() & after.keys():
            assert after[kind] <= GROWTH[growth] * before[kind], (name, kind)


@pytest.mark.skipif(not THOROUGH, reason="compiles a kernel for every primitive")
@each_growth
@pytest.mark.parametrize("name", NAMES)
def test_all_else_that_a_first_call_allocates(name, growth, monkeypatch):
    """With its plan, and the tables that some kernels keep."""
    guard_workspaces(monkeypatch)  # which takes them out of the count, since the kind of kernel may change

    def peak(call):
        call.primitive.forget_plans()
        tracemalloc.start()
        try:
            arrays = [spec and large.zeros(spec) for spec in call.given.values()]
            call.primitive.call(tuple(arrays), call.options, call.values)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    calls = usual_calls(*USUAL)[name], usual_calls(*LARGER[growth])[name]
    with dk.config(threads=1):
        _, _, before, after = map(peak, 2 * calls)  # The first two load the modules, and compile.
    assert after <= GROWTH[growth] * before
