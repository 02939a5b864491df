"""Integer convolutions to test on every device, and the check that each goes through."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES
from tests import conv_cases
from tests.conv_cases import LAYOUTS, on_cpu

# With these, every step is an exactly rounded operation, so all devices give the same bits.
EXACT_ACTIVATIONS = (None, "relu", "clipped_relu", "leaky_relu", "abs", "clip")


@dataclass(frozen=True)
class Case(conv_cases.Case):
    dtype: str = "uint8"  # of x
    w_dtype: str = "int8"
    y_dtype: str | None = "uint8"  # None stands for dk.integer_conv
    bias: str | None = "int32"
    residual_dtype: str = "uint8"  # unless it is out
    weights_per: str = "channel"  # or "group" or "tensor": how many scales and zero points w has
    symmetric: bool = True  # whether w's zero points are in the middle of its range
    outlier_bits: int | None = None


def _from_float(case):
    geometry = {name: value for name, value in case.options.items() if name in ("stride", "padding", "dilation")}
    return Case(case.x, case.w, geometry, layout=case.layout, out_layout=case.out_layout, packed=case.packed)


BASE = _from_float(conv_cases.BASE)
GROUPS_OF_4 = BASE.but(x=(2, 128, 8, 8), w=(128, 4, 3, 3))
DEPTHWISE = BASE.but(x=(2, 80, 9, 11), w=(80, 1, 3, 3))
STEM = _from_float(conv_cases.CASES["stem"])
_KINDS = {"dense": BASE, "groups": GROUPS_OF_4, "depthwise": DEPTHWISE, "stem": STEM}

CASES = {
    **{
        name: _from_float(case)
        for name, case in conv_cases.CASES.items()
        if case.dtype == "float32"
        and not case.residual
        and case.bias
        and set(case.options) <= {"stride", "padding", "dilation"}
    },
    **{f"whole_vectors_of_groups_of_{n}": GROUPS_OF_4.but(w=(128, n, 3, 3)) for n in (2, 4, 8, 16, 32, 64)},
    **{
        f"{kind}_{name}": case.but(**changes)
        for kind, case in _KINDS.items()
        for name, changes in {
            "sums": {"y_dtype": None},
            "asymmetric": {"y_dtype": None, "symmetric": False},
            "signed": {"dtype": "int8", "y_dtype": "int8", "activation": "relu"},
            "unsigned_weights": {"w_dtype": "uint8", "symmetric": False, "weights_per": "group"},
            "residual": {"residual": "out", "activation": "relu", "bias": "float32"},
            "to_float": {"y_dtype": "float32", "activation": "clipped_relu"},
            "saturating": {"y_dtype": None, "accumulate": "int16", "symmetric": False},
        }.items()
    },
    "one_scale": BASE.but(weights_per="tensor", symmetric=False),
    "no_bias": BASE.but(bias=None, activation="relu"),
    "float_bias": BASE.but(bias="float32"),
    "to_int32": BASE.but(y_dtype="int32"),
    "to_int8": BASE.but(y_dtype="int8"),
    **{f"to_{name}": BASE.but(y_dtype=name, w=(23, 32, 3, 3)) for name in ("float16", "bfloat16", "float64")},
    **{f"{name}_residual": BASE.but(residual="contiguous", residual_dtype=name) for name in ALL_DTYPES},
    "gelu": BASE.but(activation="gelu"),
    "saturating_requantized": BASE.but(accumulate="int16", activation="relu", layout="contiguous"),
    "saturating_odd_groups": BASE.but(x=(2, 62, 5, 5), w=(70, 31, 3, 3), y_dtype=None, accumulate="int16"),
    "saturating_with_outliers": BASE.but(y_dtype=None, accumulate="int16", outlier_bits=7),
    "outliers_change_no_exact_sum": BASE.but(y_dtype=None, outlier_bits=4),
}


@st.composite
def random_cases(draw):
    case = _from_float(draw(conv_cases.random_cases()))
    saturating, codes = draw(st.integers(0, 4)) == 4, st.sampled_from(("uint8", "int8"))
    types = {"accumulate": "int16"} if saturating else {"dtype": draw(codes), "w_dtype": draw(codes)}
    return case.but(
        **types,
        y_dtype=draw(st.sampled_from((None, "uint8", "int8", *ALL_DTYPES))),
        bias=draw(st.sampled_from((None, "int32", "float32"))),
        residual=draw(st.sampled_from((None, None, None, "out", *LAYOUTS))),
        residual_dtype=draw(st.sampled_from(tuple(ALL_DTYPES))),
        weights_per=draw(st.sampled_from(("channel", "group", "tensor"))),
        symmetric=draw(st.booleans()),
        outlier_bits=draw(st.sampled_from((None, 3, 7))) if saturating else None,
        activation=draw(st.sampled_from(EXACT_ACTIVATIONS)),
    )


def _codes(random, name, shape):
    """Over the whole range of an 8-bit type."""
    dtype = ALL_DTYPES[name]
    lowest = dtype.limits[0] if dtype.size == 1 else -128
    return random.integers(lowest, lowest + 256, shape).astype(dtype.numpy)


def draw_call(case):
    """The function, its arrays x, w and bias, and its other arguments but for out and residual."""
    random, groups = np.random.default_rng(0), case.x[1] // case.w[1]
    x, w = _codes(random, case.dtype, case.x), _codes(random, case.w_dtype, case.w)
    count = {"tensor": (), "group": groups, "channel": case.w[0]}[case.weights_per]
    w_zero_point = 128 * (case.w_dtype == "uint8") if case.symmetric else _codes(random, case.w_dtype, count)
    named = case.options | {"groups": groups, "w_zero_point": w_zero_point}
    named["x_zero_point"] = ALL_DTYPES[case.dtype].limits[0] + 119
    if case.y_dtype is None:
        return dk.integer_conv, (x, w), {name: value for name, value in named.items() if name != "activation"}

    # So that real results are of about 3, and codes fill their range and sometimes saturate.
    spread = 74 * 74 * np.prod(case.w[1:]) ** 0.5
    named |= {"x_scale": 0.02, "w_scale": random.uniform(100, 200, count) / spread, "y_dtype": case.y_dtype}
    y_dtype = ALL_DTYPES[case.y_dtype]
    if y_dtype.is_integer:
        named |= {"y_scale": 0.05, "y_zero_point": y_dtype.limits[0] + 100 if y_dtype.size == 1 else -7}
    if case.residual:
        is_integer = (y_dtype if case.residual == "out" else ALL_DTYPES[case.residual_dtype]).is_integer
        named |= {"residual_scale": 0.03, "residual_zero_point": 90 * is_integer}
    bias = case.bias and (random.standard_normal(case.w[0]) * (spread if case.bias == "int32" else 1)).astype(case.bias)
    return dk.quantized_conv, (x, w, bias), named


def check(
    case, run=lambda function, *arrays, **named: function(*arrays, **named), place=on_cpu, fetch=np.asarray, **options
):
    """Run `case` through `run(function, *arrays, **named)`, and compare it with the reference, bit for bit.

    `place(values, layout)` puts an array on the device and gives it with its storage; `fetch` brings one back.
    """
    function, (x, w, *bias), named = draw_call(case)
    random = np.random.default_rng(1)

    def weights(array):
        return dk.pack(array, outlier_bits=case.outlier_bits) if case.packed or case.outlier_bits else array

    without_residual = {name: value for name, value in named.items() if not name.startswith("residual")}
    shape = dk.plan(function, x, w, *bias, **without_residual, algorithm="reference").output_shape
    old, residual = _codes(random, case.y_dtype or "int32", shape), {}
    if case.residual and case.y_dtype:
        residual["residual"] = old if case.residual == "out" else _codes(random, case.residual_dtype, shape)
    want = function(x, weights(w), *bias, **named, **residual, algorithm="reference")

    out, storage = place(old, case.out_layout or case.layout)
    if residual:
        residual["residual"] = out if case.residual == "out" else place(residual["residual"], case.residual)[0]
    x, w, *bias = (a if a is None else place(a, case.layout)[0] for a in (x, w, *bias))
    before = fetch(storage).copy()
    run(function, x, weights(w), *bias, **named, **residual, out=out, **options)

    got = fetch(out)
    if named.get("activation") in EXACT_ACTIVATIONS:
        np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64))
    else:
        assert np.abs(got.astype(int) - want).max() <= 1 and np.mean(got != want) < 0.001
    changed = (fetch(storage).view(np.uint8) != before.view(np.uint8)).reshape(-1, want.itemsize).any(1)
    moved = got.view(f"u{want.itemsize}") != old.view(f"u{want.itemsize}")
    assert changed.sum() == moved.sum(), "something was written between the elements of out"
