"""Pooling, softmax, activations, LRN and dropout on the CPU."""

import numpy as np
import pytest
from hypothesis import given, settings

import dnnkit as dk
from tests import layer_cases
from tests.conv_cases import on_cpu
from tests.layer_cases import check
from tests.layer_pitfalls import Pitfalls

FAMILIES = {
    "pool": layer_cases.POOLS,
    "softmax": layer_cases.SOFTMAXES,
    "activate": layer_cases.ACTIVATES,
    "lrn": layer_cases.LRNS,
    "dropout": layer_cases.DROPOUTS,
}
CASES = {f"{family}-{name}": case for family, cases in FAMILIES.items() for name, case in cases.items()}


def at_the_start(values, layout):
    return on_cpu(values, layout, at_end=not values.size)


class TestPitfalls(Pitfalls):
    fetch = staticmethod(np.asarray)

    def put(self, values, layout):
        return on_cpu(values, layout)[0]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_case_between_guard_pages(case):
    check(case)
    with dk.config(threads=3):
        check(case, at_the_start)


@pytest.mark.parametrize("family", ["pools", "softmaxes", "lrns", "dropouts"])
def test_random_cases(family):
    settings(max_examples=settings.default.max_examples // 4)(
        given(getattr(layer_cases, family)())(lambda case: check(case))
    )()
