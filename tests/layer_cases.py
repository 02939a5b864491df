"""Poolings, softmaxes, activations, LRNs and dropouts to test on every device, and the check that each goes through."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES, DTYPES
from tests.conv_cases import LAYOUTS, on_cpu


@dataclass(frozen=True)
class Case:
    """A forward call. `check` also runs the backward call that belongs to it."""

    function: str
    x: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    layout: str = "channels_last"  # of the first array
    other_layout: str | None = None  # of any second input; by default that of the first
    out_layout: str | None = None  # likewise; "first" makes the call in place

    def but(self, **changes):
        own = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        return replace(self, **own, options=self.options | changes)


def _in_both_layouts(cases):
    return cases | {f"{name}_planar": case.but(layout="contiguous") for name, case in cases.items()}


def _in_every_form(name, case, *, blends=True):
    """Every type and view, mixed layouts, blends and an empty batch."""
    dense = {f"{name}_{dtype}": case.but(dtype=dtype) for dtype in DTYPES}
    if blends:
        dense |= {f"{name}_blend": case.but(blend=(0.5, -2.0)), f"{name}_scaled": case.but(blend=(3.0, 0.0))}
    return _in_both_layouts(dense) | {
        **{f"{name}_{layout}": case.but(layout=layout) for layout in LAYOUTS[2:]},
        f"{name}_into_planar": case.but(out_layout="contiguous"),
        f"{name}_from_planar": case.but(layout="contiguous", other_layout="channels_last", out_layout="channels_last"),
        f"{name}_empty": case.but(x=(0, *case.x[1:])),
    }


MAX = Case("max_pool", (2, 19, 9, 37), {"window": 3, "stride": 2, "padding": 1, "return_indices": True})
AVG = Case("avg_pool", MAX.x, {"window": 3, "stride": 2, "padding": 1})
_WINDOWS = {
    "tiled": {"window": 2, "stride": None, "padding": 0},
    "same": {"x": (1, 70, 5, 20), "stride": 1, "padding": "same"},
    "gaps": {"window": 2, "stride": (3, 5)},
    "dilated": {"dilation": (2, 3), "stride": (2, 2), "padding": 2},
    "ceil": {"x": (2, 3, 8, 36), "ceil_mode": True},
    "cropped": {"padding": [(-1, 2), (0, -3)], "ceil_mode": True},
    "empty_windows": {"padding": [(4, 0), (1, 6)]},
    "1d": {"x": (2, 5, 300), "window": 4, "stride": 3, "padding": [(2, 1)]},
    "3d": {"x": (1, 17, 5, 6, 7), "window": (2, 3, 2), "stride": (1, 2, 2)},
    "wide": {"x": (1, 6, 13, 45), "window": (11, 21), "stride": (2, 7), "padding": 3},
}
_OUTPUTS = {
    "global": ((3, 40, 7, 7), 1),
    "global_large": ((1, 3, 60, 71), 1),
    "uneven": ((2, 19, 10, 23), (4, 7)),
    "growing": ((2, 5, 3, 4, 5), (5, None, 2)),
}
POOLS = {
    **_in_every_form("max", MAX),
    **_in_every_form("avg", AVG),
    **_in_both_layouts(
        {
            **{
                f"{case.function[:3]}_{name}": case.but(**each)
                for case in (MAX, AVG)
                for name, each in _WINDOWS.items()
            },
            **{
                f"avg_{name}_uncounted": AVG.but(**_WINDOWS[name], count_padding=False)
                for name in ("ceil", "dilated", "empty_windows")
            },
            **{
                f"{mode}_{name}": Case(f"adaptive_{mode}_pool", x, {"output_size": output, **extra})
                for name, (x, output) in _OUTPUTS.items()
                for mode, extra in (("max", {"return_indices": True}), ("avg", {}))
            },
            "max_tiled_bfloat16": MAX.but(**_WINDOWS["tiled"], dtype="bfloat16"),
            "max_values_only": MAX.but(return_indices=False),
            "max_int32_indices": MAX.but(index_dtype="int32", propagate_nan=False),
            "max_int8": MAX.but(dtype="int8", padding=[(4, 0), (1, 1)]),
            "max_uint8": MAX.but(x=(1, 70, 5, 140), dtype="uint8", return_indices=False),
        }
    ),
}

SOFTMAX = Case("softmax", (2, 21, 5, 7))
_ROWS = {
    "of_1": ((37, 1), 1),
    "of_3": ((70, 3), -1),
    "of_16": ((19, 16), 1),
    "of_1000": ((5, 1000), 1),
    "beyond_the_cache": ((2, 300_001), 1),
    "down_columns": ((300, 45), 0),
    "down_long_columns": ((9000, 19), 0),
    "by_instance": ((3, 5, 6, 7), (1, 2, 3)),
    "apart": ((4, 5, 6, 7), (0, 2)),
    "apart_and_inner": ((4, 5, 6, 19), (1, 3)),
    "of_everything": ((4, 5, 6), (0, 1, 2)),
}
SOFTMAXES = {
    **_in_every_form("softmax", SOFTMAX),
    **_in_both_layouts(
        {
            "log": SOFTMAX.but(function="log_softmax", dtype="bfloat16", blend=(2.0, 1.0)),
            "in_place": SOFTMAX.but(out_layout="first", blend=(2.0, 1.0)),
            "fast": SOFTMAX.but(algorithm="fast"),
            "fast_log": SOFTMAX.but(function="log_softmax", algorithm="fast", out_layout="first"),
        }
    ),
    **{
        f"{function}_rows_{name}": Case(function, x, {"axis": axis}, layout="contiguous")
        for name, (x, axis) in _ROWS.items()
        for function in ("softmax", "log_softmax")
    },
    "rows_with_gaps": Case("softmax", (3, 5, 6, 7), {"axis": (1, 2, 3)}, layout="channel_slice"),
    "long_rows_in_place": Case("softmax", (1, 300_001), dtype="bfloat16", out_layout="first"),
    "scalar": Case("softmax", (), {"axis": 0}),
}

ACTIVATE = Case("activate", (2, 19, 5, 7), {"activation": "silu"})
ACTIVATES = {
    **_in_every_form("silu", ACTIVATE),
    "in_place": ACTIVATE.but(out_layout="first", activation="relu", blend=(2.0, 1.0)),
    "scalar": ACTIVATE.but(x=()),
    "long": ACTIVATE.but(x=(70_001,), activation="leaky_relu"),
    "six_dimensions": ACTIVATE.but(x=(2, 3, 2, 3, 2, 5), out_layout="transposed"),
}

LRN = Case("lrn", (2, 19, 5, 7), {"size": 5, "alpha": 1.5})
LRNS = {
    **_in_every_form("across", LRN),
    **_in_every_form("within", LRN.but(region="within", size=3)),
    **_in_both_layouts(
        {
            f"{region}_{name}": LRN.but(region=region, **changes)
            for region in ("across", "within")
            for name, changes in {
                "even": {"size": 4, "beta": 0.5, "k": 2.0},
                "even_after": {"size": 2, "extra": "after", "beta": 1.0},
                "of_1": {"size": 1, "beta": 0.6},
                "wider_than_the_array": {"size": 50, "alpha": 30.0, "beta": -0.3},
                "0d": {"x": (20, 70)},
                "1d": {"x": (2, 3, 300)},
                "3d": {"x": (1, 4, 4, 5, 18), "size": 3},
                "many_channels": {"x": (1, 600, 3, 2)},
            }.items()
        }
    ),
}

DROPOUT = Case("dropout", (2, 19, 5, 7), {"p": 0.3, "seed": 2**63 + 5})
DROPOUTS = {
    **_in_every_form("philox", DROPOUT, blends=False),
    **_in_both_layouts(
        {
            f"{generator}_{name}": DROPOUT.but(generator=generator, **changes)
            for generator in ("philox", "xorwow")
            for name, changes in {
                "whole_vectors": {"x": (2, 32, 4, 8), "dtype": "float16"},
                "across_a_carry": {"offset": 2**34 - 701},
                "far_ahead": {"offset": 2**63 - 2},
                "large_planes": {"x": (1, 3, 150, 131)},
                "in_place": {"out_layout": "first"},
            }.items()
        }
    ),
    "xorwow_transposed": DROPOUT.but(generator="xorwow", layout="transposed"),
    "none_dropped": DROPOUT.but(p=0),
    "all_dropped": DROPOUT.but(p=1),
    "scalar": DROPOUT.but(x=(), p=0.01),
}

_sizes = st.sampled_from((1, 2, 3, 7, 16, 19, 33))


@st.composite
def _forms(draw, case):
    layouts = st.sampled_from(LAYOUTS[:2] * 2 + LAYOUTS[2:])
    others = st.none() | st.none() | layouts
    dtype = draw(st.sampled_from(("float32", *DTYPES)))
    return case.but(dtype=dtype, layout=draw(layouts), other_layout=draw(others), out_layout=draw(others))


@st.composite
def pools(draw):
    x = (draw(st.integers(1, 2)), draw(_sizes), *draw(st.lists(_sizes, min_size=1, max_size=3)))
    mode, rank = draw(st.sampled_from(("max", "avg"))), len(x) - 2
    options = {"return_indices": True} if mode == "max" else {}

    def each(strategy):
        return draw(st.lists(strategy, min_size=rank, max_size=rank))

    if draw(st.integers(0, 3)) == 3:
        return draw(_forms(Case(f"adaptive_{mode}_pool", x, options | {"output_size": each(st.integers(1, 9))})))
    window, dilation, padding = each(st.integers(1, 5)), each(st.sampled_from((1, 1, 2, 3))), []
    for size, taps, apart in zip(x[2:], window, dilation):
        before, after = (draw(st.integers(-(size > 2), 3)) for _ in range(2))
        padding.append((before, max(after, (taps - 1) * apart + 1 - size - before)))
    options |= {"window": window, "stride": each(st.integers(1, 4)), "dilation": dilation, "padding": padding}
    options |= {"ceil_mode": draw(st.booleans())} | ({"count_padding": draw(st.booleans())} if mode == "avg" else {})
    return draw(_forms(Case(f"{mode}_pool", x, options)))


@st.composite
def softmaxes(draw):
    x = tuple(draw(st.lists(_sizes, min_size=1, max_size=4)))
    axis = tuple(draw(st.sets(st.integers(0, len(x) - 1), min_size=1)))
    return draw(_forms(Case(draw(st.sampled_from(("softmax", "log_softmax"))), x, {"axis": axis})))


@st.composite
def lrns(draw):
    x = (draw(st.integers(1, 2)), *draw(st.lists(_sizes, min_size=1, max_size=4)))
    choices = {"size": range(1, 8), "region": ("across", "within"), "extra": ("before", "after"), "beta": (0.75, 0.6)}
    return draw(_forms(LRN.but(x=x, **{name: draw(st.sampled_from(each)) for name, each in choices.items()})))


@st.composite
def dropouts(draw):
    x, generator = tuple(draw(st.lists(_sizes, min_size=1, max_size=4))), draw(st.sampled_from(("philox", "xorwow")))
    return draw(_forms(DROPOUT.but(x=x, generator=generator, offset=draw(st.integers(0, 2**40)))))


_FORWARD_ONLY = ("return_indices", "index_dtype", "propagate_nan", "output_size", "seed", "offset", "generator")


def check(case, place=on_cpu, fetch=np.asarray):
    """Run both directions into NaN-filled outputs, and compare them with the reference in float64.

    `place(values, layout)` puts an array on the device and gives it with its storage; `fetch` brings one back.
    """
    random, dtype, name = np.random.default_rng(0), ALL_DTYPES[case.dtype], case.function

    def draw(shape):
        if dtype.is_integer:
            return np.asarray(random.integers(*dtype.limits, shape, endpoint=True), dtype.numpy)
        return np.asarray(random.standard_normal(shape)).astype(dtype.numpy)

    x = draw(case.x)
    y, *others = _check_call(case, name, [x], case.options, draw, place, fetch)
    if dtype.is_integer or case.options.get("return_indices") is False:
        return
    options = {option: value for option, value in case.options.items() if option not in _FORWARD_ONLY}
    if "pool" in name:
        options["x_shape"] = case.x
    kept = [y.astype(dtype.numpy)] if "softmax" in name else [x] if name in ("activate", "lrn") else others
    _check_call(case, f"{name}_backward", [draw(y.shape), *kept], options, draw, place, fetch)


def _check_call(case, name, inputs, options, draw, place, fetch):
    """Gives the reference's results."""
    function, dtype = getattr(dk, name), ALL_DTYPES[case.dtype]
    by_reference = options | {"algorithm": "reference"}
    unblended = {option: value for option, value in by_reference.items() if option != "blend"}
    shape = dk.plan(function, *inputs, **unblended).output_shape
    if case.out_layout == "first":
        old = inputs[0]
    else:
        old = (
            draw(shape) if dtype.is_integer or options.get("blend", (1, 0))[1] else np.full(shape, np.nan, dtype.numpy)
        )

    def widened(array):
        return array.astype(np.float64) if array.dtype == dtype.numpy and not dtype.is_integer else array.copy()

    want = _tuple(function(*map(widened, inputs), out=widened(old), **by_reference))
    placed = [place(array, layout) for array, layout in zip(inputs, (case.layout, case.other_layout or case.layout))]
    out, storage = placed[0] if case.out_layout == "first" else place(old, case.out_layout or case.layout)
    got = _tuple(function(*(array for array, _ in placed), out=out, **options))

    assert got[0] is out
    for found, expected in zip(got[1:], want[1:], strict=True):
        assert_array_equal(fetch(found), expected, strict=True)
    if dtype.is_integer:
        assert_array_equal(fetch(out), want[0])
        return want
    found, cellless = fetch(out).astype(np.float64), want[0] == np.finfo(np.float64).min
    assert (found[cellless] == dtype.lowest).all()
    # A gradient may cancel to nothing, as softmax's does in rows of one. Its error is then that of its terms.
    terms = np.linalg.norm(widened(inputs[0])) * ("softmax_backward" in name) * 1e-3
    error = np.linalg.norm(found[~cellless] - want[0][~cellless])
    assert error <= dtype.tolerance * max(np.linalg.norm(want[0][~cellless]), terms), name
    written = np.count_nonzero(~np.isnan(fetch(storage).astype(np.float64)))
    assert written == want[0].size, "something was written between the elements of out"
    return want


def _tuple(returned):
    return returned if isinstance(returned, tuple) else (returned,)
