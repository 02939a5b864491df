"""The integer kernels against the reference, bit for bit."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import dnnkit as dk
from dnnkit.backends.gpu import grid, launch
from dnnkit.core import settings as dk_settings
from dnnkit.core.arrays import to_numpy
from dnnkit.dispatch import primitive
from tests import quantized_cases
from tests.gpu.device import HAS_CARD, Declined, place
from tests.quantized_cases import BASE, CASES, DEPTHWISE, GROUPS_OF_4, random_cases

pytestmark = pytest.mark.gpu

ALGORITHMS = ("implicit_gemm", "gemm", "direct")


def check(case, *run, **options):
    quantized_cases.check(case, *run, place=place, fetch=to_numpy, **options)


def on_device(values, dtype):
    return place(np.asarray(values, dtype), "channels_last")[0]


def offers(function, *arrays, **named):
    """Every candidate for that call, as (algorithm, candidate), the cheapest first."""
    problem = dk.plan(function, *arrays, **named, algorithm="reference").problem
    on_gpu = [algorithm for algorithm in primitive.PRIMITIVES[function].algorithms if algorithm.device == "gpu"]
    found = [(each.name, c) for each in on_gpu for c in each.candidates(problem, dk_settings.current())]
    return sorted(found, key=lambda offer: offer[1].seconds)


def run_offer(offer, function, *arrays, **named):
    primitive.PRIMITIVES[function].runners.clear()
    with mock.patch.object(primitive.Primitive, "_choose", lambda *_: offer):
        return function(*arrays, **named)


def using(kernel, rank=0):
    """Holds a call to the variants whose name starts with `kernel`: the cheapest, or the one of that rank."""

    def run(function, *arrays, **named):
        matching = [offer for offer in offers(function, *arrays, **named) if offer[1].variant.startswith(kernel)]
        if len(matching) <= rank:
            raise Declined(kernel)
        return run_offer(matching[rank], function, *arrays, **named)

    return run


# A card compiles each case, so there only the tests below and random ones run, unless the profile is thorough.
is_thorough = settings.default.max_examples > 100
SHARED = [name for name, case in CASES.items() if "accumulate" not in case.options]


@pytest.mark.skipif(HAS_CARD and not is_thorough, reason="compiles hundreds of kernels")
@pytest.mark.parametrize("name", SHARED)
def test_shared_cases(name):
    check(CASES[name])


SMALL = BASE.but(x=(2, 6, 5, 4), w=(10, 3, 3, 2), stride=(1, 2), dilation=(2, 1))
WHOLE_EPILOGUE = {"residual": "out", "activation": "leaky_relu", "bias": "float32", "symmetric": False}
AWKWARD = {
    "contiguous": SMALL.but(layout="contiguous", w_dtype="uint8", **WHOLE_EPILOGUE),
    "transposed": SMALL.but(layout="transposed", w=(34, 3, 3, 2), y_dtype=None),
    "three_dimensions": SMALL.but(
        x=(1, 4, 3, 4, 3), w=(4, 2, 2, 2, 2), stride=1, dilation=1, dtype="int8", y_dtype="bfloat16", layout="spaced"
    ),
    "saturating": SMALL.but(accumulate="int16", w=(10, 3, 3, 3), outlier_bits=7, y_dtype="int32", symmetric=False),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_on_awkward_layers(algorithm, name):
    check(AWKWARD[name], algorithm=algorithm)


def test_saturating_sums_longer_than_a_run():
    check(BASE.but(x=(1, 62, 3, 3), w=(4, 31, 3, 3), y_dtype=None, accumulate="int16"))


RAGGED = BASE.but(x=(3, 64, 7, 9), w=(136, 64, 3, 2), stride=(1, 2), activation="relu", packed=True)
RAGGED_GROUPS = GROUPS_OF_4.but(x=(3, 144, 5, 7), w=(144, 4, 3, 3), activation="relu", packed=True)


@pytest.mark.parametrize(
    ("kernel", "case", "count"),
    [("gather", RAGGED, 5), ("stored", RAGGED.but(w=(24, 32, 3, 2)), 1), ("small_groups", RAGGED_GROUPS, 2)],
    ids=["gather", "stored", "small_groups"],
)
def test_every_tile_variant(kernel, case, count):
    for rank in range(count):
        check(case, using(kernel, rank))
    with pytest.raises(Declined):
        check(case, using(kernel, count))


WALKS = {
    "strided": DEPTHWISE.but(stride=2, dtype="int8", w_dtype="uint8", **WHOLE_EPILOGUE),
    "one_group_of_32": BASE.but(w=(32, 32, 2, 3), padding=[(3, -1), (0, 4)], dilation=(1, 2), y_dtype=None),
    "five_by_five": BASE.but(x=(1, 48, 6, 7), w=(48, 16, 5, 5), out_layout="contiguous", y_dtype="float16"),
    "one_row": BASE.but(w=(32, 8, 1, 3), stride=(1, 3), bias=None),
}


@pytest.mark.parametrize("name", WALKS)
def test_small_groups_on_other_geometries(name):
    check(WALKS[name], using("small_groups"))


@pytest.mark.parametrize("kernel", ["gather", "stored", "small_groups", "plain"])
def test_64_bit_offsets(kernel, monkeypatch):
    monkeypatch.setattr(grid, "_NARROW_LIMIT", 0)
    check(DEPTHWISE.but(x=(2, 16, 4, 5), w=(16, 1, 3, 3), symmetric=False), using(kernel))


def same_as_reference(x, w, *bias, **named):
    got = dk.quantized_conv(x, w, *bias, **named)
    np.testing.assert_array_equal(
        to_numpy(got), to_numpy(dk.quantized_conv(x, w, *bias, **named, algorithm="reference"))
    )
    return to_numpy(got)


UNIT = {"x_scale": 1.0, "x_zero_point": 0, "w_scale": 1.0}


@pytest.mark.parametrize("terms", [256, 1024])
def test_a_sum_and_its_bias_may_pass_int32_and_round_once(terms):
    random = np.random.default_rng(0)
    x, w = random.integers(240, 256, (1, terms, 64)), random.integers(0, 16, (32, terms, 1))
    w[::2] += 240
    bias = random.integers(-(2**31), 2**31, 32)
    bias[:4] = 2**31 - 1, -(2**31), 2**31 - 200, 200 - 2**31
    arrays = on_device(x, np.uint8), on_device(w, np.uint8), on_device(bias, np.int32)
    y = same_as_reference(*arrays, **UNIT, w_zero_point=np.arange(32) % 2 * 255, y_dtype="float32")
    assert y.max() > 2**31 and y.min() < -(2**31)


@pytest.mark.parametrize("y_dtype", ["int8", "int32"])
def test_ties_infinities_and_nan(y_dtype):
    x, w = np.arange(-32, 32).reshape(1, 1, 64), np.ones((8, 1, 1))
    bias = [0, np.inf, -np.inf, np.nan, 2.0**32, -(2.0**32), 250, 2.0**24]
    arrays = on_device(x, np.int8), on_device(w, np.int8), on_device(bias, np.float32)
    y = same_as_reference(*arrays, **UNIT, y_scale=2.0, y_zero_point=3, y_dtype=y_dtype)
    assert y[0, 0, 32:38].tolist() == [3, 3, 4, 5, 5, 5]


def test_the_longest_sum_of_the_largest_products():
    terms = 2**31 // 255**2 // 128 * 128  # in whole steps, which the interpreter is quicker at
    x, w = on_device(np.zeros((1, terms, 1)), np.uint8), on_device(np.full((2, terms, 1), -128), np.int8)
    sums = dk.integer_conv(x, w, x_zero_point=255, w_zero_point=127, algorithm="implicit_gemm")
    assert sums.flatten().tolist() == [terms * 255**2] * 2


@pytest.mark.parametrize("case", [RAGGED, RAGGED_GROUPS], ids=["dense", "groups"])
def test_new_parameters_compile_nothing_and_new_sizes_no_new_kernel(case):
    function, (x, w, bias), named = quantized_cases.draw_call(case)
    w, bias = dk.pack(on_device(w, w.dtype)), on_device(bias, bias.dtype)
    with mock.patch.object(launch, "prepare", wraps=launch.prepare) as prepare:
        same_as_reference(on_device(x, x.dtype), w, bias, **named)
        prepare.reset_mock()
        others = {"x_scale": 0.01, "x_zero_point": 255, "w_zero_point": -128, "w_scale": 1e-3, "y_zero_point": 1}
        same_as_reference(on_device(x, x.dtype), w, bias, **named | others)
        prepare.assert_not_called()

    def kernels(x):
        with mock.patch.object(launch, "prepare") as prepare:
            for _, candidate in offers(function, on_device(x, x.dtype), w, bias, **named):
                candidate.build()
        return {call.args[0].specialisation for call in prepare.call_args_list}

    assert kernels(x) == kernels(x[:1, :, :4, :5])


def test_packed_weights_are_arranged_once_and_others_on_every_call():
    x, w = on_device(np.ones((1, 32, 4)), np.uint8), on_device(np.ones((16, 32, 1)), np.int8)
    packed, options = dk.pack(w), {"algorithm": "implicit_gemm"}
    for scale in (1, 2):
        assert torch.all(dk.integer_conv(x, w.fill_(scale), **options) == 32 * scale)
        assert torch.all(dk.integer_conv(x, packed, **options) == 32)
    assert dk.plan(dk.integer_conv, x, packed, **options).workspace_bytes == 0
    assert dk.plan(dk.integer_conv, x, w, **options).workspace_bytes > w.numel()


def test_packed_weights_serve_different_numbers_of_groups():
    random = np.random.default_rng(0)
    w = dk.pack(on_device(random.integers(-128, 128, (32, 16, 1)), np.int8))
    for groups in (2, 4):
        x = on_device(random.integers(0, 256, (1, 16 * groups, 5)), np.uint8)
        same_as_reference(x, w, groups=groups, **UNIT, y_dtype="float32")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_empty_batch(algorithm):
    x, w = on_device(np.ones((1, 32, 4, 4)), np.uint8), on_device(np.ones((32, 4, 3, 3)), np.int8)
    assert dk.integer_conv(x[:0], w, groups=8, algorithm=algorithm).shape == (0, 32, 2, 2)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_random_cases(algorithm):
    def is_quick(case):
        return HAS_CARD or (math.prod(case.w[1:]) <= 24 and case.x[1] <= 20)

    @settings(max_examples=settings.default.max_examples // 15)
    @given(random_cases().filter(is_quick))
    def test(case):
        check(case, algorithm=algorithm)

    test()
