"""copy, arithmetic, quantized_add and resample on the CPU."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.backends.cpu import code, elementwise, targets
from dnnkit.core.dtypes import ARRAY_DTYPES
from dnnkit.dispatch.primitive import PRIMITIVES
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample
from tests import glue_cases
from tests.conv_cases import on_cpu
from tests.glue_cases import LAST, PLANAR, drawn, some

OTHERS = [target for family in targets.FAMILIES.values() for target in family if target.name in ("avx512", "neon")]


@pytest.fixture(autouse=True, params=some([None], (target.name for target in targets.available())))
def _instruction_set(request):
    with dk.config(max_isa=request.param):
        yield


class TestChecks(glue_cases.Checks):
    place, fetch, broadcast = map(staticmethod, (on_cpu, np.asarray, np.broadcast_to))

    def test_many_tasks(self):
        self.check_copy((2, 70, 33, 31), "float32", LAST, PLANAR)
        self.check_copy((2, 3, 99, 101), "float32", PLANAR, LAST)
        self.test_broadcasting(((2, 3, 99, 101), (3, 1, 1), LAST, LAST))
        self.check_resampling((2, 3, 9, 50), 3, 1201, 4, "bfloat16", PLANAR, PLANAR)

    def test_so_many_taps_that_their_table_needs_a_workspace(self):
        x, indices = drawn((3, 9), "float64"), np.arange(12 * 3000).reshape(12, 3000) % 9
        found = resample(x, indices, np.ones(indices.shape), axis=1)
        np.testing.assert_allclose(found, x[:, indices].sum(2), rtol=1e-12)


def test_negative_strides():
    x = drawn((5, 6, 37), "float32")[::-1, :, ::-1]
    assert_array_equal(copy(x), x)
    assert_array_equal(arithmetic(x, x[:, ::-1], "add"), x + x[:, ::-1])
    assert_array_equal(resample(x, np.arange(37)[::-1], axis=2), x[:, :, ::-1])


def test_results_that_are_stored_past_the_caches(monkeypatch):
    monkeypatch.setattr(elementwise, "STREAMED_BYTES", 0)
    a, b = drawn((3001, 3), "float32"), drawn(3, "float32")
    assert_array_equal(arithmetic(a, b, "add", out=np.empty_like(a, shape=9004)[1:].reshape(a.shape)), a + b)
    assert_array_equal(copy(a, out=np.empty_like(a, shape=9004)[1:].reshape(a.shape)), a)


@pytest.mark.parametrize("target", [targets.baseline(), *OTHERS], ids=lambda target: target.name)
def test_no_kernel_has_an_undefined_symbol(target, monkeypatch):
    x, names = drawn((2, 3, 8, 8), "float16"), some(["bfloat16"], ARRAY_DTYPES)
    calls = [(copy, (x.astype(np.float64),), {"dtype": name}) for name in names]
    calls.append((arithmetic, (x[0, 0, 0], x[0, 0, 0, :1], "power"), {}))
    monkeypatch.setattr(targets, "current", lambda dtype: target)
    for function, arguments, options in calls:
        problem = dk.plan(function, *arguments, **options, algorithm="reference").problem
        module = importlib.import_module(PRIMITIVES[function].algorithms[0].module)
        monkeypatch.setattr(module, "offer", lambda variant, work, *_: work)
        assert b"kernel=" in code.build(module.candidates(problem, None)[0].kernel)  # which links it
