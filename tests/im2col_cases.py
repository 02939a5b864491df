"""Cases of im2col and col2im to test on every device, and the checks that each goes through."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES
from dnnkit.core.spec import dense_strides
from tests.guarded import guarded_bytes

TYPES = ("float32", "float16", "bfloat16", "float64", "int8", "uint8")
IMAGE_LAYOUTS = ("channels_last", "contiguous", "group_first", "sliced", "spaced", "reversed")
COLUMN_LAYOUTS = ("contiguous", "swapped", "transposed", "sliced", "spaced", "reversed")


@dataclass(frozen=True)
class Case:
    x: tuple[int, ...]
    window: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)  # those that both directions take
    dtype: str = "float32"
    image: str = "channels_last"
    columns: str = "contiguous"

    def but(self, **changes):
        own = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        return replace(self, **own, options=self.options | changes)

    @property
    def shape(self):
        groups = self.options.get("groups", 1)
        return (self.x[0], groups, self.x[1] // groups, *self.x[2:]) if self.image == "group_first" else self.x


GEMM = Case((2, 32, 6, 7), (3, 3), {"padding": 1})
UNFOLD = GEMM.but(x=(2, 19, 6, 7), order="unfold", image="contiguous")
GROUPS_OF_4 = GEMM.but(groups=8)
FEW_CHANNELS = GEMM.but(x=(2, 2, 5, 23), window=(3, 5))

_GEOMETRIES = {
    "strided": {"stride": (2, 3)},
    "dilated": {"dilation": (2, 3), "padding": 3, "stride": (2, 2)},
    "unequal_padding": {"padding": [(0, 2), (4, 1)]},
    "cropping": {"padding": [(-1, 1), (-3, 2)], "stride": (1, 2)},
    "gaps_between_windows": {"window": (2, 1), "stride": (3, 5), "padding": 0},
    "one_dimension": {"x": (2, 5, 150), "window": (4,), "padding": [(3, 0)]},
    "three_dimensions": {"x": (2, 4, 4, 3, 5), "window": (2, 3, 2), "stride": (2, 1, 1), "dilation": (2, 1, 1)},
    "stem": {"x": (1, 3, 12, 41), "window": (7, 7), "stride": 2, "padding": 3},
    "many_taps": {"x": (1, 2, 12, 20), "window": (9, 8), "stride": (4, 6), "dilation": (1, 2), "padding": 2},
    "long_window": {"x": (2, 1, 200), "window": (40,), "stride": 18, "dilation": 3},
    "one_cell": {"x": (1, 32, 1, 1)},
}
CASES = {
    "gemm": GEMM,
    "unfold": UNFOLD,
    **{f"gemm_{name}": GEMM.but(**change) for name, change in _GEOMETRIES.items()},
    **{f"unfold_{name}": UNFOLD.but(**change) for name, change in _GEOMETRIES.items()},
    **{f"gemm_{dtype}": GEMM.but(x=(2, 70, 4, 5), dtype=dtype) for dtype in TYPES[1:]},
    **{f"unfold_{dtype}": UNFOLD.but(x=(1, 2, 4, 70), stride=(1, 2), dtype=dtype) for dtype in TYPES[1:]},
    **{f"few_channels_{dtype}": FEW_CHANNELS.but(dtype=dtype) for dtype in TYPES},
    "few_channels_cropping": FEW_CHANNELS.but(padding=[(1, -1), (-3, 6)], stride=(1, 2), columns="sliced"),
    "few_channels_planar": FEW_CHANNELS.but(x=(2, 1, 3, 4, 21), window=(2, 2, 3), image="contiguous"),
    "groups_of_4": GROUPS_OF_4,
    "groups_of_4_uint8": GROUPS_OF_4.but(dtype="uint8", stride=2),
    "groups_of_3_float16": GEMM.but(x=(2, 21, 6, 7), groups=7, dtype="float16", dilation=2),
    "wide_groups": GEMM.but(groups=2),
    "depthwise": GEMM.but(groups=32),
    "depthwise_planar": GEMM.but(groups=32, image="contiguous"),
    "group_first": GROUPS_OF_4.but(image="group_first"),
    "groups_inside_rows": GROUPS_OF_4.but(columns="swapped"),
    "gemm_from_planar": GEMM.but(x=(1, 70, 5, 9), image="contiguous"),
    "gemm_from_sliced": GEMM.but(image="sliced", columns="sliced"),
    "gemm_spaced": GEMM.but(x=(2, 6, 6, 7), image="spaced", columns="spaced", groups=2),
    "gemm_transposed": GEMM.but(columns="transposed"),
    "unfold_from_channels_last": UNFOLD.but(image="channels_last"),
    "unfold_group_first": UNFOLD.but(x=(2, 6, 6, 7), groups=3, image="group_first"),
    "unfold_depthwise": UNFOLD.but(groups=19, image="channels_last"),
    "unfold_sliced": UNFOLD.but(image="spaced", columns="sliced"),
    "unfold_transposed": UNFOLD.but(columns="transposed"),
}


@st.composite
def random_cases(draw, most_width=40, reverses=True):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 3, 8]))
    axes = []
    for axis in range(rank):
        window, stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 5)), draw(st.integers(1, 3))
        before, after = draw(st.integers(-2, 4)), draw(st.integers(-2, 4))
        least = max((window - 1) * dilation + 1 - before - after, 1 - min(before, 0) - min(after, 0))
        size = least + draw(st.integers(0, most_width if axis == rank - 1 else 4))
        axes.append((size, window, stride, dilation, (before, after)))
    sizes, window, stride, dilation, padding = zip(*axes)
    shape = draw(st.integers(1, 2)), groups * draw(st.sampled_from([1, 2, 3, 4, 8, 17])), *sizes
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    options["order"] = draw(st.sampled_from(["gemm", "unfold"]))
    image, columns = (each if reverses else each[:-1] for each in (IMAGE_LAYOUTS, COLUMN_LAYOUTS))
    layouts = draw(st.sampled_from(image)), draw(st.sampled_from(("contiguous",) * 4 + columns))
    return Case(shape, window, options, draw(st.sampled_from(TYPES)), *layouts)


def on_cpu(values, layout, *, at_end=True):
    """`values` in that layout against a guard page, and the bytes behind them, whose gaps hold 0xFF."""
    rank, shape = values.ndim, list(values.shape)
    order = {
        "channels_last": (0, *range(2, rank), 1),
        "group_first": (1, 0, *range(3, rank), 2),
        "swapped": (1, 0, 2),
        "transposed": (0, 2, 1),
    }.get(layout, tuple(range(rank)))
    if layout == "sliced":
        order = order if rank == 3 else (0, *range(2, rank), 1)
        shape[order[-1]] += 4
    strides = dense_strides(tuple(shape), order, values.itemsize * (2 if layout == "spaced" else 1))
    storage = guarded_bytes(int(np.dot(np.subtract(values.shape, 1), strides)) + values.itemsize, at_end=at_end)
    view = np.ndarray(values.shape, values.dtype, storage, 0, strides)
    view = np.flip(view) if layout == "reversed" else view
    view[...] = values
    return view, storage


def draw(shape, dtype):
    """Whole numbers, whose sums are exact in float32. Those of 8 bits cover their range, and so saturate."""
    low, high = dtype.limits if dtype.is_integer else (-12, 12) if dtype.name == "bfloat16" else (-120, 120)
    values = np.random.default_rng(0).integers(low, high, shape, endpoint=True)
    return (values // (1 + values % 7) if dtype.is_integer else values).astype(dtype.numpy)


def check_im2col(case, place=on_cpu, fetch=np.asarray):
    """`place(values, layout)` puts an array on the device and gives it with its storage; `fetch` brings one back."""
    x, options = draw(case.shape, ALL_DTYPES[case.dtype]), case.options | {"pad_value": 123}
    want = dk.im2col(x, case.window, **options, algorithm="reference")
    out, storage = place(np.full_like(want, 125), case.columns)
    dk.im2col(place(x, case.image)[0], case.window, **options, out=out)
    np.testing.assert_array_equal(fetch(storage), fetch(place(want, case.columns)[1]))


def check_col2im(case, place=on_cpu, fetch=np.asarray, out_dtype=None):
    dtype = ALL_DTYPES[case.dtype]
    shape = dk.plan(dk.im2col, np.empty(case.shape), case.window, **case.options, algorithm="reference").output_shape
    columns, want = draw(shape, dtype), np.full(case.shape, 125, out_dtype or dtype.numpy)
    out, storage = place(want, case.image)
    dk.col2im(columns, case.shape, case.window, **case.options, algorithm="reference", out=want)
    dk.col2im(place(columns, case.columns)[0], case.shape, case.window, **case.options, out=out)
    np.testing.assert_array_equal(fetch(storage), fetch(place(want, case.image)[1]))


def check(case, place=on_cpu, fetch=np.asarray):
    check_im2col(case, place, fetch)
    check_col2im(case, place, fetch)
