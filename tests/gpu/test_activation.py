"""The activations in the epilogue, element by element."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnkit as dk
from dnnkit.core.activation import DEFAULTS
from dnnkit.core.arrays import to_numpy
from dnnkit.core.dtypes import DTYPES
from tests.conv_cases import BASE
from tests.gpu.device import check, tensor
from tests.gpu.kernels import HOPPER, needs_hopper

pytestmark = pytest.mark.gpu

ACTIVATIONS = [
    *map(dk.Activation, DEFAULTS),
    dk.Activation("tanh", 0.3, -1.7),
    dk.Activation("elu", 0.1),
    dk.Activation("power", 0.5, 2.0, -1.5),
    dk.Activation("power", 0.5, 2.0, 0.0),
    dk.Activation("clip", -0.3, 1.1),
]

MAGNITUDES = np.concatenate([np.geomspace(1e-20, 0.1, 40), np.arange(1, 320) / 32, [20, 50, 100, 1e4, 1e30, np.inf]])
VALUES = np.concatenate([-MAGNITUDES, [0, np.nan], MAGNITUDES])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_each_value_is_accurate_and_special_values_give_their_limits(activation, dtype):
    x = tensor(VALUES.reshape(1, 1, -1), dtype)
    y = dk.conv(x, x.new_ones(1, 1, 1), activation=activation, algorithm="direct")

    expected = activation.reference(to_numpy(x).astype(np.float64))
    # Where a line crosses zero the error is that of its terms. Elsewhere only underflow is let off.
    floor = DTYPES[dtype].tolerance / 100 if activation.name == "hardsigmoid" else 1e-30
    assert_allclose(to_numpy(y), expected, rtol=DTYPES[dtype].tolerance, atol=floor)


@needs_hopper
@pytest.mark.parametrize("name", DEFAULTS)
def test_the_hopper_kernel_shares_the_epilogue(name):
    check(HOPPER.adapt(BASE).but(activation=name, blend=(0.5, 0.0)), HOPPER.conv)
