"""The references of pooling, softmax, activations, LRN and dropout, against PyTorch in float64 and published draws."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import dnnkit as dk
from dnnkit.ops.dropout import generators
from dnnkit.ops.dropout.problem import DropoutProblem
from tests import layer_cases
from tests.activation_cases import ACTIVATIONS
from tests.conv_cases import on_cpu
from tests.layer_pitfalls import Pitfalls

close = functools.partial(assert_allclose, rtol=1e-11, atol=1e-13)


def ours(name, *arguments, **options):
    arrays = (each.detach().numpy() if torch.is_tensor(each) else each for each in arguments)
    return getattr(dk, name)(*arrays, algorithm="reference", **options)


def normal(shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def gradient(y, x):
    dy = normal(y.shape).detach().flip(-1)
    return dy, torch.autograd.grad(y, x, dy)[0]


class TestPitfalls(Pitfalls):
    options, fetch = (("algorithm", "reference"),), staticmethod(np.asarray)

    def put(self, values, layout):
        return on_cpu(values, layout)[0]


@given(st.data(), st.integers(1, 3), st.sampled_from(["max", "avg"]), st.booleans(), st.booleans())
def test_pooling(data, rank, mode, ceil_mode, counted):
    def each(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * rank))

    x, window, stride = normal((2, 2, *each(7, 9))), each(1, 4), each(1, 3)
    geometry = {"stride": stride, "padding": tuple(map(min, each(0, 2), (taps // 2 for taps in window)))}
    geometry |= {"ceil_mode": ceil_mode} | ({"dilation": each(1, 2)} if mode == "max" else {})
    theirs = functools.partial(getattr(functional, f"{mode}_pool{rank}d"), x, window, **geometry)
    if mode == "max":
        (y, indices), found = theirs(return_indices=True), ours("max_pool", x, window, return_indices=True, **geometry)
        assume(y.isfinite().all())
        assert_array_equal(found, (y.detach(), indices))
        dy, dx = gradient(y, x)
        close(ours("max_pool_backward", dy, indices, x.shape, window, **geometry), dx)
    else:
        dy, dx = gradient(y := theirs(count_include_pad=counted), x)
        close(ours("avg_pool", x, window, count_padding=counted, **geometry), y.detach())
        close(ours("avg_pool_backward", dy, x.shape, window, count_padding=counted, **geometry), dx)


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=3))
def test_adaptive_pooling(axes):
    sizes, outputs = zip(*axes)
    x, rank = normal((2, 2, *sizes)), len(axes)
    y, indices = getattr(functional, f"adaptive_max_pool{rank}d")(x, outputs, True)
    assert_array_equal(ours("adaptive_max_pool", x, outputs, return_indices=True), (y.detach(), indices))
    dy, dx = gradient(y, x)
    close(ours("adaptive_max_pool_backward", dy, indices, x.shape), dx)
    dy, dx = gradient(y := getattr(functional, f"adaptive_avg_pool{rank}d")(x, outputs), x)
    close(ours("adaptive_avg_pool", x, outputs), y.detach())
    close(ours("adaptive_avg_pool_backward", dy, x.shape), dx)
    for each in dk.plan(dk.adaptive_avg_pool, x.detach(), outputs, algorithm="reference").problem.axes:
        assert each.axis.window == each.spans()[1].max()


@given(layer_cases.pools().filter(lambda case: case.function == "avg_pool"))
def test_geometry_that_pytorch_lacks_is_a_convolution_with_ones(case):
    x = normal((1, 1, *case.x[2:]))
    options = case.options | {"ceil_mode": False, "count_padding": True}
    padded = functional.pad(x, [cells for pair in reversed(options["padding"]) for cells in pair])
    ones, convolve = torch.ones(1, 1, *options["window"], dtype=x.dtype), getattr(functional, f"conv{x.ndim - 2}d")
    dy, dx = gradient(y := convolve(padded, ones / ones.sum(), None, options["stride"], 0, options["dilation"]), x)
    close(ours("avg_pool", x, **options), y.detach())
    close(ours("avg_pool_backward", dy, x.shape, **options), dx)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [1, -1, (1, 2, 3), (0, 2)])
def test_softmax(name, axis):
    x = normal((2, 3, 4, 5))
    logarithm = x - torch.logsumexp(x, axis, keepdim=True)
    dy, dx = gradient(y := logarithm.exp() if name == "softmax" else logarithm, x)
    close(ours(name, x, axis), y.detach())
    close(ours(f"{name}_backward", dy, y, axis), dx)


@pytest.mark.parametrize(
    ("name", "theirs"),
    {
        **{name: getattr(functional, name) for name in ("relu", "sigmoid", "softplus", "gelu", "silu", "hardswish")},
        **{name: getattr(functional, name) for name in ("mish", "leaky_relu", "elu", "tanh", "hardsigmoid")},
        "abs": torch.abs,
        "clipped_relu": functional.relu6,
        "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    }.items(),
)
def test_activations_and_their_kinks(name, theirs):
    x = (torch.arange(-56, 57, dtype=torch.float64) / 8).requires_grad_()
    dy, dx = gradient(y := theirs(x), x)
    close(ours("activate", x, name), y.detach())
    # PyTorch keeps hardsigmoid's 1/6 in float32.
    close(ours("activate_backward", dy, x, name), dx, rtol=1e-7 if name == "hardsigmoid" else 1e-11)


@pytest.mark.parametrize("activation", [each for each in ACTIVATIONS if each.output_fixes_slope], ids=repr)
def test_the_slope_from_the_output_is_that_from_the_input(activation):
    x = np.arange(-56, 57) / 8
    found = ours("activate_backward", x + 9, ours("activate", x, activation), activation, from_output=True)
    close(found, ours("activate_backward", x + 9, x, activation), rtol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 5, 16])
def test_lrn_across_channels(size):
    x, options = normal((2, 7, 3)), {"alpha": 1.5, "beta": 0.6, "k": 2.0}
    dy, dx = gradient(y := functional.local_response_norm(x, size, **options), x)
    close(ours("lrn", x, size, **options), y.detach())
    close(ours("lrn_backward", dy, x, size, **options), dx)
    close(ours("lrn_backward", dy.flip(1), x.flip(1), size, extra="after", **options), dx.flip(1))


@pytest.mark.parametrize(("size", "pads"), [(3, (1, 1)), (4, (2, 1))])
def test_lrn_within_a_channel(size, pads):
    x = normal((2, 2, 5, 6))
    dy, dx = gradient(y := x / (1 + 3 * functional.avg_pool2d(functional.pad(x * x, pads * 2), size, 1)) ** 0.75, x)
    close(ours("lrn", x, size, alpha=3, region="within"), y.detach())
    close(ours("lrn_backward", dy, x, size, alpha=3, region="within"), dx)


@pytest.mark.parametrize(
    ("counter", "key", "block"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, block):
    assert tuple(generators.philox_block(list(map(np.uint64, counter)), key)) == block


def test_philox_draws_the_words_of_its_blocks_in_order():
    positions = np.arange(4, dtype=np.uint64)
    assert generators.philox(0, positions).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    block = generators.philox_block(list(map(np.uint64, (7, 3, 0, 0))), (5, 9))
    assert generators.philox(9 << 32 | 5, positions + 4 * (3 << 32 | 7)).tolist() == block


def test_xorwow_skips_to_where_single_steps_lead():
    """Marsaglia's recurrence on plain integers. This seed cancels both salts, and leaves his starting state."""
    x, y, z, w, v, d, stepped = 123456789, 362436069, 521288629, 88675123, 5783321, 6615241, []
    for _ in range(70_000):
        t = x ^ x >> 2
        x, y, z, w, v, d = y, z, w, v, (v ^ v << 4 ^ t ^ t << 1) % 2**32, d + 362437
        stepped.append((v + d) % 2**32)
    positions = np.uint64([0, 1, 2, 63, 64, 4097, 65_535, 69_999])
    assert generators.xorwow(0xA03697CB_2C7F967F, positions).tolist() == [stepped[at] for at in positions]


def test_xorwows_far_skips_add_up():
    words, far = generators.xorwow_start(7)[0], np.uint64([2**62 + 2**40 - 1])
    twice = generators.xorwow_skip(generators.xorwow_skip(words, far)[0], far)
    assert_array_equal(twice, generators.xorwow_skip(words, 2 * far))


@given(st.floats(0, 0.999) | st.floats(0, 1e-6))
def test_the_lowest_draw_that_keeps_is_that_of_the_rule_in_float32(p):
    least = DropoutProblem.parameters(p=p).least_kept
    assert np.float32((least + 1) / 2**32) > np.float32(p) >= np.float32(least / 2**32)
