"""Checks of copy, arithmetic, quantized_add and resample that every device goes through.

Each distinct case compiles a kernel, so HYPOTHESIS_PROFILE=thorough has most of the combinations.
"""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnkit as dk
from dnnkit.core.dtypes import ARRAY_DTYPES
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.arithmetic.problem import INTEGER_OPERATIONS, NUMBERS, OPERATIONS
from dnnkit.ops.arithmetic.quantized import quantized_add
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample
from tests.conv_cases import LAYOUTS
from tests.effort import THOROUGH

LAST, PLANAR, SLICE, SPACED, TRANSPOSED = LAYOUTS
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5, math.inf, -math.inf, math.nan]


def some(usual, every):
    return list(every) if THOROUGH else usual


def typed(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(ARRAY_DTYPES[dtype].numpy)


def drawn(shape, dtype, seed=0):
    random, kind = np.random.default_rng(seed), ARRAY_DTYPES[dtype]
    values = random.integers(*kind.limits, shape, endpoint=True) if kind.is_integer else random.normal(0, 2, shape)
    return typed(values, dtype)


def edges(dtype):
    """Values at which some conversion or operation changes its ways."""
    if (kind := ARRAY_DTYPES[dtype]).is_integer:
        lowest, highest = kind.limits
        values = [lowest, lowest + 1, -129, -7, -1, 0, 1, 2, 7, 128, 256, 2**24 + 2**16 + 1, 2**32, highest]
        return typed([value for value in values if lowest <= value <= highest], dtype)
    bounds = [127.9, 128, 255.5, 256, 65519, 65520, 2.0**31, 2.0**31 - 1, 2.0**63, 1e300, 1e-7, 1e-300]
    near_ties = [1 + 2.0**-bits + nudge for bits in (8, 11, 24) for nudge in (-(2.0**-40), 0, 2.0**-40)]
    return typed(SPECIAL + [sign * value for value in bounds + near_ties for sign in (1, -1)], dtype)


def comparable(array):
    return array.astype(np.float64) if array.dtype.name == "bfloat16" else array


# The shape, the type, and the layouts of x and out.
COPIES = {
    "no_dimensions": ((), "float64", LAST, LAST),
    "empty": ((2, 0, 3), "float32", LAST, PLANAR),
    "odd_run": ((3, 7, 5, 9), "uint8", LAST, LAST),
    "into_a_channel_slice": ((2, 22, 3, 5), "bfloat16", LAST, SLICE),
    "out_of_gaps": ((2, 9, 3, 5), "int64", SPACED, LAST),
    "to_planar": ((2, 19, 5, 7), "float32", LAST, PLANAR),
    "to_channels_last": ((2, 70, 17, 19), "int8", PLANAR, LAST),
    "three_channels_to_planar": ((2, 3, 7, 9), "float16", LAST, PLANAR),
    "three_channels_to_last": ((2, 3, 7, 9), "float32", PLANAR, LAST),
    "three_channels_to_a_slice": ((2, 3, 7, 9), "float32", PLANAR, SLICE),
    "seven_dimensions": ((2, 3, 2, 3, 2, 3, 5), "bool", TRANSPOSED, PLANAR),
}
CONVERSIONS = some(
    [
        *[("float64", "bfloat16"), ("float64", "float16"), ("float32", "int32"), ("float16", "uint8")],
        *[("float64", "int64"), ("int32", "bfloat16"), ("int8", "int64"), ("int64", "bool"), ("uint8", "float32")],
    ],
    itertools.permutations(ARRAY_DTYPES, 2),
)
OPERATED = some(
    [
        *[("subtract", "bfloat16"), ("divide", "float32"), ("maximum", "float16"), ("minimum", "float64")],
        *[("prelu", "float32"), ("multiply", "int8"), ("maximum", "uint8"), ("divide", "int32"), ("divide", "int64")],
    ],
    (
        (operation, dtype.name)
        for dtype in NUMBERS
        for operation in (INTEGER_OPERATIONS if dtype.is_integer else OPERATIONS)
        if operation != "power"
    ),
)
# The shapes of a and b, and the layouts of those and of out.
BROADCASTS = {
    "no_dimensions": ((), (), LAST, LAST),
    "empty": ((2, 0, 3), (3,), LAST, LAST),
    "scalar": ((2, 5, 3, 7), (), LAST, LAST),
    "three_channels": ((2, 3, 9, 7), (3, 1, 1), LAST, LAST),
    "many_channels": ((2, 131, 3, 2), (1, 131, 1, 1), LAST, SLICE),
    "planar_channels": ((2, 5, 7, 7), (5, 1, 1), PLANAR, PLANAR),
    "both_ways_into_another_layout": ((2, 1, 3, 1, 2, 9), (5, 1, 4, 1, 9), PLANAR, LAST),
}
# The shape, the axis, the outputs, the taps, the type, and the layouts of x and out.
RESAMPLINGS = {
    "rows": ((2, 37, 5, 4), 2, 7, None, "int8", LAST, SLICE),
    "columns": ((2, 3, 5, 11), -1, 19, None, "int64", PLANAR, PLANAR),
    "one_output": ((2, 5, 3, 4), 1, 1, None, "float16", LAST, LAST),
    "no_outputs": ((2, 5), 1, 0, None, "bool", LAST, LAST),
    "weighted_rows_of_three": ((2, 3, 5, 6), 3, 11, 2, "float32", LAST, LAST),
    "weighted_columns": ((2, 3, 5, 11), 3, 21, 4, "bfloat16", PLANAR, PLANAR),
    "weighted_into_another_layout": ((2, 9, 5, 3, 2, 3), 2, 4, 3, "float64", TRANSPOSED, LAST),
    "no_taps": ((2, 3, 5, 6), 3, 11, 0, "float32", LAST, LAST),
}


def named(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


class Checks:
    """A device supplies `place(values, layout)`, which gives a guarded view and its storage, and `fetch(array)`."""

    def put(self, values, layout=PLANAR):
        return self.place(values, layout)[0]

    def into(self, function, like, layout, *arguments, **options):
        """The result in an `out` that starts as rubbish. Nothing around it may change."""
        rubbish = np.ones(like.shape, bool) if like.dtype == bool else np.full(like.shape, 77).astype(like.dtype)
        out, storage = self.place(rubbish, layout)
        before = self.fetch(storage).tobytes()
        assert function(*arguments, **options, out=out) is out
        found = self.fetch(out).copy()
        out[...] = self.put(rubbish)
        assert self.fetch(storage).tobytes() == before
        return found

    def check_copy(self, shape, dtype, layout, out_layout):
        x = drawn(shape, dtype)
        if dtype != "bool":  # Any bits, signalling NaNs among them.
            x = np.frombuffer(np.random.default_rng(0).bytes(x.nbytes), x.dtype).reshape(shape)
        assert self.into(copy, x, out_layout, self.put(x, layout)).tobytes() == x.tobytes()

    @named(COPIES)
    def test_a_copy_keeps_every_bit(self, case):
        self.check_copy(*case)

    def test_a_copy_fills(self):
        expected = np.full((2, 21, 3, 5), 1.5, np.float32)
        filling = self.broadcast(self.put(typed([1.5], "float32")), expected.shape)
        assert_array_equal(self.into(copy, expected, SLICE, filling), expected)

    @pytest.mark.parametrize(
        ("groups", "each", "dtype"),
        some(
            [(4, 34, "float32"), (3, 28, "uint8")],
            itertools.product(range(2, 10), (5, 28, 136), ("uint8", "float16", "float32", "float64")),
        ),
    )
    def test_a_copy_shuffles_channels(self, groups, each, dtype):
        x = drawn((2, 3, 5, groups, each), dtype)
        expected = x.swapaxes(3, 4)
        assert_array_equal(self.into(copy, expected, PLANAR, self.put(x).swapaxes(3, 4)), expected)

    @pytest.mark.parametrize(("source", "result"), CONVERSIONS)
    def test_a_copy_converts(self, source, result):
        x = np.concatenate([edges(source), drawn(40, source)])
        expected = copy(x, dtype=result, algorithm="reference")
        assert_array_equal(comparable(self.into(copy, expected, PLANAR, self.put(x))), comparable(expected))

    @pytest.mark.parametrize("channels", some([3], (2, 3, 8, 21)))
    def test_a_copy_converts_as_it_transposes(self, channels):
        x = drawn((2, channels, 7, 9), "uint8")
        assert_array_equal(self.into(copy, typed(x, "float32"), PLANAR, self.put(x, LAST)), x)

    @pytest.mark.parametrize(("operation", "dtype"), OPERATED)
    def test_each_operation(self, operation, dtype):
        values = np.concatenate([edges(dtype)[: len(SPECIAL)], drawn(12, dtype)])
        a, b = (each.ravel() for each in np.meshgrid(values, values))
        expected = arithmetic(a, b, operation, algorithm="reference")
        found = self.into(arithmetic, expected, PLANAR, self.put(a), self.put(b), operation)
        assert_array_equal(comparable(found), comparable(expected))

    @pytest.mark.parametrize("dtype", some(["float32"], ("float32", "float64")))
    def test_powers_are_those_of_c(self, dtype):
        limits = np.finfo(dtype)
        bases = typed([*SPECIAL, 1.0001, 0.9, 17.3, 1e-30, 1e30, limits.tiny / 8], dtype)
        exponents = typed([*SPECIAL, 8, 9, 0.3, -30.7, 700, 2.0**24 - 1, 1e20], dtype)
        a, b = (each.ravel() for each in np.meshgrid(bases, exponents))
        with np.errstate(all="ignore"):
            expected = typed(np.power(a.astype(np.float64), b.astype(np.float64)), dtype)
        together = self.into(arithmetic, a, PLANAR, self.put(a), self.put(b), "power")
        singly = [arithmetic(self.put(bases), self.put(typed([each], dtype)), "power") for each in exponents]
        for found in (together, np.concatenate([self.fetch(each) for each in singly])):
            rtol = 1e-6 if dtype == "float32" else 1e-12
            assert_allclose(found, expected, rtol=rtol, atol=limits.smallest_subnormal)
            assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))

    @named(BROADCASTS)
    def test_broadcasting(self, case):
        a_shape, b_shape, layout, out_layout = case
        a, b = drawn(a_shape, "float32"), drawn(b_shape, "float32", 1)
        arrays = self.put(a, layout), self.put(b, layout)
        assert_array_equal(self.into(arithmetic, a + b, out_layout, *arrays, "add"), a + b)

    @pytest.mark.parametrize("place", [0, 1])
    def test_arithmetic_in_place_with_an_activation(self, place):
        a, b = drawn(333, "float16"), drawn(333, "float16", 1)
        arrays = self.put(a), self.put(b)
        arithmetic(*arrays, "subtract", activation=dk.Activation("clip", -1, 2), out=arrays[place])
        assert_array_equal(self.fetch(arrays[place]), np.clip(a - b, -1, 2))

    @pytest.mark.parametrize(
        ("types", "activation"),
        some(
            [(("uint8",) * 3, "relu"), (("int8", "uint8", "int8"), None)],
            itertools.product(itertools.product(("uint8", "int8"), repeat=3), (None, "relu", "clipped_relu")),
        ),
    )
    def test_codes_add_as_the_three_steps_do(self, types, activation):
        a, b = drawn((2, 5, 23, 19), types[0]), drawn((2, 5, 23, 19) if activation else (5, 1, 1), types[1], 1)
        zero_points = [-3 if dtype == "int8" else 121 for dtype in types]
        for scales in ((0.02, 0.03, 0.04), (0.1, 0.3, 0.2), (3e37, 3e37, 1e-30)):  # ties, and sums that overflow
            with np.errstate(all="ignore"):
                total = sum(dk.dequantize(*each, algorithm="reference") for each in zip((a, b), scales, zero_points))
            total = dk.activate(total, activation, algorithm="reference")
            expected = dk.quantize(total, scales[2], zero_points[2], types[2], algorithm="reference")
            options = {f"{name}_scale": scale for name, scale in zip("aby", scales)} | {"activation": activation}
            options |= {f"{name}_zero_point": zero_point for name, zero_point in zip("aby", zero_points)}
            arrays = self.put(a, LAST), self.put(b, LAST)
            assert_array_equal(quantized_add(a, b, **options, y_dtype=types[2], algorithm="reference"), expected)
            assert_array_equal(self.into(quantized_add, expected, LAST, *arrays, **options), expected)
            if types[0] == types[2]:
                assert_array_equal(self.fetch(quantized_add(*arrays, **options, out=arrays[0])), expected)

    def check_resampling(self, shape, axis, outputs, taps, dtype, layout, out_layout):
        x, size, random = drawn(shape, dtype), shape[axis], np.random.default_rng(0)
        index_dtype = np.int32 if outputs % 4 == 1 else np.int64
        indices = random.integers(-size - 2, size + 2, outputs if taps is None else (outputs, taps), index_dtype)
        indices.flat[1:3] = np.iinfo(index_dtype).min, np.iinfo(index_dtype).max
        weights = None if taps is None else drawn(indices.shape, ARRAY_DTYPES[dtype].accumulator.name)
        expected = resample(x, indices, weights, axis=axis, algorithm="reference")
        tables = self.put(indices, SPACED), None if weights is None else self.put(weights, TRANSPOSED)
        found = self.into(resample, expected, out_layout, self.put(x, layout), *tables, axis=axis)
        tolerance = 0 if taps is None else ARRAY_DTYPES[dtype].tolerance
        assert_allclose(comparable(found), comparable(expected), rtol=tolerance, atol=tolerance)
        if taps is None:
            assert found.tobytes() == expected.tobytes()

    @named(RESAMPLINGS)
    def test_resampling(self, case):
        self.check_resampling(*case)

    @pytest.mark.skipif(not THOROUGH, reason="compiles hundreds of kernels")
    @pytest.mark.parametrize(("layout", "out_layout"), list(itertools.product(LAYOUTS, LAYOUTS)))
    def test_every_pair_of_layouts(self, layout, out_layout):
        for shape, dtype in (((2, 35, 5, 9), "float32"), ((1, 3, 17, 6), "float16"), ((3, 2, 1, 4), "float64")):
            self.check_copy(shape, dtype, layout, out_layout)
            self.test_broadcasting((shape, (shape[1], 1, 1), layout, out_layout))
            for axis in range(4):
                self.check_resampling(shape, axis, 9 + axis, (None, 2)[axis % 2], dtype, layout, out_layout)
