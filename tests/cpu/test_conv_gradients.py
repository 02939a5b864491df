"""Every CPU algorithm for the gradients against the reference, with all memory against guard pages."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnkit as dk
from tests.conv_cases import BASE, DEPTHWISE, GROUPS_OF_4, on_cpu, random_cases, relative_error
from tests.conv_gradient_cases import GRADIENT_CASES, check_bias, check_data, check_transposed, check_weights
from tests.cpu.variants import (
    ISAS,
    cheapest_of_each_algorithm,
    check_variants,
    one_of_each_kind,
    results_of_variants,
    share_of,
    without_transforms,
)

each_direction = pytest.mark.parametrize("check", [check_data, check_weights], ids=["data", "weights"])
ALGORITHMS = ("direct", "implicit_gemm", "gemm", "winograd", "fft")

# Large enough for several boxes, parts, splits, stretches, rounds or tiles, with a short one last.
LARGE = {
    "many_rows": BASE.but(x=(3, 32, 75, 67)),
    "many_strided_rows": BASE.but(x=(2, 32, 75, 67), stride=2, blend=(0.5, 2.0)),
    "odd_batch_in_bfloat16": BASE.but(x=(23, 19, 5, 6), w=(23, 19, 3, 3), dtype="bfloat16"),
    "groups_in_bfloat16": GROUPS_OF_4.but(x=(3, 20, 23, 27), w=(20, 4, 3, 3), dtype="bfloat16", layout="contiguous"),
    "many_images": BASE.but(x=(137, 32, 5, 6), padding_mode="circular"),
    "long_signal": BASE.but(x=(2, 32, 4301), w=(64, 32, 3)),
    "many_planes": BASE.but(x=(2, 16, 13, 9, 10), w=(32, 16, 3, 3, 3), stride=(2, 1, 1), dilation=(3, 1, 1)),
    "one_plane": BASE.but(x=(2, 16, 1, 4, 4), w=(16, 16, 3, 3, 3), packed=True),
    "two_planes_strided": BASE.but(x=(2, 16, 2, 4, 4), w=(16, 16, 3, 3, 3), stride=2, layout="contiguous"),
    "many_planar_rows": BASE.but(x=(2, 70, 31, 45), w=(70, 70, 3, 3), layout="contiguous"),
    "many_channels": BASE.but(x=(2, 275, 7, 7), w=(291, 275, 3, 3), out_layout="contiguous"),
    "many_pointwise_channels": BASE.but(x=(1, 701, 9, 9), w=(1170, 701, 1, 1), padding=0, stride=2),
    "long_window": BASE.but(x=(2, 3, 7000), w=(5, 3, 1100)),
    "wide_window": BASE.but(x=(2, 19, 60, 45), w=(21, 19, 11, 9), padding=(5, 4)),
    "many_groups": GROUPS_OF_4.but(x=(2, 220, 23, 27), w=(220, 4, 3, 3), out_layout="contiguous"),
    "many_depthwise_channels": DEPTHWISE.but(x=(2, 1419, 9, 10), w=(1419, 1, 3, 3)),
    "many_depthwise_rows": DEPTHWISE.but(x=(3, 20, 245, 301), w=(20, 1, 3, 3), stride=(2, 1)),
    "depthwise_wide_window": DEPTHWISE.but(x=(2, 20, 40, 40), w=(20, 1, 13, 13), padding=6),
}


def with_workspace(names):
    return [name for name in one_of_each_kind(names) if name[1] not in ("unpacked", "unbuffered")]


@each_direction
@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_named_cases(name, check):
    case = GRADIENT_CASES[name]
    check_variants(case, share_of(name, 4, lambda names: names[:1]), check)
    check_variants(case, lambda names: names[:1], check, place=functools.partial(on_cpu, at_end=False))


@each_direction
@pytest.mark.parametrize("name", LARGE)
def test_large_cases(name, check):
    with dk.config(threads=3):
        check_variants(LARGE[name], with_workspace, check)


@each_direction
@pytest.mark.parametrize("isa", ISAS[:-1])
@pytest.mark.parametrize("name", ["odd_channels", "groups_of_2", "depthwise_strided", "dense_float16"])
def test_other_instruction_sets(name, isa, check):
    with dk.config(max_isa=isa):
        check_variants(
            GRADIENT_CASES[name], lambda names: [n for n in with_workspace(names) if "gemm" not in n[0]], check
        )


@each_direction
@given(case=random_cases(), isa=st.sampled_from(ISAS), threads=st.integers(1, 3), random=st.randoms())
def test_random_cases(check, case, isa, threads, random):
    with dk.config(max_isa=isa, threads=threads):
        check_variants(case, lambda names: [random.choice([names[0], random.choice(names)])], check)


@pytest.mark.parametrize("direction", ["forward", "data", "weights"])
@pytest.mark.parametrize(
    ("case", "output_padding"),
    [
        (BASE.but(activation="relu", packed=True), 0),
        (BASE.but(stride=2, activation="gelu", blend=(2.0, 0.5)), 1),
        (BASE.but(w=(64, 32, 2, 1), stride=(2, 3), padding=0, layout="contiguous", activation="relu"), (0, 2)),
        (DEPTHWISE.but(stride=2, dilation=3, padding=2, activation="relu", dtype="bfloat16"), 2),
    ],
)
def test_transposed(case, output_padding, direction):
    pick = cheapest_of_each_algorithm if direction == "forward" else lambda names: names[:1]
    check_variants(case, pick, check_transposed, direction=direction, output_padding=output_padding)


@pytest.mark.parametrize("name", [*GRADIENT_CASES, *LARGE])
def test_bias(name):
    check_bias((GRADIENT_CASES | LARGE)[name])


@pytest.mark.parametrize("shape", [(1, 1), (70000, 3), (3, 70000), (5, 1, 3001), (2, 2500, 9)])
@pytest.mark.parametrize("layout", ["channels_last", "contiguous", "spaced"])
def test_bias_of_any_shape(shape, layout):
    dy = np.random.default_rng(0).standard_normal(shape, np.float32) + 1
    with dk.config(threads=3):
        got = dk.conv_backward_bias(on_cpu(dy, layout)[0])
    assert relative_error(got, dy.sum((0, *range(2, dy.ndim)), np.float64)) < 1e-6


@each_direction
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", ["many_rows", "many_groups"])
def test_the_same_bits_at_every_thread_count(name, algorithm, check):
    results = set()

    def run(function, *arguments, **options):
        results.add(function(*arguments, **options).tobytes())

    for threads in (1, 2, 3, 8, 8):
        with dk.config(threads=threads):
            check(LARGE[name], run, algorithm=algorithm)
    assert len(results) == 1


@each_direction
@pytest.mark.parametrize(
    ("algorithm", "limit"),
    [("auto", 0), ("auto", 100_000), ("gemm", 1_500_000), ("fft", 1_000_000), ("winograd", 2_000_000)],
)
def test_a_limit_is_kept(algorithm, limit, check):
    def run(function, *arguments, **options):
        assert dk.plan(function, *arguments, **options).workspace_bytes <= limit
        function(*arguments, **options)

    with dk.config(workspace_limit=limit, threads=8):
        check(LARGE["many_rows"].but(x=(2, 32, 40, 40), blend=(2.0, 1.0)), run, algorithm=algorithm)


def test_padded_gradients_take_few_images_at_a_time_under_a_limit():
    with dk.config(workspace_limit=400_000, threads=2):
        check_data(BASE.but(x=(12, 32, 20, 20), padding_mode="reflect", layout="contiguous"))


def test_cells_that_no_window_reaches_get_zeros():
    for w, dy, options, expected in (
        ([3], [1, 2], {"stride": 2}, [3, 0, 6, 0]),
        ([1, 2, 3, 4, 5], [1, 1], {"stride": 3, "padding": 1}, [2, 3, 5, 7, 3, 4, 5, 0]),
    ):
        arguments = np.float32([[dy]]), np.float32([[w]]), (1, 1, len(expected))
        for name, dx in results_of_variants(*arguments, function=dk.conv_backward_data, **options).items():
            assert dx.ravel().tolist() == expected, name


def test_every_parameter_of_a_transposed_convolution_at_once():
    arguments = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10, 100]]]), np.float32([0.5])
    options = {"stride": 2, "padding": 1, "output_padding": 1, "dilation": 2}
    for name, y in results_of_variants(*arguments, function=dk.conv_transpose, **options).items():
        assert y.ravel().tolist() == [0.5, 12.5, 0.5, 123.5, 0.5, 230.5, 0.5, 300.5], name


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_empty_batch(algorithm):
    x, dy, w = np.ones((0, 2, 5, 5), np.float32), np.ones((0, 1, 5, 5), np.float32), np.ones((1, 2, 3, 3), np.float32)
    options = {"algorithm": algorithm, "padding": 1, "padding_mode": "reflect"}
    assert dk.conv(x, w, **options).shape == dy.shape
    assert dk.conv_backward_data(dy, w, x.shape, **options).shape == x.shape
    assert not dk.conv_backward_weights(dy, x, w.shape, out=np.full_like(w, np.nan), **options).any()
    assert (dk.conv_backward_weights(dy, x, w.shape, out=w, blend=(1, 3), **options) == 3).all()
    assert dk.conv_backward_bias(dy, out=np.float32([np.nan])).tolist() == [0]


@pytest.mark.parametrize("groups", [1, 6, 24])
def test_a_nan_reaches_only_the_gradients_that_it_belongs_to(groups):
    random, options = np.random.default_rng(0), {"stride": (1, 2), "groups": groups, "pick": without_transforms}
    x, dy = (dk.channels_last(random.integers(-2, 3, (2, 24, *s)).astype(np.float32)) for s in ((9, 14), (7, 6)))
    w = random.integers(-1, 2, (24, 24 // groups, 3, 3)).astype(np.float32)
    x[0, 1, 8, 12] = x[1, 5, 3, 13] = x[1, 9, 0, 0] = dy[1, 20, 6, 2] = np.nan
    for function, *arguments in ((dk.conv_backward_data, dy, w, x.shape), (dk.conv_backward_weights, dy, x, w.shape)):
        expected = function(*arguments, stride=(1, 2), groups=groups, algorithm="reference")
        for name, result in results_of_variants(*arguments, function=function, **options).items():
            np.testing.assert_array_equal(result, expected, err_msg=str(name))


@pytest.mark.parametrize("groups", [1, 16])
def test_sums_over_many_equal_pixels_keep_their_accuracy(groups):
    x, dy = (np.broadcast_to(np.full((16, 1, 1), v, np.float32), (3, 16, n, n)) for v, n in ((0.1, 602), (1, 600)))
    arguments, options = (dy, x, (16, 16 // groups, 3, 3)), {"groups": groups, "pick": with_workspace}
    for name, dw in results_of_variants(*arguments, function=dk.conv_backward_weights, **options).items():
        np.testing.assert_allclose(dw, 0.1 * 3 * 600**2, rtol=2e-5, err_msg=str(name))
    np.testing.assert_allclose(dk.conv_backward_bias(x), 0.1 * 3 * 602**2, rtol=2e-5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_sums_of_16_bit_images_stay_in_float32(algorithm):
    """They pass the largest float16."""
    x, dy = np.full((8, 4, 42, 42), 4, np.float16), np.full((8, 4, 40, 40), 4, np.float16)
    dw = dk.conv_backward_weights(dy, x, (4, 4, 3, 3), algorithm=algorithm, out=np.empty((4, 4, 3, 3), np.float32))
    np.testing.assert_allclose(dw, 16 * 8 * 1600, rtol=2e-5)
    np.testing.assert_array_equal(dk.conv_backward_weights(dy, x, dw.shape, algorithm=algorithm, blend=(2**-8, 0)), 800)
    np.testing.assert_array_equal(dk.conv_backward_bias(x * 4, out=np.empty(4, np.float32)), 16 * 8 * 42**2)


def test_one_snapshot_serves_both_directions():
    random = np.random.default_rng(0)
    x, w = (dk.channels_last(random.standard_normal(shape, np.float32)) for shape in ((1, 16, 6, 6), (16, 16, 1, 1)))
    packed = dk.pack(w)
    for function, shape in ((dk.conv, ()), (dk.conv_backward_data, [x.shape]), (dk.conv_transpose, ())):
        assert relative_error(function(x, packed, *shape), function(x, w, *shape, algorithm="reference")) < 1e-6


def test_samples_over_two_gigabytes_apart():
    storage, random = np.zeros(2**31 + 2048, np.float16), np.random.default_rng(0)
    far = np.lib.stride_tricks.as_strided(storage, (2, 4, 8, 8), (2 * (2**31 + 64), 2, 64, 8))
    far[...] = random.standard_normal(far.shape)
    near, w = dk.channels_last(far.copy()), random.standard_normal((4, 4, 3, 3)).astype(np.float16)
    for gradient in (
        lambda a: dk.conv_backward_weights(a, a, w.shape, padding=1),
        lambda a: dk.conv_backward_bias(a),
        lambda a: dk.conv_backward_data(a, w, a.shape, padding=1),
    ):
        np.testing.assert_array_equal(gradient(far), gradient(near))
    dk.conv_backward_data(near, w, far.shape, padding=1, out=far)
    np.testing.assert_array_equal(far, dk.conv_backward_data(near, w, far.shape, padding=1))
