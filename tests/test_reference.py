"""The reference against PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given

import dnnkit as dk
from tests.conv_cases import CASES, check, random_cases

TORCH_ACTIVATIONS = {
    dk.Activation("identity"): lambda x: x,
    dk.Activation("relu"): F.relu,
    dk.Activation("sigmoid"): F.sigmoid,
    dk.Activation("softplus"): lambda x: F.softplus(x, threshold=50),
    dk.Activation("abs"): torch.abs,
    dk.Activation("gelu"): F.gelu,
    dk.Activation("gelu_tanh"): lambda x: F.gelu(x, approximate="tanh"),
    dk.Activation("silu"): F.silu,
    dk.Activation("hardswish"): F.hardswish,
    dk.Activation("mish"): F.mish,
    dk.Activation("leaky_relu"): F.leaky_relu,
    dk.Activation("clipped_relu"): F.relu6,
    dk.Activation("elu"): F.elu,
    dk.Activation("tanh"): F.tanh,
    dk.Activation("hardsigmoid"): F.hardsigmoid,
    dk.Activation("linear"): lambda x: x,
    dk.Activation("clip"): lambda x: x,
    dk.Activation("clip", -1, 2): lambda x: x.clamp(-1, 2),
    dk.Activation("tanh", 2, 3): lambda x: 3 * F.tanh(2 * x),
    dk.Activation("power", 40, 2, 1.5): lambda x: (40 + 2 * x) ** 1.5,
}


def torch_conv(x, w, bias, *, residual, out, padding, padding_mode="zeros", activation=None, blend=None, **geometry):
    x, w, bias, residual = (a if a is None else torch.tensor(a) for a in (x, w, bias, residual))
    if isinstance(padding, int):
        padding = [(padding, padding)] * (x.ndim - 2)
    x = F.pad(x, [n for pair in reversed(padding) for n in pair], padding_mode.replace("zeros", "constant"))
    y = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](x, w, bias, **geometry)
    y = TORCH_ACTIVATIONS[dk.Activation(activation or "identity")](y if residual is None else y + residual).numpy()
    alpha, beta = blend or (1, 0)
    out[...] = alpha * y + (beta * out if beta else 0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not isinstance(case.options["padding"], str)])
def test_named_cases(name):
    check(CASES[name].but(dtype="float64", packed=False), torch_conv)


@given(random_cases())
def test_random_cases(case):
    check(case.but(dtype="float64", packed=False), torch_conv)


def test_same_padding_puts_the_odd_cell_after():
    x, w = torch.randn(1, 2, 7, 8, dtype=torch.float64), torch.randn(3, 2, 2, 4, dtype=torch.float64)
    got = dk.conv(x, w, padding="same", stride=(1, 3), algorithm="reference")
    torch.testing.assert_close(got, F.conv2d(F.pad(x, (1, 1, 0, 1)), w, stride=(1, 3)))


@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS, ids=repr)
def test_activations(activation):
    x = np.linspace(-15, 15, 301)
    want = TORCH_ACTIVATIONS[activation](torch.tensor(x))
    np.testing.assert_allclose(activation.reference(x), want, rtol=1e-12, atol=1e-14)
