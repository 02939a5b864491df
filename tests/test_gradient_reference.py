"""The references of convolution's gradients, and of transposed convolution, against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import dnnkit as dk
from tests.conv_cases import random_cases
from tests.conv_gradient_cases import GRADIENT_CASES, Operands

F = torch.nn.functional


def assert_close(got, want):
    np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-11, atol=1e-11)


def padded_by_indexing(x, axes, mode):
    for dimension, axis in enumerate(axes, 2):
        cells = torch.from_numpy(axis.source(np.arange(-axis.before, axis.size + axis.after), mode))
        x = torch.cat([x, torch.zeros_like(x.narrow(dimension, 0, 1))], dimension)
        x = x.index_select(dimension, cells % (axis.size + 1))
    return x


def check_gradients(case):
    a = Operands(case.but(dtype="float64"))
    problem = dk.plan(dk.conv, a.x, a.w, algorithm="reference", **a.geometry).problem
    x, w, bias = (torch.tensor(each, requires_grad=True) for each in (a.x, a.w, a.draw(case.w[:1])))
    strides, dilations = zip(*((axis.stride, axis.dilation) for axis in problem.axes))
    padded = padded_by_indexing(x, problem.axes, a.geometry.get("padding_mode", "zeros"))
    y = getattr(F, f"conv{len(strides)}d")(padded, w, bias, strides, 0, dilations, problem.groups)
    y.backward(torch.from_numpy(a.y))
    assert_close(dk.conv(a.x, a.w, bias.detach().numpy(), algorithm="reference", **a.geometry), y)
    assert_close(dk.conv_backward_data(a.y, a.w, case.x, algorithm="reference", **a.geometry), x.grad)
    assert_close(dk.conv_backward_weights(a.y, a.x, case.w, algorithm="reference", **a.geometry), w.grad)
    assert_close(dk.conv_backward_bias(a.y, algorithm="reference"), bias.grad)


@pytest.mark.parametrize("name", [name for name, case in GRADIENT_CASES.items() if case.dtype == "float32"])
def test_named_cases(name):
    check_gradients(GRADIENT_CASES[name])


@given(random_cases())
def test_random_cases(case):
    check_gradients(case)


@given(st.data(), st.integers(1, 3), st.sampled_from((1, 3)))
def test_transposed(data, rank, groups):
    size, window, stride, dilation, padding = (
        data.draw(st.tuples(*[st.integers(*limits)] * rank)) for limits in ((1, 5), (1, 4), (1, 3), (1, 3), (0, 2))
    )
    extra = tuple(data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation))
    assume(all((n - 1) * s + (k - 1) * d >= 2 * p for n, k, s, d, p in zip(size, window, stride, dilation, padding)))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": extra, "groups": groups}
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in ((2, 2 * groups, *size), (2 * groups, 4, *window), 4 * groups)]
    x, w, bias = (torch.tensor(each, requires_grad=True) for each in arrays)
    y = getattr(F, f"conv_transpose{rank}d")(x, w, bias, **options)
    dy, options["algorithm"] = random.standard_normal(y.shape), "reference"
    assert_close(dk.conv_transpose(*arrays, **options), y)

    # PyTorch's own backward refuses some output paddings, so the gradients are checked as adjoints.
    product = np.vdot(dy, dk.conv_transpose(*arrays[:2], **options))
    assert np.vdot(dk.conv_transpose_backward_data(dy, arrays[1], **options), arrays[0]) == pytest.approx(product)
    dw = dk.conv_transpose_backward_weights(dy, arrays[0], w.shape, **options)
    assert np.vdot(dw, arrays[1]) == pytest.approx(product)


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (4, 2), (2, 3), (1, 2), (5, 1)])
def test_same_padding_transposes_the_convolution_with_same_padding(window, stride):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((1, 2, 5)), random.standard_normal((2, 3, window))
    options = {"stride": stride, "padding": "same", "algorithm": "reference"}
    y = dk.conv_transpose(x, w, **options)
    np.testing.assert_allclose(y, dk.conv_backward_data(x, w, (1, 3, 5 * stride), **options))
    np.testing.assert_allclose(dk.conv_transpose_backward_data(y, w, **options), dk.conv(y, w, **options))
    dw = dk.conv_transpose_backward_weights(y, x, w.shape, **options)
    np.testing.assert_allclose(dw, dk.conv_backward_weights(x, y, w.shape, **options))
