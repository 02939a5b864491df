"""Faults that other libraries have had in these layers. Each device's tests subclass `Pitfalls`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnkit as dk
from dnnkit.core.dtypes import DTYPES
from tests.activation_cases import ACTIVATIONS, VALUES, check_values

NAN, INF = np.nan, np.inf

each_layout = pytest.mark.parametrize("layout", ["channels_last", "contiguous"])


def signal(values, channels=19, repeats=1):
    """The same on every channel, so that whole vectors and their tails both meet it."""
    return np.tile(np.float32(values), (1, channels, repeats))


class Pitfalls:
    """A subclass has `put(values, layout)`, `fetch(array)`, and may have `options` for every call."""

    options = ()

    def call(self, function, *arguments, layout="channels_last", **options):
        placed = (self.put(each, layout) if isinstance(each, np.ndarray) else each for each in arguments)
        result = function(*placed, **dict(self.options) | options)
        return tuple(map(self.fetch, result)) if isinstance(result, tuple) else self.fetch(result)

    @each_layout
    @pytest.mark.parametrize("length", [3, 40, 5000])
    def test_log_softmax_cancels_nothing(self, layout, length):
        equal = np.full((1, length, 3), 3e7, np.float32)
        assert_allclose(self.call(dk.log_softmax, equal, layout=layout), -np.log(length), rtol=1e-6)
        x = np.full((1, length, 3), -INF, np.float32)
        x[:, 0], x[:, -1] = 0, 20
        y = self.call(dk.log_softmax, x, layout=layout)
        assert_allclose(y[0, [-1, 0, 1], 2], [-2.061154e-9, -20, -INF], rtol=1e-5)

    @each_layout
    @pytest.mark.parametrize("length", [4, 40, 70_000])
    def test_a_masked_entry_gives_zero_and_a_nan_spoils_only_its_row(self, layout, length):
        x = np.full((1, length, 5), -INF, np.float32)
        x[0, -2:, 0], x[0, 1, 2], x[0, 1, 3], x[0, :, 4] = -3e38, NAN, INF, 1e4
        want = np.zeros_like(x)
        want[0, -2:, 0], want[0, :, 2:4], want[0, :, 4] = 0.5, NAN, 1 / length
        assert_allclose(self.call(dk.softmax, x, layout=layout), want, rtol=1e-5)
        with np.errstate(divide="ignore"):
            assert_allclose(self.call(dk.log_softmax, x, layout=layout), np.log(want), rtol=1e-5)

    @each_layout
    def test_sums_are_wider_than_float16(self, layout):
        x = np.full((1, 2, 72, 72), 20, np.float16)
        assert self.call(dk.avg_pool, x, 72, layout=layout).ravel().tolist() == [20, 20]
        assert self.call(dk.avg_pool, x * 3000, 3, layout=layout).min() == 60000
        assert_allclose(self.call(dk.lrn, x[..., :3] * 50, 1, alpha=1, beta=0.5, layout=layout), 1, rtol=1e-3)

    @each_layout
    def test_a_long_sum_keeps_its_small_terms(self, layout):
        x = np.full((1, 2, 600, 500), 0.1, np.float32)
        assert_allclose(self.call(dk.adaptive_avg_pool, x, layout=layout), 0.1, rtol=2e-5)
        x[0, :, 0, 0] = 1
        want = dk.softmax(x.astype(np.float64), (2, 3), algorithm="reference")
        assert_allclose(self.call(dk.softmax, x, (2, 3), layout=layout), want, rtol=2e-5)

    @each_layout
    @pytest.mark.parametrize(
        ("propagate_nan", "values", "indices"),
        [(True, [NAN, NAN, -INF, 7], [1, 2, 4, 6]), (False, [1, 2, -INF, 7], [0, 3, 4, 6])],
    )
    def test_max_pool_of_nan_infinity_and_ties(self, layout, propagate_nan, values, indices):
        x, options = signal([1, NAN, NAN, 2, -INF, -INF, 7, 7], repeats=9), {"propagate_nan": propagate_nan}
        y, found = self.call(dk.max_pool, x, 2, return_indices=True, layout=layout, **options)
        assert_array_equal(y, signal(values, repeats=9))
        assert_array_equal(found, signal(indices, repeats=9) + np.arange(9).repeat(4) * 8)
        assert_array_equal(self.call(dk.max_pool, x, 2, layout=layout, **options), y)

    @each_layout
    @pytest.mark.parametrize("propagate_nan", [True, False])
    @pytest.mark.parametrize("window", [3, (9, 40)], ids=["sliding", "global"])
    def test_an_index_lies_in_its_window_among_few_distinct_values(self, layout, propagate_nan, window):
        x = np.random.default_rng(0).choice(np.float32([-INF, -INF, -INF, 1, NAN]), (1, 6, 9, 40))
        x[0, 0], x[0, 1], x[0, 2], x[0, 3, :5] = -INF, NAN, np.fmax(x[0, 2], -1), -INF
        options = {"padding": int(window == 3), "propagate_nan": propagate_nan}
        want = dk.max_pool(x, window, return_indices=True, algorithm="reference", **options)
        assert_array_equal(self.call(dk.max_pool, x, window, return_indices=True, layout=layout, **options), want)
        assert_array_equal(self.call(dk.max_pool, x, window, layout=layout, **options), want.y)

    @each_layout
    def test_max_pool_backward_ignores_an_index_outside_its_window(self, layout):
        indices = signal([0, 2, 0, -1, 0, 0, 0, 15]).astype(np.int64)
        indices[..., 4:7] = 2**32 + 8, 2**62, -(2**40)
        dx = self.call(
            dk.max_pool_backward, signal([1, 1, NAN, INF, 1, 1, 1, INF]), indices, (1, 19, 16), 2, layout=layout
        )
        assert_array_equal(dx, signal([1, 0, 1] + [0] * 12 + [INF]))

    @each_layout
    def test_ceil_mode_adds_no_window_in_the_padding_and_counts_no_overhang(self, layout):
        options = {"stride": 2, "padding": 1, "ceil_mode": True, "layout": layout}
        assert_array_equal(self.call(dk.max_pool, signal([1, 2, 3, 4, 5]), 2, **options), signal([1, 3, 5]))
        for counted, want in ((True, [3, 9, 6]), (False, [4.5, 9, 12])):
            y = self.call(dk.avg_pool, signal([3, 6, 9, 12]), 3, count_padding=counted, **options)
            assert_allclose(y, signal(want), rtol=1e-6)

    @each_layout
    def test_an_infinity_reaches_only_the_windows_that_hold_it(self, layout):
        x = np.ones((2, 19, 6, 21), np.float32)
        x[0, 0, 0, 0], x[0, -1, -1, -1], x[1, 7, 3, 0] = INF, NAN, 1e18
        options = {"stride": 1, "padding": 1}
        for function, *arguments, extra in (
            (dk.avg_pool, x, 3, options),
            (dk.avg_pool_backward, x, x.shape, 3, options),
            (dk.lrn, x, 3, {}),
            (dk.lrn, x, 3, {"region": "within", "beta": 0.6}),
            (dk.lrn_backward, x, np.ones_like(x), 3, {}),
        ):
            want = function(*arguments, algorithm="reference", **extra)
            assert_allclose(self.call(function, *arguments, layout=layout, **extra), want, rtol=2e-5)

    @each_layout
    def test_an_even_lrn_window_on_either_side(self, layout):
        x = np.tile(np.float32([1, 2, 3])[:, None], (1, 1, 20))
        for extra, want in (("after", [1 / 6, 1 / 7, 3 / 10]), ("before", [1 / 2, 1 / 3, 3 / 14])):
            y = self.call(dk.lrn, x, 2, alpha=2, beta=1, extra=extra, layout=layout)
            assert_allclose(y[0].T, [want] * 20, rtol=1e-6)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
    def test_each_activation_and_its_slope_from_tiny_values_to_the_limits(self, activation, dtype):
        x, tolerance = VALUES.astype(dtype), DTYPES[dtype].tolerance
        y = self.call(dk.activate, x, activation)
        check_values(activation, x, y)
        numbers = ~np.isnan(x)
        for from_output in {False, activation.output_fixes_slope}:
            arguments = np.ones_like(x)[numbers], (y if from_output else x)[numbers], activation
            want = dk.activate_backward(*arguments, from_output=from_output, algorithm="reference")
            dx = self.call(dk.activate_backward, *arguments, from_output=from_output)
            assert_allclose(dx, want, rtol=tolerance, atol=tolerance / 50)

    def test_nan_can_count_as_zero(self):
        x = np.float32([NAN, -INF, 7])
        assert self.call(dk.activate, x, "clipped_relu", propagate_nan=False).tolist() == [0, 0, 6]

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_clipped_output_has_no_slope_however_its_bound_was_rounded(self, dtype):
        x, dy = (np.array(each).astype(DTYPES[dtype].numpy) for each in ([-9, 0, 9], [INF, 1, NAN]))
        for clip in (dk.Activation("clip", -0.7, 0.7), dk.Activation("clip", -0.3, 0.3)):
            y = self.call(dk.activate, x, clip)
            assert self.call(dk.activate_backward, dy, y, clip, from_output=True).tolist() == [0, 1, 0]

    @pytest.mark.parametrize("generator", ["philox", "xorwow"])
    def test_dropout_selects_and_does_not_multiply(self, generator):
        x = np.full(1000, INF, np.float32)
        y, mask = self.call(dk.dropout, x, 0.5, seed=1, generator=generator)
        assert 400 < mask.sum() < 600
        assert_array_equal(y, np.where(mask, INF, 0))
        assert_array_equal(self.call(dk.dropout_backward, x, mask, 0.5), y)
        assert not self.call(dk.dropout_backward, x, mask, 1).any()

    def test_a_given_mask_is_used_and_handed_back(self):
        x, mask = (self.put(each, "contiguous") for each in (np.float32([1, 2, 3]), np.array([True, False, True])))
        y, returned = dk.dropout(x, 0.75, mask=mask, **dict(self.options))
        assert returned is mask
        assert self.fetch(y).tolist() == [4, 0, 12]

    @pytest.mark.parametrize("shape", [(65537, 1, 2), (1, 65537, 2)])
    def test_more_samples_or_channels_than_a_launch_grid_has(self, shape):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        for function, *arguments in ((dk.max_pool, 2), (dk.softmax, 2), (dk.lrn, 3)):
            want = function(x, *arguments, algorithm="reference")
            assert_allclose(self.call(function, x, *arguments, layout="contiguous"), want, rtol=2e-5)
