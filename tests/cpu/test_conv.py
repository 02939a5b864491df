"""Every CPU algorithm against the reference, with inputs, outputs and workspace against guard pages."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnkit as dk
from tests.conv_cases import BASE, CASES, DEPTHWISE, GROUPS_OF_4, check, on_cpu, random_cases
from tests.cpu.variants import (
    ISAS,
    candidates_of,
    cheapest_of_each_algorithm,
    check_variants,
    one_of_each_kind,
    results_of_variants,
    share_of,
    without_transforms,
)

# Large enough for several boxes, batches, slabs or segments, with a short one last.
LARGE = {
    "many_rows": BASE.but(x=(2, 32, 45, 37)),
    "many_images": BASE.but(x=(37, 32, 5, 6)),
    "long_row": BASE.but(x=(1, 32, 3, 1201)),
    "long_signal": BASE.but(x=(2, 32, 1301), w=(64, 32, 3)),
    "many_planes": BASE.but(x=(2, 16, 13, 9, 10), w=(32, 16, 3, 3, 3), stride=(2, 1, 1), dilation=(2, 1, 1)),
    "many_planar_rows": BASE.but(x=(2, 70, 31, 45), w=(70, 70, 3, 3), layout="contiguous", residual="out"),
    "deep_with_tails": BASE.but(x=(2, 531, 7, 7), w=(83, 531, 3, 3), residual="out", blend=(0.5, 2.0)),
    "deep_pointwise": BASE.but(x=(1, 2101, 9, 9), w=(70, 2101, 1, 1), padding=0),
    "deep_and_odd_in_bfloat16": BASE.but(x=(1, 531, 7, 7), w=(64, 531, 3, 3), dtype="bfloat16"),
    "long_window": BASE.but(x=(1, 3, 3000), w=(5, 3, 1500)),
    "many_groups": GROUPS_OF_4.but(x=(2, 220, 23, 27), w=(220, 4, 3, 3)),
    "many_wide_groups": BASE.but(x=(2, 160, 13, 11), w=(400, 32, 3, 3)),
    "many_depthwise_channels": DEPTHWISE.but(x=(2, 1419, 9, 10), w=(1419, 1, 3, 3)),
    "many_depthwise_rows": DEPTHWISE.but(x=(2, 32, 45, 301), residual="out"),
    "depthwise_wide_window": DEPTHWISE.but(x=(1, 32, 20, 20), w=(32, 1, 13, 13), padding=6),
}


@pytest.mark.parametrize("name", CASES)
def test_named_cases(name):
    check_variants(CASES[name], share_of(name, 2, cheapest_of_each_algorithm))


@pytest.mark.parametrize("name", ["partial_tiles", "one_output_past_a_block", "odd_channels_bfloat16", "one_pixel"])
def test_every_size_of_tile(name):
    check_variants(CASES[name])


@pytest.mark.parametrize("name", LARGE)
def test_large_cases(name):
    with dk.config(threads=3):
        check_variants(LARGE[name], lambda names: [each for each in one_of_each_kind(names) if each[1] != "unpacked"])


@pytest.mark.parametrize("name", CASES)
def test_nothing_before_an_array_is_touched(name):
    check_variants(CASES[name], cheapest_of_each_algorithm, place=functools.partial(on_cpu, at_end=False))


@pytest.mark.parametrize("isa", ISAS[:-1])
@pytest.mark.parametrize("name", CASES)
def test_other_instruction_sets(name, isa):
    own_code = ("direct", "winograd", *["fft"] * ("odd" in name or "tail" in name))
    with dk.config(max_isa=isa):
        check_variants(CASES[name], lambda names: [n for n in cheapest_of_each_algorithm(names) if n[0] in own_code])


@given(random_cases(), st.sampled_from(ISAS), st.integers(1, 3), st.randoms())
def test_random_cases(case, isa, threads, random):
    with dk.config(max_isa=isa, threads=threads):
        check_variants(case, lambda names: [names[0], random.choice(names)])


@pytest.mark.parametrize("name", CASES)
def test_which_algorithms_accept_each_case(name):
    """So that a lost kernel cannot hide as a case with fewer variants."""
    case, offered = CASES[name], set()

    def run(*args, **kwargs):
        offered.update(algorithm for algorithm, _ in candidates_of(*args, **kwargs)[0])
        dk.conv(*args, **kwargs)

    check(case, run)
    windows, strides = case.w[2:][-2:], np.broadcast_to(case.options.get("stride", 1), len(case.w) - 2)[-2:]
    longer = any(window > max(stride, 2) for window, stride in zip(windows, strides))
    transforms = {"winograd": longer, "fft": max(case.w[2:]) > 1}
    assert offered == {"direct", "implicit_gemm", "gemm", *(name for name in transforms if transforms[name])}


@pytest.mark.parametrize("name", ["many_rows", "deep_with_tails", "many_groups", "many_depthwise_rows"])
def test_the_same_bits_at_every_thread_count(name):
    case, random = LARGE[name], np.random.default_rng(0)
    x, w = (dk.channels_last(random.standard_normal(shape, np.float32)) for shape in (case.x, case.w))
    options, runs = {"padding": 1, "groups": case.x[1] // case.w[1]}, []
    for threads in (1, 2, 3, 8):
        with dk.config(threads=threads):
            results = results_of_variants(x, w, pick=cheapest_of_each_algorithm, **options)
            runs.append([(variant, y.tobytes()) for variant, y in results.items()])
    assert runs[1:] == runs[:-1]


@pytest.mark.parametrize("groups", [1, 4, 8, 24])
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(groups):
    random = np.random.default_rng(0)
    x = dk.channels_last(random.integers(-2, 3, (2, 24, 9, 12)).astype(np.float32))
    w = random.integers(-1, 2, (24, 24 // groups, 3, 3)).astype(np.float32)
    x[0, 1, 4, 4], x[1, -1, 0, 10], x[1, 0, 7, 1], w[3, 0, 0, 0] = np.nan, np.inf, -np.inf, np.inf
    options = {"padding": 1, "stride": (1, 2), "groups": groups}
    expected = dk.conv(x, w, **options, algorithm="reference")
    for name, y in results_of_variants(x, w, **options, pick=without_transforms).items():
        np.testing.assert_array_equal(y, expected, err_msg=str(name))


@pytest.mark.parametrize("layout", [dk.channels_last, np.asarray])
@pytest.mark.parametrize("mode", ["zeros", "replicate", "circular"])
def test_cropped_cells_are_never_read(layout, mode):
    x, w = np.ones((1, 16, 12, 12), np.float32), np.ones((16, 16, 3, 3), np.float32)
    x[:, :, 8:] = x[..., 10:] = np.nan
    options = {"padding": [(1, -4), (1, -2)], "padding_mode": mode}
    expected = dk.conv(x, w, **options, algorithm="reference")
    for name, y in results_of_variants(layout(x), w, **options, pick=one_of_each_kind).items():
        np.testing.assert_allclose(y, expected, rtol=1e-5, equal_nan=False, err_msg=str(name))


@pytest.mark.parametrize("window", [(4096, 1, 1), (512, 3, 3), (1, 127, 127), (1, 1, 131072), (3, 40, 40)], ids=str)
def test_long_sums_of_equal_terms_keep_their_accuracy(window):
    x, w = np.full((1, *window), 0.1, np.float32), np.ones((16, *window), np.float32)
    for name, y in results_of_variants(x, w, pick=one_of_each_kind).items():
        np.testing.assert_allclose(y, 0.1 * x.size, rtol=2e-5, err_msg=str(name))


def test_winograd_keeps_its_accuracy_on_long_sums_of_positive_values():
    random = np.random.default_rng(0)
    x, w = (dk.channels_last(random.random(shape, np.float32)) for shape in ((1, 4096, 8, 8), (16, 4096, 3, 3)))
    w -= 0.5
    expected = dk.conv(x.astype(float), w.astype(float), padding=1, algorithm="reference")
    for name, y in results_of_variants(x, w, padding=1, pick=one_of_each_kind).items():
        assert np.linalg.norm(y - expected) <= 2e-5 * np.linalg.norm(expected), name
