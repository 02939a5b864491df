"""Faults that users have met in other libraries, on each kernel."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dnnkit as dk
from dnnkit.backends.cpu import code
from dnnkit.dispatch.primitive import MOST_PLANS
from dnnkit.ops.conv.api import CONV
from tests.cpu.test_conv import one_of_each_kind
from tests.cpu.variants import candidates_of, cheapest_of_each_algorithm, results_of_variants, run_variant

NINE = np.arange(1, 10, dtype=np.float32).reshape(1, 1, 3, 3)

each_grouping = pytest.mark.parametrize("groups", [1, 4, 16])


def assert_every_variant_gives(expected, *arrays, **options):
    for name, y in results_of_variants(*arrays, pick=one_of_each_kind, **options).items():
        slack = 1e-5 * np.abs(expected).max() if name[0] in ("winograd", "fft") else 0
        assert_allclose(y.ravel(), np.ravel(expected), rtol=0, atol=slack, err_msg=str(name))


def small_integers(groups):
    random = np.random.default_rng(0)
    shapes = (2, 16, 6, 7), (16, 16 // groups, 3, 3), (16,), (2, 16, 6, 7)
    x, w, bias, residual = (random.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
    return dk.channels_last(x), dk.channels_last(w), bias, dk.channels_last(residual)


def test_the_stride_of_a_dimension_of_size_1_never_matters():
    w = dk.channels_last(np.float32([1, 2, 3, 4, 0, 1, 0, 0]).reshape(2, 1, 2, 2))
    for x in (NINE, np.lib.stride_tricks.as_strided(NINE, strides=(28, -20, 12, 4))):
        assert_every_variant_gives([37, 47, 67, 77, 2, 3, 5, 6], x, w)


def test_a_transposed_view_is_not_read_as_dense():
    assert_every_variant_gives([35, 45, 65, 75], NINE, np.float32([[[[1, 2], [3, 4]]]]).swapaxes(2, 3))


def misaligned(array):
    storage = np.empty(array.nbytes + 1, np.uint8)[1:]
    view = np.ndarray(array.shape, array.dtype, storage, strides=array.strides)
    view[...] = array
    return view


VIEWS = {
    "sliced": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "reversed": np.flip,
    "reversed_columns": lambda array: array[..., ::-1],
    "broadcast_columns": lambda array: np.broadcast_to(array[..., :1], array.shape),
    "broadcast": lambda array: np.broadcast_to(array.flat[1], array.shape),
    "misaligned": misaligned,
}


@each_grouping
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_every_operand(view, groups):
    x, w, bias, residual = map(VIEWS[view], small_integers(groups))
    options = {"padding": 1, "groups": groups, "residual": residual}
    assert_every_variant_gives(dk.conv(x, w, bias, **options, algorithm="reference"), x, w, bias, **options)


@each_grouping
def test_a_reversed_output(groups):
    x, w, _, out = small_integers(groups)
    expected = dk.conv(x, w, padding=1, groups=groups, algorithm="reference")
    for name in cheapest_of_each_algorithm(list(candidates_of(x, w, padding=1, groups=groups, out=np.flip(out))[0])):
        out[...] = np.nan
        run_variant(name, x, w, padding=1, groups=groups, out=np.flip(out))
        assert_allclose(np.flip(out), expected, atol=1e-3)


def test_float32_is_never_rounded():
    x = np.full((8, 64, 16, 16), 1 + 2.0**-12, np.float32)
    with dk.config(tf32=True):
        assert_every_variant_gives(x, x, np.eye(64, dtype=np.float32).reshape(64, 64, 1, 1))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_gives_its_limits(activation):
    x, w = np.zeros((1, 4, 3, 3), np.float32), np.ones((4, 4, 3, 3), np.float32)
    bias = np.float32([np.inf, -np.inf, -20, 20])
    for y in results_of_variants(x, w, bias, activation=activation, pick=one_of_each_kind).values():
        assert_allclose(y.ravel(), [np.inf, 0, 0, 20], rtol=0, atol=1e-7)


def test_same_padding_with_dilation():
    x, w = np.float32([[[1, 2, 3, 4, 5, 6]]]), np.float32([[[1, 10]]])
    assert_every_variant_gives([30, 41, 52, 63, 4, 5], x, w, dilation=3, padding="same")


@pytest.mark.parametrize("algorithm", ["auto", "direct", "implicit_gemm", "winograd", "reference"])
@pytest.mark.parametrize("groups", [1, 2])
def test_an_empty_batch(algorithm, groups):
    x, w = np.ones((0, 2, 5, 5), np.float32), np.ones((groups, 2 // groups, 3, 3), np.float32)
    assert dk.conv(x, w, groups=groups, algorithm=algorithm).shape == (0, groups, 3, 3)


@each_grouping
def test_samples_more_than_2_to_the_31_elements_apart(groups):
    x, w, _, _ = small_integers(groups)
    expected, apart = dk.conv(x, w, padding=1, groups=groups, algorithm="reference"), 4 * (2**31 + 64)
    untouched = mmap.mmap(-1, apart + 2**16, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
    far_x, far_out = (np.ndarray(x.shape, x.dtype, untouched, at, (apart, *x.strides[1:])) for at in (0, 2**15))
    far_x[...] = x
    options = {"padding": 1, "groups": groups, "residual": far_out, "out": far_out}
    for name in one_of_each_kind(list(candidates_of(far_x, w, **options)[0])):
        far_out[...] = expected
        run_variant(name, far_x, w, **options)
        assert_allclose(far_out, 2 * expected, atol=1e-3, err_msg=str(name))


@pytest.mark.parametrize("channels", [1, 2])
def test_a_stride_and_a_dilation_near_2_to_the_31(channels):
    huge = 2**31 - 1
    x, w = (np.float32([values] * channels) for values in ([1, 2, 3], [1, 10, 100]))
    options = {"stride": huge, "dilation": huge, "padding": [(huge, huge)], "groups": channels}
    assert_every_variant_gives([10] * channels, dk.channels_last(x[None]), w[:, None], **options)


@pytest.mark.parametrize(("batch", "channels"), [(65536, 1), (1, 65536)])
def test_sizes_of_65536(batch, channels):
    x, w = np.full((batch, channels, 1, 1), 3, np.float32), np.full((channels, 1, 1, 1), 2, np.float32)
    assert_every_variant_gives(np.full(65536, 6), x, w, groups=channels)


def test_a_window_too_large_to_stage():
    x, w = np.ones((1, 1, 2**24 + 4), np.float32), np.ones((1, 1, 2**24 + 2), np.float32)
    assert dk.conv(x, w).ravel().tolist() == [2**24 + 2] * 3
    with pytest.raises(dk.Unsupported, match="scratch"):
        dk.conv(x, w, algorithm="implicit_gemm")


def test_changing_shapes_share_a_few_kernels_and_a_bounded_cache(monkeypatch):
    loaded, load = set(), code.load
    monkeypatch.setattr(code, "load", lambda description: loaded.add(repr(description)) or load(description))
    w, storage, variants = dk.pack(np.ones((8, 8, 3, 3), np.float32)), np.ones(3 * 8 * 16 * 2015, np.float32), set()
    for width in range(16, 2016, 3):
        batch = 1 + width // 3 % 3
        plan = dk.plan(dk.conv, x := storage[: batch * 128 * width].reshape(batch, 8, 16, width), w)
        variants.add((plan.algorithm, plan.variant))
        assert abs(plan(x, w)[-1, -1, -1, -1] - 72) < 1e-3
    assert len(variants) <= 4  # two direct kernels and two sizes of Winograd's tile
    assert len(loaded) <= 2 * len(variants) + 1  # each has a kernel that packs, and all share the scheduler
    assert len(CONV.runners) <= MOST_PLANS


@pytest.mark.parametrize("algorithm", ["direct", "implicit_gemm", "winograd"])
def test_subnormals_are_flushed_only_on_request_and_then_on_every_thread(algorithm):
    x, w = np.ones((1, 64, 56, 56), np.float32), np.full((64, 64, 3, 3), 1e-40, np.float32)
    packed = dk.pack(w)
    with dk.config(threads=3, flush_subnormals=True):
        assert not dk.conv(x, packed, algorithm=algorithm).any()
    assert (w * np.float32(2)).all(), "the caller's floating-point mode was changed"
    with dk.config(threads=3):
        assert_allclose(dk.conv(x[..., :9, :9], packed, algorithm=algorithm), 576e-40, rtol=0.01)
