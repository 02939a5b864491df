"""Integer convolution on the CPU: every variant and instruction set gives the reference's very bits."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.core import settings
from dnnkit.core.arrays import addresses
from dnnkit.dispatch.plan import bind
from dnnkit.ops.quantized.breakdown import breakdown
from tests.conv_cases import on_cpu
from tests.cpu.variants import INTEGER_ISAS
from tests.quantized_cases import BASE, CASES, DEPTHWISE, GROUPS_OF_4, STEM, check, draw_call, random_cases

LARGE = {
    "many_rows": BASE.but(x=(2, 32, 45, 37), residual="out"),
    "many_segments": BASE.but(x=(1, 1030, 5, 5), w=(70, 1030, 3, 3), symmetric=False),
    "many_slabs": GROUPS_OF_4.but(x=(2, 600, 25, 23), w=(600, 4, 3, 3), symmetric=False),
    "many_runs_with_outliers": BASE.but(x=(2, 62, 25, 23), w=(70, 31, 3, 3), accumulate="int16", outlier_bits=6),
    "large_stem": STEM.but(x=(2, 3, 70, 71)),
}
WITHOUT_BYTE_DOTS = INTEGER_ISAS[:2][-1]  # AVX2 or NEON
# Those that differ most from one instruction set to the next.
TILE_CASES = [
    name for name in CASES if name.startswith(("dense_", "groups_", "depthwise_", "stem_", "saturating", "to_"))
]


def each_variant(pick):
    """A `run` for `check` that tries what `pick` takes from the variants, cheapest first. All must agree."""

    def run(function, *args, **named):
        primitive, arrays, options = bind(function, *args, **named)
        problem, current = primitive.problem(primitive.describe(arrays), options), settings.current()
        parameters = problem.parameters(**{name: named[name] for name in primitive.parameters if name in named})
        able = [each for each in primitive.algorithms if each.device == "cpu" and not each.why_not(problem, current)]
        offers = sorted(
            (c.seconds, each.name, c.variant, c) for each in able for c in each.candidates(problem, current)
        )
        out, results = named["out"], {}
        old = out.copy()
        for _, algorithm, variant, candidate in pick(offers):
            out[...] = old
            candidate.build().bind(parameters)(arrays, addresses(arrays))
            results[algorithm, variant] = out.tobytes()
        assert len(set(results.values())) == 1, [name for name, bits in results.items() if bits != out.tobytes()]

    return run


def cheapest_of_each_algorithm(offers):
    return list({offer[1]: offer for offer in reversed(offers)}.values())


@pytest.mark.parametrize("name", CASES)
def test_named_cases(name):
    check(CASES[name])
    check(CASES[name], place=functools.partial(on_cpu, at_end=False))


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.endswith(("asymmetric", "saturating", "tails", "strided"))]
)
def test_each_algorithm(name):
    check(CASES[name], each_variant(cheapest_of_each_algorithm))


@pytest.mark.parametrize("name", ["one_output_past_a_block", "whole_vectors_of_groups_of_32", "groups_residual"])
def test_every_variant(name):
    check(CASES[name], each_variant(list))


@pytest.mark.parametrize("name", LARGE)
def test_large_cases(name):
    with dk.config(threads=3):
        check(LARGE[name], each_variant(cheapest_of_each_algorithm))


@pytest.mark.parametrize("isa", INTEGER_ISAS[:-1])
@pytest.mark.parametrize(
    "name", [n for n in TILE_CASES if n.endswith(("symmetric", "signed", "residual", "outliers", "32"))]
)
def test_other_instruction_sets(name, isa):
    with dk.config(max_isa=isa):
        check(CASES[name])


@given(random_cases(), st.sampled_from(INTEGER_ISAS), st.integers(1, 3), st.randoms())
def test_random_cases(case, isa, threads, random):
    with dk.config(max_isa=isa, threads=threads):
        check(case, each_variant(lambda offers: [random.choice(offers)]))


@pytest.mark.parametrize("isa", INTEGER_ISAS)
@pytest.mark.parametrize("groups", [1, 32])
def test_no_pair_of_products_saturates(isa, groups):
    def pointwise(x, w):
        x, w = np.tile(x, groups).reshape(1, -1, 1), np.tile(w, (2 * groups, 1))[..., None]
        with dk.config(max_isa=isa):
            return set(dk.integer_conv(x, w, groups=groups).flat)

    assert pointwise(np.uint8([255, 255]), np.int8([127, 127])) == {64770}
    assert pointwise(np.int8([-128, 127]), np.int8([-127, 1])) == {16383}


@pytest.mark.parametrize("isa", INTEGER_ISAS[1:])
@pytest.mark.parametrize("algorithm", ["direct", "gemm"])
def test_sums_on_either_side_of_16_bits(isa, algorithm):
    """Inputs in proportion to the weights reach the bound that 16-bit sums rely on. Each image has one such step."""
    random, levels = np.random.default_rng(0), np.arange(256)
    w = random.integers(-3, 4, (64, 32, 3), np.int8)
    x = np.zeros((256, 32, 3), np.uint8)
    with dk.config(max_isa=isa):
        for tap, weight, channels in ((0, 16, np.r_[:32]), (1, -128, np.r_[2:32:4, 3:32:4]), (2, 127, np.r_[28, 29])):
            x[...], w[17 * tap + 5, :, tap] = 0, 0
            x[:, channels, tap], w[17 * tap + 5, channels, tap] = levels[:, None], weight
            for images in (x, x[random.permutation(256)]):
                y = dk.integer_conv(images, w, algorithm=algorithm)
                np.testing.assert_array_equal(y[..., 0], np.einsum("nct,kct->nk", images, w, dtype=int))


@pytest.mark.parametrize("name", ["many_rows", "many_segments"])
def test_small_codes_with_a_few_large_ones(name):
    function, (x, *rest), named = draw_call(LARGE[name].but(residual=None, y_dtype=None))
    x[...] = np.where(np.random.default_rng(0).random(x.shape) < 0.002, x, x // 32)
    expected = function(x, *rest, **named, algorithm="reference")
    for algorithm in ("direct", "gemm"):
        np.testing.assert_array_equal(function(x, *rest, **named, algorithm=algorithm), expected)


WINOGRAD_CASES = ["partial_tiles", "odd_channels", "one_output_past_a_block", "dense_signed", "dense_unsigned_weights"]


@pytest.mark.parametrize("name", WINOGRAD_CASES)
def test_winograd(name):
    with dk.config(max_isa="portable" if name == "odd_channels" else WITHOUT_BYTE_DOTS):
        check(CASES[name], algorithm="winograd")


def test_winograd_is_exact_up_to_its_most_inputs():
    """The first image and filter give the largest sum, and the others the largest transformed values."""
    signs = np.outer([1, -1, 1, -1], [1, 1, -1, -1, 1, 1])
    x = np.stack([np.full((4, 6), 255), 255 * (signs > 0), 255 * (signs < 0)]).astype(np.uint8)[:, None].repeat(457, 1)
    w = np.int8([-128, 127]).reshape(2, 1, 1, 1) * np.ones((457, 3, 3), np.int8)
    with dk.config(max_isa=WITHOUT_BYTE_DOTS):
        y = dk.integer_conv(x[:, 1:], w[:, 1:], algorithm="winograd")
        with pytest.raises(dk.Unsupported, match="up to 456 input channels, got 457"):
            dk.integer_conv(x, w, algorithm="winograd")
    np.testing.assert_array_equal(y, dk.integer_conv(x[:, 1:], w[:, 1:], algorithm="reference"))


@pytest.mark.parametrize("isa", INTEGER_ISAS)
def test_every_pair_of_codes(isa):
    for x_type, w_type in ((np.uint8, np.int8), (np.int8, np.uint8)):
        x, w = (np.arange(256).astype(each) for each in (x_type, w_type))
        with dk.config(max_isa=isa):
            y = dk.integer_conv(np.tile(x, (1, 4, 1)), np.tile(w[:, None, None], (1, 4, 1)))
        np.testing.assert_array_equal(y[0], 4 * np.outer(w.astype(int), x))


def test_the_largest_sum_that_fits_and_a_bias_beyond_it():
    terms = (2**31 - 1) // (255 * 255)
    x, w = np.zeros((1, terms, 1), np.uint8), np.full((1, terms, 1), -128, np.int8)
    zero_points = {"x_zero_point": 255, "w_zero_point": 127}
    assert dk.integer_conv(x, w, **zero_points).item() == terms * 255 * 255
    y = dk.quantized_conv(x, w, np.int32([2**31 - 1]), **zero_points, x_scale=1, w_scale=1, y_dtype="float32")
    assert y.item() == pytest.approx(terms * 255 * 255 + 2**31 - 1, rel=2e-7)


def test_a_bias_that_could_overflow_is_rounded_once():
    function, (x, w, bias), named = draw_call(CASES["groups_to_float"].but(activation=None))
    bias[::2], bias[1::4] = 2**31 - 1, -(2**31)
    np.testing.assert_array_equal(function(x, w, bias, **named), function(x, w, bias, **named, algorithm="reference"))


@pytest.mark.parametrize("isa", INTEGER_ISAS)
@pytest.mark.parametrize("y_dtype", ["uint8", "int8", "int32"])
def test_ties_go_to_even_before_the_zero_point_and_extremes_saturate(isa, y_dtype):
    bias = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e5, -1e5, 3e9, -3e9, np.inf, -np.inf, np.nan])
    x, w, lowest, highest = (
        np.zeros((1, 1, 1), np.uint8),
        np.ones((12, 1, 1), np.int8),
        np.iinfo(y_dtype).min,
        np.iinfo(y_dtype).max,
    )
    with dk.config(max_isa=isa):
        y = dk.quantized_conv(
            x, w, bias, x_scale=1, x_zero_point=0, w_scale=1, y_scale=1, y_zero_point=7, y_dtype=y_dtype
        )
    large = min(100007, highest), max(-99993, lowest)
    assert y.ravel().tolist() == [7, 9, 9, 7, 5, *large, highest, lowest, highest, lowest, lowest]


@pytest.mark.parametrize("case", [STEM, GROUPS_OF_4, DEPTHWISE, BASE.but(x=(1, 32, 56, 56), layout="contiguous")])
def test_only_the_unfused_workspace_grows_with_the_batch(case):
    function, (x, w, bias), named = draw_call(case)

    def workspace(algorithm, batch):
        with dk.config(threads=4):
            return dk.plan(
                function, np.repeat(x, batch, 0), dk.pack(w), bias, **named, algorithm=algorithm
            ).workspace_bytes

    for algorithm in ("direct", "implicit_gemm"):
        assert workspace(algorithm, 1) == workspace(algorithm, 50)
    assert workspace("gemm", 50) > 5 * workspace("gemm", 1)


@pytest.mark.parametrize(
    ("algorithm", "absent"), [("direct", "im2col"), ("implicit_gemm", "im2col"), ("gemm", "packing")]
)
def test_a_breakdown_computes_the_same_and_has_each_phase(algorithm, absent):
    _, arrays, named = draw_call(CASES["dense_asymmetric"])
    expected = dk.integer_conv(*arrays, **named)
    phases = breakdown(*arrays, **named, algorithm=algorithm, out=(out := np.zeros_like(expected)))
    np.testing.assert_array_equal(out, expected)
    assert list(phases) == ["im2col", "packing", "kernel", "postprocessing"]
    assert [name for name, seconds in phases.items() if not seconds] == [absent]
