"""The integer reference against PyTorch: float64 for the sums, and its FBGEMM engine for the rounding."""

import numpy as np
import pytest
import torch
from hypothesis import given
from numpy.testing import assert_array_equal

import dnnkit as dk
from tests.quantized_cases import CASES, check, draw_call, random_cases


@given(random_cases())
def test_sums_are_those_of_float64(case):
    _, (x, w), named = draw_call(case.but(y_dtype=None, accumulate="int32"))
    w_zero_points = np.repeat(named["w_zero_point"], len(w) // np.size(named["w_zero_point"]))
    real = x.astype(float) - named["x_zero_point"], (w.astype(float).T - w_zero_points).T
    geometry = {name: named[name] for name in ("stride", "padding", "dilation", "groups")}
    assert_array_equal(
        dk.integer_conv(x, w, **named, algorithm="reference"), dk.conv(*real, **geometry, algorithm="reference")
    )


@pytest.mark.parametrize("name", CASES)
def test_the_cases_themselves(name):
    check(CASES[name], algorithm="reference")


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="FBGEMM needs x86")
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("algorithm", ["reference", "auto"])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("group_inputs", [32, 4, 1])
def test_rounding_is_fbgemms(algorithm, relu, group_inputs, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    torch.manual_seed(0)
    x = torch.randint(0, 256, (2, 32, 14, 14), dtype=torch.uint8)
    w = torch.randint(-64, 64, (32, group_inputs, 3, 3), dtype=torch.int8)  # so that no pair of products saturates
    w_scale, w_zero_point = torch.rand(32) / 200 / group_inputs**0.5 + 1e-4, torch.randint(-3, 4, (32,))
    groups = 32 // group_inputs

    quantized_w = torch._make_per_channel_quantized_tensor(w, w_scale.double(), w_zero_point, 0)
    packed = torch.ops.quantized.conv2d_prepack(quantized_w, None, [1, 1], [1, 1], [1, 1], groups)
    conv = torch.ops.quantized.conv2d_relu if relu else torch.ops.quantized.conv2d
    expected = conv(torch._make_per_tensor_quantized_tensor(x, 0.02, 119), packed, 0.011, 100).int_repr()

    scales = {"x_scale": 0.02, "w_scale": w_scale, "y_scale": 0.011}
    zero_points = {"x_zero_point": 119, "w_zero_point": w_zero_point, "y_zero_point": 100}
    options = {"padding": 1, "groups": groups, "activation": "relu" if relu else None, "algorithm": algorithm}
    assert torch.equal(dk.quantized_conv(x, w, **scales, **zero_points, **options), expected)
    assert len(expected.unique()) > 100


def sixteen_bit_sum(x, w, **packing):
    x, w = np.uint8(x).reshape(1, -1, 1), dk.pack(np.int8(w).reshape(1, -1, 1), **packing)
    return dk.integer_conv(x, w, accumulate="int16", algorithm="reference").item()


def test_16_bit_sums_saturate_in_each_pair_and_each_run():
    assert sixteen_bit_sum([255, 255], [127, 127]) == 32767
    assert sixteen_bit_sum([255, 255, 255], [-128, -128, 1]) == -32768 + 255
    assert sixteen_bit_sum([200, 0] * 3, [100, 0, 100, 0, -100, 0]) == 32767 - 20000
    assert sixteen_bit_sum([255] * 257, [1] * 257) == 32767 + 255
    assert sixteen_bit_sum([255, 255, 1], [127, 127, 1], outlier_bits=7) == 64771
