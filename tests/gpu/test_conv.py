"""Every kernel and every tile variant against the reference."""

import math

import numpy as np
import pytest
from hypothesis import given, settings

import dnnkit as dk
from dnnkit.backends.gpu import card
from tests.conv_cases import BASE, CASES, DEPTHWISE, random_cases
from tests.effort import THOROUGH
from tests.gpu.device import HAS_CARD, Declined, check, using
from tests.gpu.kernels import CHANNELWISE, GATHER, HOPPER, KERNELS, SMALL_GROUPS, STEM, as_parameter, each_kernel

pytestmark = pytest.mark.gpu


def should_decline(kernel, case):
    """The limits that docs/gpu.md states, so that support cannot be lost unseen."""
    window, options = case.w[2:], case.options
    stride, dilation = (np.ravel(options.get(name, 1))[0] for name in ("stride", "dilation"))
    walks_down = len(window) == 2 and dilation == 1
    if kernel is SMALL_GROUPS:
        return not (walks_down and stride <= window[0] <= 5)
    if kernel is CHANNELWISE:
        strides, dilations = (
            np.broadcast_to(options.get(name, 1), len(window))[-2:] for name in ("stride", "dilation")
        )
        fits = len(window) > 1 and all(strides <= window[-2:]) and all(dilations == 1)
        interleaved = {case.layout, case.out_layout} <= {"channels_last", "channel_slice", None}
        return not (fits and interleaved and "padding_mode" not in options)
    if kernel is STEM:
        return not (walks_down and stride < window[0] <= 7)
    if kernel is HOPPER:
        blends, copies_out = options.get("blend", (1, 0))[1] != 0, (case.out_layout or case.layout) != "channels_last"
        stray_residual = case.residual not in (None, "out", "channels_last") and not copies_out
        return (blends and (case.residual or copies_out)) or stray_residual or "padding_mode" in options
    return False


def distinct_cases(kernel):
    """Cases that differ only in their channels become one when adapted. The first name stands for them."""
    names = list({repr(kernel.adapt(CASES[name])): name for name in reversed(CASES)}.values())
    is_slow = kernel in (SMALL_GROUPS, CHANNELWISE) and not (HAS_CARD or THOROUGH)
    return names[::2] if is_slow else names


@pytest.mark.parametrize("name", CASES)
def test_implicit_gemm(name):
    check(CASES[name], algorithm="implicit_gemm")


# The interpreter takes a step for each product of an output, so long reductions wait for a card.
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if HAS_CARD or case.w[1] <= 4])
def test_direct(name):
    check(CASES[name], algorithm="direct")


@pytest.mark.parametrize(
    ("kernel", "name"),
    [as_parameter(kernel, name, id=f"{kernel.name}-{name}") for kernel in KERNELS for name in distinct_cases(kernel)],
)
def test_each_kernel_on_each_geometry_layout_and_epilogue(kernel, name):
    case = kernel.adapt(CASES[name])
    if should_decline(kernel, case):
        with pytest.raises(Declined):
            check(case, kernel.conv)
    else:
        check(case, kernel.conv)


RAGGED = BASE.but(x=(3, 64, 7, 9), w=(136, 64, 3, 2), stride=(1, 2), residual="out", activation="relu")
NARROW = RAGGED.but(x=(3, 16, 7, 9), w=(72, 16, 3, 2))
VARIANT_CASES = [
    (GATHER, "float16", RAGGED.but(dtype="float16"), 5),
    (GATHER, "bfloat16", RAGGED.but(dtype="bfloat16"), 5),
    (GATHER, "float32", NARROW, 4),
    (GATHER, "float64", NARROW.but(dtype="float64"), 4),
    (GATHER, "copies", NARROW.but(x=(2, 8, 4, 5), w=(8, 8, 3, 2), dtype="float16", layout="contiguous"), 6),
    (SMALL_GROUPS, "depthwise", DEPTHWISE.but(x=(3, 72, 9, 13), w=(72, 1, 3, 3), dtype="float16"), 2),
    (SMALL_GROUPS, "of_8", BASE.but(x=(3, 72, 9, 13), w=(72, 8, 3, 3), stride=2, dtype="bfloat16"), 2),
    (SMALL_GROUPS, "of_16", BASE.but(x=(1, 48, 9, 13), w=(48, 16, 5, 5), dtype="float16"), 2),
    (CHANNELWISE, "float16", DEPTHWISE.but(x=(2, 8, 3, 13), w=(8, 1, 2, 3), dtype="float16"), 4),
    (CHANNELWISE, "large", DEPTHWISE.but(x=(1, 3, 5, 9), w=(3, 1, 7, 7), dtype="float32"), 2),
    (STEM, "one_channel", BASE.but(x=(3, 1, 9, 26), w=(72, 1, 5, 5), stride=2, dtype="float16"), 1),
    (STEM, "four_channels", BASE.but(x=(3, 4, 9, 25), w=(8, 4, 3, 7), dtype="bfloat16"), 1),
    (HOPPER, "float16", RAGGED.but(w=(264, 64, 3, 2), dtype="float16"), 5),
    (HOPPER, "bfloat16", RAGGED.but(w=(264, 64, 3, 2), dtype="bfloat16", residual=None), 5),
    (HOPPER, "groups", RAGGED.but(x=(3, 192, 7, 9), w=(384, 64, 3, 2), dtype="float16"), 4),
]


@pytest.mark.parametrize(
    ("kernel", "case", "count"),
    [as_parameter(kernel, case, count, id=f"{kernel.name}-{name}") for kernel, name, case, count in VARIANT_CASES],
)
def test_every_tile_variant(kernel, case, count):
    for rank in range(count):
        check(case, using(kernel.name, rank))
    with pytest.raises(Declined):
        check(case, using(kernel.name, count))


@pytest.mark.parametrize("rank", range(3))
def test_float32_on_a_card_without_float64_tensor_cores(rank, monkeypatch):
    monkeypatch.setattr(card.Card, "has_float64_tensor_cores", False)
    check(NARROW, using("gather", rank))


@each_kernel
def test_a_float32_bias_beside_16_bit_arrays(kernel):
    def with_wide_bias(x, w, bias, **options):
        kernel.conv(x, w, bias.float().repeat_interleave(2)[::2], **options)

    check(kernel.adapt(BASE), with_wide_bias)


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual", "out"])
def test_an_array_that_starts_between_vectors(name):
    def shifted(array):
        storage = array.new_empty(array.numel() + 1)
        return storage.as_strided(array.shape, array.stride(), 1).copy_(array)

    def conv(x, w, bias, residual, out, **options):
        arrays = {"x": x, "w": w, "bias": bias, "residual": residual, "out": out}
        arrays[name] = shifted(arrays[name])
        out.copy_(dk.conv(**arrays, **options))

    for kernel in (HOPPER, SMALL_GROUPS, STEM):
        check(kernel.adapt(BASE.but(x=(1, 32, 4, 6), residual="channels_last", stride=2)), conv)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct"])
def test_random_cases(algorithm):
    def is_quick(case):
        steps = math.prod(case.w[1:])
        return HAS_CARD or (steps <= 40 and case.x[1] <= 20)

    @settings(max_examples=settings.default.max_examples // 4)
    @given(random_cases().filter(is_quick))
    def test(case):
        check(case, algorithm=algorithm)

    test()
