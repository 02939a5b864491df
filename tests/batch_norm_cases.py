"""Calls of batch norm to test on every device, and the check of all their results against the reference."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES, DTYPES
from tests.im2col_cases import on_cpu

LAYOUTS = ("channels_last", "contiguous", "sliced", "spaced", "reversed")
ALGORITHMS = ("single_pass", "two_stage")


@dataclass(frozen=True)
class Case:
    x: tuple[int, ...]
    layout: str = "channels_last"
    others: str | None = None  # the layout of the residual, dy and the results, if not that of x
    axes: tuple[int, ...] | None = None
    dtype: str = "float32"
    dy_dtype: str | None = None
    parameter_dtype: str = "float32"
    parameter_layout: str = "contiguous"
    affine: tuple[str, ...] = ("scale", "shift")
    given: bool = False
    residual: bool = False
    activation: Any = None

    but = replace

    @property
    def kept(self):
        return tuple(size for d, size in enumerate(self.x) if (d == 1 if self.axes is None else d not in self.axes))


PLAIN = Case((3, 40, 5, 7))
FUSED = PLAIN.but(residual=True, activation="relu")
PLANAR = FUSED.but(x=(3, 5, 6, 7), layout="contiguous")

CASES = {
    "plain": PLAIN,
    "plain_planar": PLAIN.but(layout="contiguous"),
    "fused": FUSED,
    "fused_planar": PLANAR,
    "fused_planar_vectors": PLANAR.but(x=(3, 5, 4, 8), dtype="float16"),
    **{dtype: FUSED.but(dtype=dtype) for dtype in ("float16", "bfloat16")},
    "float64": FUSED.but(dtype="float64", parameter_dtype="float64"),
    "planar_bfloat16": PLANAR.but(dtype="bfloat16"),
    "planar_float64": PLANAR.but(dtype="float64", parameter_dtype="float64"),
    "mixed_types": FUSED.but(dtype="float16", parameter_dtype="float16", dy_dtype="float32"),
    "three_channels": FUSED.but(x=(2, 3, 9, 8)),
    "one_channel": FUSED.but(x=(2, 1, 9, 8)),
    "matrix": FUSED.but(x=(9, 21)),
    "line": PLANAR.but(x=(2, 3, 75)),
    "volume": FUSED.but(x=(2, 11, 3, 2, 5)),
    "per_activation": PLANAR.but(x=(6, 3, 4, 5), axes=(0,)),
    "per_activation_channels_last": FUSED.but(x=(6, 10, 2, 3), axes=(0,)),
    "alternating_axes": PLANAR.but(x=(3, 2, 4, 3, 5), axes=(0, 2, 4)),
    "inner_axes_kept": PLANAR.but(x=(3, 4, 2, 3, 9), axes=(1, 3), others="spaced"),
    "every_axis": PLANAR.but(axes=(0, 1, 2, 3)),
    "no_scale": FUSED.but(affine=("shift",)),
    "no_parameters": PLANAR.but(affine=(), residual=False),
    "strided_parameters": FUSED.but(parameter_layout="spaced"),
    "given": FUSED.but(given=True),
    "given_planar": PLANAR.but(given=True, activation=None),
    "leaky": FUSED.but(activation=dk.Activation("leaky_relu", 0.2), residual=False),
    "clipped": PLANAR.but(activation=dk.Activation("clipped_relu", 1.5)),
    "recomputed": FUSED.but(activation="silu"),
    "recomputed_planar": PLANAR.but(activation="gelu", residual=False),
    "sliced": FUSED.but(layout="sliced"),
    "spaced": PLANAR.but(layout="spaced"),
    "planar_beside_channels_last": PLANAR.but(others="channels_last"),
    "channels_last_beside_planar": FUSED.but(others="contiguous"),
}

# Several blocks and several parts, with short ones last.
LARGE = {
    "many_rows": FUSED.but(x=(3, 24, 41, 37)),
    "many_channels": FUSED.but(x=(2, 1100, 9, 9)),
    "long_runs": PLANAR.but(x=(3, 3, 95, 97)),
    "many_short_runs": PLANAR.but(x=(70, 37, 3, 5)),
}


@st.composite
def random_cases(draw, layouts=LAYOUTS):
    shape = draw(st.lists(st.integers(1, 4), min_size=2, max_size=5))
    shape[draw(st.integers(0, len(shape) - 1))] = draw(st.integers(1, 40))
    axes = sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    shape[axes[0]] += 5  # With two or three elements a channel, dx is nearly 0, and only its rounding is left.
    dtype, layout = draw(st.sampled_from(list(DTYPES))), st.sampled_from(layouts)
    return Case(
        tuple(shape),
        draw(layout),
        draw(st.none() | layout),
        tuple(axes),
        dtype,
        parameter_dtype=draw(st.sampled_from([dtype, "float32"])),
        affine=draw(st.sampled_from([(), ("scale",), ("scale", "shift")])),
        given=draw(st.booleans()),
        residual=draw(st.booleans()),
        activation=draw(st.sampled_from([None, "relu", "leaky_relu", "elu"])),
    )


def assert_close(found, wanted, name="", tolerance=None):
    """By the promised relative L2 error for the type of `found`."""
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
    tolerance = tolerance or ALL_DTYPES[found.dtype.name].tolerance
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted), name


def draw(case):
    random = np.random.default_rng(0)

    def normal(shape, dtype, mean=0.0, deviation=1.0):
        return np.array(random.normal(mean, deviation, shape), DTYPES[dtype].numpy)

    values = {"x": normal(case.x, case.dtype, 3, 2), "dy": normal(case.x, case.dy_dtype or case.dtype, 0.3)}
    if case.residual:
        values["residual"] = normal(case.x, case.dtype)
    statistics = ("mean", "variance") if case.given else ("running_mean", "running_variance")
    for name, mean in {**dict.fromkeys(case.affine, 0.7), **dict.fromkeys(statistics, 3.0)}.items():
        values[name] = normal(case.kept, case.parameter_dtype, mean, 0.5)
    return values


def results_of(case, algorithm, place, fetch):
    """Forward and backward. Of y and dx it gives the storage, whose gaps must still hold their bytes."""
    values, others = draw(case), case.others or case.layout
    layouts = {"x": case.layout, "dy": others, "residual": others}
    arrays = {name: place(each, layouts.get(name, case.parameter_layout))[0] for name, each in values.items()}
    (y, y_storage), (dx, dx_storage) = (place(np.full_like(values[name], np.nan), others) for name in ("x", "dy"))
    dy, options = arrays.pop("dy"), {"axes": case.axes, "activation": case.activation, "algorithm": algorithm}

    _, saved = dk.batch_norm_training(**arrays, **options, out=y)
    gradients = dk.batch_norm_backward(dy, arrays["x"], arrays.get("scale"), saved, algorithm=algorithm, out=dx)
    found = {name: arrays.pop(name, None) for name in ("running_mean", "running_variance")}
    found |= {"y": y, "inference": dk.batch_norm(**arrays, **options)}
    found |= {name: getattr(saved, name) for name in ("mean", "variance", "inv_std")}
    found |= dict(zip(("dx", "dscale", "dshift", "dresidual"), gradients))
    found = {name: np.array(fetch(each)) for name, each in found.items() if each is not None}
    for name, storage in (("y", y_storage), ("dx", dx_storage)):
        np.testing.assert_array_equal(fetch(storage), fetch(place(found[name], others)[1]))
    return found


def check(case, algorithm="auto", place=on_cpu, fetch=np.asarray):
    """`place(values, layout)` puts an array on the device and gives it with its storage; `fetch` brings one back."""
    wanted, found = results_of(case, "reference", on_cpu, np.asarray), results_of(case, algorithm, place, fetch)
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_close(found[name], wanted[name], name)
