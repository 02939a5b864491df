"""Faults that batch norms are known for. Each device's tests inherit these, and say how arrays get there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnkit as dk
from dnnkit.core.dtypes import DTYPES
from tests.batch_norm_cases import ALGORITHMS, FUSED, PLANAR, assert_close, draw

each_layout = pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape)


class Pitfalls:
    place = fetch = None

    def put(self, values, layout="contiguous", dtype="float32"):
        values = np.asarray(values).astype(DTYPES[dtype].numpy) if dtype else values
        return self.place(values, layout)[0]

    def against_the_reference(self, x, layout, algorithm, dtype="float32", eps=1e-5):
        x, dy = (each.astype(DTYPES[dtype].numpy) for each in (x, normal(*x.shape[::-1]).T + 0.5))
        sides = []
        for name, put in (("reference", np.asarray), (algorithm, lambda each: self.put(each, layout, dtype))):
            y, saved = dk.batch_norm_training(put(x), eps=eps, algorithm=name)
            sides.append([y, saved.inv_std, *dk.batch_norm_backward(put(dy), put(x), None, saved, algorithm=name)[:3]])
        for name, wanted, found in zip(("y", "inv_std", "dx", "dscale", "dshift"), *sides):
            assert_close(self.fetch(found), wanted, name)
        wide = x.astype(np.float64) - x[-1:, :, -1:, -1:].astype(np.float64)
        centred = wide - wide.mean((0, 2, 3), keepdims=True)
        plain = centred / np.sqrt((centred**2).mean((0, 2, 3), keepdims=True) + eps)
        assert_close(self.fetch(sides[1][0]), plain.astype(x.dtype))

    def test_operands_in_different_layouts(self):
        x = self.put(np.reshape([1, 2, 3, 6, 0, 0, 4, 4], (1, 2, 2, 2)))
        dy = self.put(np.reshape([1, 0, 0, 0, 0, 2, 0, 0], (1, 2, 2, 2)), "channels_last")
        dx, dscale, dshift = map(self.fetch, dk.batch_norm_backward(dy, x)[:3])
        assert_allclose(dshift, [1, 2])
        assert_allclose(dscale, [-1.069043, -1.999998], rtol=1e-6)
        assert_allclose(dx[0, 0].ravel(), [0.248171, -0.209991, -0.133630, 0.095450], atol=1e-6)

    def test_a_mask_read_in_shorter_runs_than_it_was_written_in(self):
        values = draw(PLANAR)
        wanted = dk.batch_norm_backward(
            values["dy"],
            values["x"],
            None,
            dk.batch_norm_training(values["x"], activation="relu", algorithm="reference")[1],
            algorithm="reference",
        )
        x, wider = self.put(values["x"]), self.put(np.pad(values["dy"], [(0, 0)] * 3 + [(0, 2)]))
        found = dk.batch_norm_backward(wider[..., :-2], x, None, dk.batch_norm_training(x, activation="relu")[1])
        for ours, theirs in zip(found[:3], wanted):
            assert_close(self.fetch(ours), theirs)

    def test_variance_beside_a_large_mean(self):
        y, saved = dk.batch_norm_training(self.put([[10000], [10001], [10002], [10003]]))
        assert self.fetch(saved.variance) == 1.25
        assert_allclose(self.fetch(y).ravel(), [-1.341635, -0.447212, 0.447212, 1.341635], rtol=1e-6)

    @each_layout
    def test_a_constant_channel(self, layout):
        y, saved = dk.batch_norm_training(self.put(np.full((3, 8, 5, 7), 1000.1), layout))
        assert_array_equal(self.fetch(saved.variance), 0)
        assert_array_equal(self.fetch(y), 0)

    @each_layout
    @each_algorithm
    def test_hard_distributions(self, layout, algorithm):
        x = normal(4, 8, 24, 24)
        outlier, drift = x.copy(), np.linspace(0, 1e4, 4).reshape(4, 1, 1, 1)
        outlier[0, :, 0, 0] = 1e7
        for hard in (x + 3e5, outlier, x + drift, x * 1e30, x * np.geomspace(1e-12, 1e25, 8).reshape(8, 1, 1)):
            self.against_the_reference(hard, layout, algorithm, eps=0.0)

    @pytest.mark.parametrize(("dtype", "mean", "deviation"), [("float16", 2e4, 1e4), ("float64", 1e9, 1)])
    def test_other_types_beside_a_large_mean(self, dtype, mean, deviation):
        self.against_the_reference(normal(4, 8, 9, 9).clip(-4, 4) * deviation + mean, "channels_last", "auto", dtype)

    @each_layout
    def test_a_nan_stays_in_its_channel(self, layout):
        x = normal(3, 8, 5, 7)
        x[1, 2, 4, 6], x[0, 5, 0, 0] = np.nan, np.inf
        y = self.fetch(dk.batch_norm(self.put(x, layout), activation="relu"))
        assert_array_equal(np.isnan(y), np.broadcast_to(np.isin(np.arange(8), (2, 5)).reshape(8, 1, 1), x.shape))

    @each_algorithm
    def test_an_empty_batch(self, algorithm):
        x, scale = self.put(np.ones((1, 2, 3, 3)))[:0], self.put([1, 1])
        running = {"running_mean": self.put([0, 0]), "running_variance": self.put([1, 1])}
        y, saved = dk.batch_norm_training(x, scale, **running, activation="relu", algorithm=algorithm)
        dx, dscale, dshift, _ = dk.batch_norm_backward(x, x, scale, saved, algorithm=algorithm)
        assert y.shape == dx.shape == (0, 2, 3, 3)
        assert [self.fetch(each).tolist() for each in running.values()] == [[0, 0], [1, 1]]
        assert not any(self.fetch(each).any() for each in (saved.mean, saved.variance, dscale, dshift))

    def test_no_channels(self):
        x = self.put(np.ones((2, 1, 3)))[:, :0]
        y, saved = dk.batch_norm_training(x, activation="relu")
        assert (y.shape, dk.batch_norm_backward(x, x, None, saved)[1].shape) == ((2, 0, 3), (0,))

    @pytest.mark.parametrize("shape", [(65536, 1, 1, 1), (1, 65536, 1, 1)])
    def test_more_than_a_grid_dimension_holds(self, shape):
        mean, variance = self.put(np.ones(shape[1])), self.put(np.full(shape[1], 4))
        y = dk.batch_norm(self.put(np.full(shape, 3)), mean=mean, variance=variance)
        assert_allclose(self.fetch(y), 0.999999, rtol=1e-6)

    @each_layout
    def test_int8(self, layout):
        x = np.random.default_rng(0).integers(-128, 128, (2, 32, 4, 8), np.int8)
        given = {"scale": np.resize([0.5, 3, -1.25], 32), "mean": np.arange(32), "variance": np.full(32, 4)}
        placed = {name: self.put(each) for name, each in given.items()}
        y = self.fetch(dk.batch_norm(self.put(x, layout, None), **placed, eps=0))
        exact = (x - given["mean"][:, None, None]) / 2 * given["scale"][:, None, None]
        assert y.dtype == np.int8
        assert_array_equal(y, np.rint(exact).clip(-128, 127))

    @each_algorithm
    @pytest.mark.parametrize("case", [FUSED, PLANAR], ids=["channels_last", "planar"])
    def test_in_place(self, case, algorithm):
        def run(forward_out=None, backward_out=None):
            a = {name: self.put(draw(case)[name], case.layout) for name in ("x", "residual", "dy")}
            options = {"residual": a["residual"], "activation": "relu", "algorithm": algorithm}
            y, saved = dk.batch_norm_training(a["x"], **options, out=a.get(forward_out))
            if forward_out == "x":
                return [self.fetch(y)]
            gradients = dk.batch_norm_backward(
                a["dy"], a["x"], None, saved, algorithm=algorithm, out=a.get(backward_out)
            )
            return [self.fetch(each) for each in (y, *gradients)]

        apart = run()
        for outs in (("x",), ("residual", "dy"), (None, "x")):
            for found, wanted in zip(run(*outs), apart):
                assert_array_equal(found, wanted)

    @pytest.mark.parametrize("activation", ["relu", "silu"])
    def test_a_batch_spread_over_processes(self, activation):
        values = draw(FUSED.but(x=(5, 40, 3, 3)))
        dy, x, residual = (values.pop(name) for name in ("dy", "x", "residual"))
        shares = [slice(0, 0), slice(0, 2), slice(2, 5)]
        own = [{name: self.put(each) for name, each in values.items()} for _ in shares]
        y, saved = dk.batch_norm_training(x, **values, residual=residual, activation=activation, algorithm="reference")
        dx, dscale, dshift, _ = dk.batch_norm_backward(dy, x, values["scale"], saved, algorithm="reference")

        dys, xs, residuals = (
            [self.put(each, "channels_last")[share] for share in shares] for each in (dy, x, residual)
        )
        merged = dk.merge_statistics(dk.batch_norm_statistics(each) for each in xs)
        forward = [
            dk.batch_norm_training(xs[n], **own[n], residual=residuals[n], activation=activation, statistics=merged)
            for n in range(3)
        ]
        sums = tuple(map(sum, zip(*(dk.batch_norm_backward_sums(dys[n], xs[n], forward[n][1]) for n in range(3)))))
        dxs = [dk.batch_norm_backward(dys[n], xs[n], own[n]["scale"], forward[n][1], sums=sums)[0] for n in range(3)]
        assert merged[2] == 45
        assert_close(np.concatenate([self.fetch(each[0]) for each in forward]), y)
        assert_close(np.concatenate([self.fetch(each) for each in dxs]), dx)
        assert_close(np.stack([self.fetch(each) for each in sums]), np.stack([dscale, dshift]))
        for each in own:
            assert_close(self.fetch(each["running_variance"]), values["running_variance"])

    @pytest.mark.parametrize("constant", [False, True])
    def test_statistics_from_elsewhere(self, constant):
        values = draw(FUSED)
        dy, x, scale = (self.put(values[name]) for name in ("dy", "x", "scale"))
        mean, variance, _ = dk.batch_norm_statistics(x)
        given = {"mean": mean, "variance": variance} if constant else {}
        wanted = dk.batch_norm_backward(dy, x, scale, dk.batch_norm_training(x, scale, **given, eps=0.1)[1])
        for spread in ({"variance": variance}, {"inv_std": (variance + 0.1) ** -0.5}):
            saved = dk.BatchNormSaved(mean, **spread, eps=0.1, constant_statistics=constant)
            for found, same in zip(dk.batch_norm_backward(dy, x, scale, saved)[:3], wanted):
                assert_close(self.fetch(found), self.fetch(same))
        dx, *rest = dk.batch_norm_backward(dy, x, scale, saved, parameter_gradients=False)
        assert rest == [None] * 3
        assert_close(self.fetch(dx), self.fetch(wanted[0]))
