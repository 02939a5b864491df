"""dk.quantize and dk.dequantize on the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.backends.cpu import targets
from dnnkit.core.dtypes import FLOAT32
from dnnkit.ops.quantize import cpu
from tests.conv_cases import LAYOUTS, on_cpu
from tests.quantize_cases import SHAPES, TYPES, Case, check

each_isa = pytest.mark.parametrize("isa", [target.name for target in targets.available() if target.serves(FLOAT32)])
each_algorithm = pytest.mark.parametrize("algorithm", ["direct", "reference"])


@each_isa
@pytest.mark.parametrize("case", TYPES.values(), ids=TYPES)
def test_every_type_at_every_instruction_set(case, isa):
    with dk.config(max_isa=isa):
        check(case)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("case", SHAPES.values(), ids=SHAPES)
def test_every_shape_between_guard_pages(case, at_end):
    check(case, lambda values, layout: on_cpu(values, layout, at_end=at_end) if values.size else (values, values))


@each_isa
@pytest.mark.parametrize("name", ["float32_uint8", "float32_int8", "float32_int32", "float64_int8"])
def test_results_that_are_stored_past_the_caches(name, isa, monkeypatch):
    monkeypatch.setattr(cpu, "_STREAMED_BYTES", 0)
    with dk.config(max_isa=isa):
        check(TYPES[name]._replace(shape=(3, 2048 + 83)))


def test_a_large_result_need_not_be_aligned_to_its_elements(monkeypatch):
    monkeypatch.setattr(cpu, "_STREAMED_BYTES", 0)
    q, out = np.arange(5000).astype(np.uint8), np.zeros(4 * 5000 + 1, np.uint8)[1:].view(np.float32)
    assert_array_equal(dk.dequantize(q, 2, 1, out=out), 2.0 * q - 2)


@given(st.data())
def test_random_views(data):
    shape = tuple(data.draw(st.lists(st.sampled_from((1, 2, 3, 7, 16, 33)), min_size=1, max_size=4)))
    layouts = st.sampled_from(LAYOUTS)
    check(Case(shape, data.draw(st.none() | st.integers(0, len(shape) - 1)), data.draw(layouts), data.draw(layouts)))


@pytest.mark.parametrize(("shape", "axis"), [((20_000, 2), 0), ((3, 40_000), 1), ((9_000, 61), 1), ((700, 500), None)])
def test_long_axes_on_several_threads(shape, axis):
    with dk.config(threads=3):
        check(Case(shape, axis))


@each_isa
@each_algorithm
@pytest.mark.parametrize(
    ("dtype", "zero_point", "want"),
    [
        ("uint8", 3, [3, 5, 5, 3, 1, 0, 255, 0, 255, 0]),
        ("int8", -1, [-1, 1, 1, -1, -3, -128, 127, -128, 127, -128]),
        ("int32", 7, [7, 9, 9, 7, 5, -(2**31), 2**31 - 1, -(2**31), 2**31 - 1, -(2**31)]),
    ],
)
def test_ties_go_to_even_before_the_zero_point_and_the_rest_saturates(dtype, zero_point, want, algorithm, isa):
    x = np.tile(np.float32([0.25, 0.75, 1.25, -0.25, -0.75, np.nan, np.inf, -np.inf, 3e9, -3e9]), 9)
    with dk.config(max_isa=isa):
        assert dk.quantize(x, 0.5, zero_point, dtype, algorithm=algorithm).tolist() == want * 9


@each_algorithm
def test_the_division_is_no_product_with_a_reciprocal(algorithm):
    scale = np.float32(0.3)
    x = (np.arange(255, dtype=np.float32) + 0.5) * scale
    assert (np.rint(x / scale) != np.rint(x * (1 / scale))).any()
    assert_array_equal(dk.quantize(x, scale, 0, "uint8", algorithm=algorithm), np.rint(x / scale))


@each_algorithm
def test_float64_keeps_its_precision_and_that_of_the_scale(algorithm):
    x = np.array([0.25 + 1e-12, 0.35 - 1e-12, 1e8 + 0.1])
    assert dk.quantize(x, 0.1, 0, "int32", algorithm=algorithm).tolist() == [3, 3, 10**9 + 1]


@each_algorithm
def test_a_difference_of_codes_may_pass_int32(algorithm):
    q = np.int32([2**31 - 1, 1 - 2**31])
    assert dk.dequantize(q, 0.5, -(2**31), algorithm=algorithm).tolist() == [2.0**31, 0.5]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_reversed_and_broadcast_views(axis):
    x = np.random.default_rng(0).normal(0, 50, (40, 70)).astype(np.float32)
    scale = 0.7 if axis is None else np.linspace(0.5, 2, x.shape[axis])
    for view in (x[::-1, ::-1], np.broadcast_to(x[0], x.shape), np.broadcast_to(x[:, :1], x.shape)):
        out = np.empty(x.shape, np.int8)[::-1]
        dk.quantize(view, scale, 1, np.int8, axis=axis, out=out)
        assert_array_equal(out, dk.quantize(view.copy(), scale, 1, np.int8, axis=axis, algorithm="reference"))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)])
def test_the_result_is_laid_out_like_the_input(order):
    x = torch.zeros(2, 3, 4, 5).permute(order)
    q = dk.quantize(x, 1.0, 0, torch.int8)
    assert q.stride() == dk.dequantize(q, 1.0, 0).stride() == x.stride()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_pytorch_agrees_where_its_reciprocal_is_exact():
    x = torch.randn(4, 6, 50, generator=torch.Generator().manual_seed(0)) * 9
    scale, zero_point = 2.0 ** torch.arange(-4, 2), torch.arange(100, 106)
    theirs = torch.quantize_per_channel(x, scale, zero_point, 1, torch.quint8)
    q = dk.quantize(x, scale, zero_point, torch.uint8, axis=1)
    assert torch.equal(q, theirs.int_repr())
    assert torch.equal(dk.dequantize(q, scale, zero_point, axis=1), theirs.dequantize())
