"""Activations and rounding, element by element."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.core.dtypes import DTYPES
from tests.activation_cases import ACTIVATIONS, VALUES, check_values
from tests.cpu.variants import ISAS, each_isa

each_narrow_type = pytest.mark.parametrize("dtype", [DTYPES["float16"].numpy, DTYPES["bfloat16"].numpy], ids=str)


def unchanged(x, bias=None, **options):
    """Each value through a convolution by 1, as a channel of its own."""
    x = x.reshape(1, -1, 1)
    return dk.conv(x, np.ones((x.size, 1, 1), x.dtype), bias, groups=x.size, **options).ravel()


@pytest.mark.parametrize("isa", [ISAS[0], ISAS[-1]])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_each_value_is_accurate_and_special_values_give_their_limits(activation, dtype, isa):
    x = VALUES.astype(dtype)
    with dk.config(max_isa=isa):
        check_values(activation, x, unchanged(x, activation=activation))


@each_isa
def test_tanh_is_within_four_ulp_saturates_exactly_and_keeps_the_sign_of_zero(isa):
    x = np.geomspace(1e-30, 50, 100_001, dtype=np.float32)
    x = np.concatenate([x, -x, np.float32([0, -0.0])])
    with dk.config(max_isa=isa):
        y = dk.activate(x, "tanh")
    exact = np.tanh(x.astype(np.float64))
    assert np.all(np.abs(y - exact) <= 4 * np.spacing(np.abs(exact).astype(np.float32)))
    assert_array_equal(np.signbit(y), np.signbit(x))
    assert np.abs(y).max() == 1 == np.abs(y[np.abs(x) > 10]).min()


@each_isa
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_run_of_any_length_writes_its_own_elements_and_no_others(dtype, isa):
    x = -np.arange(1, 141).astype(dtype)
    with dk.config(max_isa=isa):
        for length in range(1, x.size):
            out = x.copy()
            dk.activate(x[:length], "abs", out=out[:length])
            assert_array_equal(out, np.concatenate([-x[:length], x[length:]]))


@each_isa
@each_narrow_type
def test_every_16_bit_value_survives(dtype, isa):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with dk.config(max_isa=isa), np.errstate(invalid="ignore"):
        assert_array_equal(unchanged(x).astype(np.float32), x.astype(np.float32))


@each_isa
@each_narrow_type
def test_results_round_once_to_the_nearest_with_ties_to_even(dtype, isa):
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = np.append(exact[:-1] + np.diff(exact) / 2, np.float32([65520, -65520, 3.4e38]))
        wide = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        expected = wide.astype(dtype).astype(np.float32)
    with dk.config(max_isa=isa):
        assert_array_equal(unchanged(np.zeros(wide.size, dtype), wide).astype(np.float32), expected)


@each_narrow_type
def test_16_bit_sums_are_kept_in_float32(dtype):
    x, w = np.ones((1, 4096, 3, 3), dtype), np.ones((16, 4096, 3, 3), dtype)
    for algorithm in ("direct", "implicit_gemm", "winograd"):
        assert np.all(dk.conv(x, w, algorithm=algorithm) == 36864)
