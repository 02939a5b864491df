"""Odd arguments that reach the GPU's kernels, or that only a card can hold."""

import numpy as np
import pytest
import torch

import dnnkit as dk
from dnnkit.core.arrays import unpacked
from tests.arguments import odd
from tests.arguments.trials import MOVABLE, Trial, assert_alike, noting
from tests.effort import THOROUGH
from tests.gpu.device import DEVICE, HAS_CARD, needs_card
from tests.profiler.calls import CALLS

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

NAMES = MOVABLE if THOROUGH else ["max_pool", "im2col"]


def placed(array, start=0):
    """With the strides of `array`, or their magnitudes, `start` elements into its storage."""
    steps = [abs(stride) // array.itemsize for stride in array.strides]
    memory = np.zeros(start + 1 + sum(step * max(size - 1, 0) for step, size in zip(steps, array.shape)), array.dtype)
    np.lib.stride_tricks.as_strided(memory[start:], array.shape, [step * array.itemsize for step in steps])[...] = array
    return odd.tensor(memory).to(DEVICE).as_strided(array.shape, steps, start)


def check(trial, start=0):
    assert_alike(trial.changing(trial.arrays, lambda array: placed(array, start)).run(), trial.expected())


@pytest.mark.parametrize("name", NAMES)
def test_unaligned_and_broadcast_views(name):
    trial = Trial.of(name).unpacked()
    check(trial.with_out(), start=1)
    check(trial.changing(set(trial.arrays) - set(trial.written), odd.UNWRITABLE["broadcast_along_one_axis"]))


@pytest.mark.parametrize("name", NAMES)
def test_options_at_their_limits(name):
    if name == "lrn_backward" and not HAS_CARD:
        pytest.skip("takes the interpreter over a minute")
    for options in odd.EXTREMES if THOROUGH else odd.EXTREMES[:1]:
        trial = Trial.of(name).unpacked().with_geometry(options)
        if trial and trial.is_small() and not trial.but(algorithm="reference").copied().refusal():
            with noting(options):
                try:
                    check(trial)
                except dk.Unsupported as error:
                    assert "workspace" in str(error)


@needs_card
@pytest.mark.parametrize("name", CALLS)
def test_arrays_on_two_devices_are_refused(name):
    trial = Trial.of(name).unpacked().with_out().but(algorithm="reference")
    for argument in trial.arrays:
        with noting(argument):
            assert "cuda:0" in (trial.changing([argument], placed).refusal() or "")


@needs_card
def test_a_tensor_whose_storage_was_freed_is_refused():
    x = torch.ones(200_000, device="cuda")
    dk.activate(view := x[100_000:], "relu", algorithm="reference")
    x.untyped_storage().resize_(0)
    with pytest.raises(dk.InvalidArgument, match="memory of its own"):
        dk.activate(view, "relu", algorithm="reference")


@needs_card
def test_packing_again_keeps_the_device():
    packed = dk.pack(torch.ones(4, 4, 1, dtype=torch.int8, device="cuda"))
    assert unpacked(dk.pack(packed, outlier_bits=4)).is_cuda
