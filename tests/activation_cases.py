"""Activations and inputs to test on every device, and the check of each value."""

import numpy as np
from numpy.testing import assert_allclose

import dnnkit as dk
from dnnkit.core.activation import DEFAULTS
from dnnkit.core.dtypes import DTYPES

ACTIVATIONS = [
    *map(dk.Activation, DEFAULTS),
    dk.Activation("tanh", 0.3, -1.7),
    dk.Activation("elu", 0.1),
    dk.Activation("power", 0.5, 2.0, -1.5),
    dk.Activation("power", 0.5, 2.0, 0.0),
    dk.Activation("clip", -0.3, 1.1),
]

_MAGNITUDES = np.concatenate([np.geomspace(1e-20, 0.1, 40), np.arange(1, 320) / 32, [20, 50, 100, 1e4, 1e30, np.inf]])
VALUES = np.concatenate([-_MAGNITUDES, [0, np.nan], _MAGNITUDES])


def check_values(activation, x, y):
    tolerance = DTYPES[x.dtype.name].tolerance
    # Where a line crosses zero the error is that of its terms. Elsewhere only underflow is let off.
    floor = tolerance / 100 if activation.name == "hardsigmoid" else 1e-30
    assert_allclose(y, activation.reference(x.astype(np.float64)), rtol=tolerance, atol=floor)


def check_slopes(activation, dtype, put, fetch):
    """Through a batch norm that changes nothing, so that dx is the slope at x."""
    x, one = VALUES[~np.isnan(VALUES)].astype(dtype)[:, None], np.ones(1, dtype)
    _, saved = dk.batch_norm_training(put(x), mean=put(0 * one), variance=put(one), eps=0, activation=activation)
    dx = dk.batch_norm_backward(put(np.ones_like(x)), put(x), None, saved, parameter_gradients=False)[0]
    tolerance = DTYPES[dtype].tolerance
    assert_allclose(fetch(dx), activation.slope(x.astype(np.float64)), rtol=tolerance, atol=tolerance / 50)
