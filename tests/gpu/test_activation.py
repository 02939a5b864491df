"""The activations in the epilogue, element by element."""

import pytest

import dnnkit as dk
from dnnkit.core.activation import DEFAULTS
from dnnkit.core.arrays import to_numpy
from tests.activation_cases import ACTIVATIONS, VALUES, check_values
from tests.conv_cases import BASE
from tests.gpu.device import check, tensor
from tests.gpu.kernels import HOPPER, needs_hopper

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_each_value_is_accurate_and_special_values_give_their_limits(activation, dtype):
    x = tensor(VALUES.reshape(1, 1, -1), dtype)
    y = dk.conv(x, x.new_ones(1, 1, 1), activation=activation, algorithm="direct")
    check_values(activation, to_numpy(x), to_numpy(y))


@needs_hopper
@pytest.mark.parametrize("name", DEFAULTS)
def test_the_hopper_kernel_shares_the_epilogue(name):
    check(HOPPER.adapt(BASE).but(activation=name, blend=(0.5, 0.0)), HOPPER.conv)
