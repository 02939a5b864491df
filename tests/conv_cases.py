"""Convolutions to test on every device, and the check that each goes through."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.core.activation import DEFAULTS
from dnnkit.core.dtypes import DTYPES
from dnnkit.core.geometry import PADDING_MODES
from dnnkit.core.spec import channels_last_order, dense_strides
from tests.guarded import guarded_bytes

LAYOUTS = ("channels_last", "contiguous", "channel_slice", "spaced", "transposed")


@dataclass(frozen=True)
class Case:
    x: tuple[int, ...]
    w: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)  # of dk.conv; groups follow from the shapes
    dtype: str = "float32"
    layout: str = "channels_last"  # of x and w
    out_layout: str | None = None  # by default, that of x
    bias: bool = True
    residual: str | None = None  # a layout, or "out"
    packed: bool = False

    def but(self, **changes):
        own = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        return replace(self, **own, options=self.options | changes)


BASE = Case((2, 32, 8, 8), (64, 32, 3, 3), {"padding": 1})
DEPTHWISE = BASE.but(w=(32, 1, 3, 3))
GROUPS_OF_4 = BASE.but(w=(32, 4, 3, 3))

CASES = {
    "whole_tiles": BASE,
    "partial_tiles": BASE.but(x=(3, 32, 9, 7)),
    "one_pixel": BASE.but(x=(1, 32, 1, 1)),
    "one_channel": BASE.but(x=(2, 1, 8, 8), w=(1, 1, 3, 3)),
    "one_output_past_a_block": BASE.but(w=(65, 32, 3, 3)),
    "odd_channels": BASE.but(x=(2, 19, 8, 8), w=(23, 19, 3, 3)),
    "deep_reduction": BASE.but(x=(1, 1100, 5, 4), w=(16, 1100, 3, 3)),
    "few_outputs": BASE.but(w=(3, 32, 3, 3)),
    "few_outputs_of_odd_inputs": BASE.but(x=(2, 43, 8, 8), w=(5, 43, 1, 1), padding=0),
    "pointwise": BASE.but(w=(64, 32, 1, 1), padding=0),
    "pointwise_strided": BASE.but(x=(2, 32, 9, 8), w=(64, 32, 1, 1), padding=0, stride=2),
    "pointwise_padded": BASE.but(w=(64, 32, 1, 1)),
    "stem": BASE.but(x=(2, 3, 22, 20), w=(64, 3, 7, 7), padding=3, stride=2),
    "stem_odd_image": BASE.but(x=(1, 3, 15, 17), w=(32, 3, 3, 3), stride=2),
    "stem_with_rows_apart": BASE.but(x=(1, 3, 15, 17), w=(32, 3, 2, 3), stride=(2, 1)),
    "stem_with_columns_apart": BASE.but(x=(1, 3, 15, 17), w=(32, 3, 3, 2), stride=(1, 2), dilation=2),
    "no_padding": BASE.but(padding="valid"),
    "unequal_strides": BASE.but(stride=(2, 3)),
    "unequal_padding": BASE.but(padding=[(0, 2), (3, 1)]),
    "cropping": BASE.but(padding=[(-1, 1), (2, -2)]),
    "padding_wider_than_window": BASE.but(padding=5),
    "same_with_even_window": BASE.but(w=(64, 32, 2, 4), padding="same", stride=(1, 2)),
    "dilated": BASE.but(dilation=(2, 3), padding=3),
    "dilated_beyond_the_image": BASE.but(dilation=12, padding=12),
    "reflect": BASE.but(padding=[(2, 1), (1, 3)], padding_mode="reflect"),
    "replicate": BASE.but(padding=[(2, 1), (1, 9)], padding_mode="replicate"),
    "circular_and_cropped": BASE.but(padding=[(2, -1), (1, 3)], padding_mode="circular"),
    "one_dimension": BASE.but(x=(2, 32, 50), w=(48, 32, 5), padding=[(4, 0)], dilation=2),
    "three_dimensions": BASE.but(x=(1, 16, 4, 6, 5), w=(32, 16, 3, 3, 3)),
    "three_dimensions_strided": BASE.but(x=(2, 8, 6, 5, 7), w=(8, 8, 2, 3, 1), stride=(2, 1, 2)),
    "depthwise": DEPTHWISE,
    "depthwise_wide_image": DEPTHWISE.but(x=(1, 32, 9, 23)),
    "depthwise_strided": DEPTHWISE.but(x=(2, 32, 11, 19), stride=2),
    "depthwise_tail": DEPTHWISE.but(x=(2, 19, 8, 8), w=(19, 1, 3, 3)),
    "depthwise_7x7": DEPTHWISE.but(w=(32, 1, 7, 7), padding=3),
    "depthwise_dilated": DEPTHWISE.but(dilation=2, padding=2),
    "depthwise_reflect": DEPTHWISE.but(padding_mode="reflect"),
    "depthwise_1d": DEPTHWISE.but(x=(2, 32, 40), w=(32, 1, 4), padding=[(3, 0)]),
    "depthwise_3d": DEPTHWISE.but(x=(1, 16, 4, 5, 6), w=(16, 1, 3, 3, 3)),
    "depthwise_multiplier": DEPTHWISE.but(w=(64, 1, 3, 3)),
    "groups_of_2": BASE.but(w=(32, 2, 3, 3)),
    "groups_of_3": BASE.but(x=(2, 21, 8, 8), w=(21, 3, 3, 3)),
    "groups_of_4": GROUPS_OF_4,
    "groups_of_4_tail": GROUPS_OF_4.but(x=(2, 20, 8, 8), w=(20, 4, 3, 3)),
    "groups_of_8_strided": BASE.but(w=(32, 8, 3, 3), stride=2),
    "groups_of_16": BASE.but(x=(2, 64, 8, 8), w=(64, 16, 3, 3)),
    "narrowing_groups": BASE.but(w=(16, 4, 3, 3)),
    "groups_with_tails": BASE.but(x=(2, 38, 8, 8), w=(42, 19, 3, 3)),
    "no_bias": BASE.but(bias=False),
    "packed": BASE.but(packed=True),
    "residual": BASE.but(residual="channels_last", activation="relu"),
    "residual_in_another_layout": BASE.but(residual="contiguous"),
    "residual_is_out": BASE.but(x=(1, 32, 5, 7), residual="out", activation="relu"),
    "blend": BASE.but(x=(1, 32, 5, 7), blend=(0.5, -2.0), activation="relu"),
    "blend_without_old_values": BASE.but(blend=(3.0, 0.0)),
    "whole_epilogue": BASE.but(residual="spaced", activation="gelu", blend=(2.0, 0.5)),
    "depthwise_whole_epilogue": DEPTHWISE.but(x=(1, 32, 5, 7), residual="out", activation="relu", blend=(2.0, 0.5)),
    "groups_whole_epilogue": GROUPS_OF_4.but(residual="channels_last", activation="silu", blend=(2.0, 0.5)),
    "out_in_another_layout": BASE.but(out_layout="contiguous"),
    "contiguous_with_tails": BASE.but(x=(2, 19, 5, 21), w=(23, 19, 3, 3), layout="contiguous"),
    "contiguous_pointwise": BASE.but(w=(64, 32, 1, 1), padding=0, layout="contiguous"),
    "contiguous_stem": BASE.but(x=(1, 3, 22, 40), w=(64, 3, 7, 7), padding=3, stride=2, layout="contiguous"),
    "contiguous_depthwise": DEPTHWISE.but(layout="contiguous", residual="contiguous"),
    "contiguous_groups": GROUPS_OF_4.but(layout="contiguous"),
    "depthwise_channel_slice": DEPTHWISE.but(layout="channel_slice"),
    **{layout: BASE.but(layout=layout) for layout in LAYOUTS[1:]},
    **{
        f"{name}_{dtype}": case.but(dtype=dtype, activation="relu")
        for dtype in ("float16", "bfloat16", "float64")
        for name, case in {
            "dense": BASE,
            "odd_channels": BASE.but(x=(2, 3, 8, 8), w=(23, 3, 3, 3), residual="out"),
            "pointwise": BASE.but(w=(64, 32, 1, 1), padding=0),
            "depthwise": DEPTHWISE,
            "groups": GROUPS_OF_4,
            "contiguous": BASE.but(layout="contiguous"),
        }.items()
    },
}


@st.composite
def random_cases(draw):
    rank = draw(st.integers(1, 3))
    three_by_three = rank > 1 and draw(st.booleans())
    mode = draw(st.sampled_from(("zeros", "zeros", *PADDING_MODES)))
    axes = []
    for index in range(rank):
        window, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 3))
        if three_by_three and index >= rank - 2:
            window, stride, dilation = 3, 1, 1
        size = (window - 1) * dilation + draw(st.integers(3, (40, 14, 5)[rank - 1]))
        axes.append((size, window, stride, dilation, (draw(st.integers(-1, 2)), draw(st.integers(-1, 2)))))
    image, window, stride, dilation, padding = zip(*axes)
    groups = draw(st.sampled_from((1, 1, 2, 5, 20)))
    widths = st.sampled_from((1, 2, 3, 4, 8) if groups > 2 else (1, 3, 16, 17, 40, 70))
    inputs = draw(widths)
    outputs = draw(st.just(inputs) | widths)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "padding_mode": mode}
    # A kink or a floor near the result would magnify a small, honest error; activations have tests of their own.
    options["activation"] = draw(st.sampled_from((None, None, "relu", *sorted(set(DEFAULTS) - {"power"}))))
    options["blend"] = draw(st.sampled_from((None, None, (0.5, 0.0), (-1.0, 2.0))))
    return Case(
        (draw(st.integers(1, 3)), groups * inputs, *image),
        (groups * outputs, inputs, *window),
        options,
        dtype=draw(st.sampled_from(("float32", *DTYPES))),
        layout=draw(st.sampled_from(("channels_last", *LAYOUTS))),
        out_layout=draw(st.sampled_from((None, None, *LAYOUTS))),
        bias=draw(st.booleans()),
        residual=draw(st.sampled_from((None, None, "out", *LAYOUTS))),
        packed=draw(st.booleans()),
    )


def storage_of(shape, layout):
    """The elements of storage behind a view with that layout, and the view's strides, also in elements."""
    rank = len(shape)
    order = {"contiguous": range(rank), "transposed": range(rank)[::-1]}.get(layout, channels_last_order(rank))
    whole = list(shape)
    if layout == "channel_slice" and rank > 1:
        whole[1] += 5
    steps = dense_strides(tuple(whole), tuple(order), 2 if layout == "spaced" else 1)
    return (0 not in shape) * (1 + sum((size - 1) * step for size, step in zip(shape, steps))), steps


def on_cpu(values, layout, *, at_end=True):
    """`values` in that layout against a guard page, and the storage behind them, whose gaps hold NaN."""
    count, steps = storage_of(values.shape, layout)
    storage = guarded_bytes(count * values.itemsize, at_end=at_end).view(values.dtype)
    view = np.ndarray(values.shape, values.dtype, storage, 0, [step * values.itemsize for step in steps])
    view[...] = values
    return view, storage


def relative_error(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / max(np.linalg.norm(want), 1e-300)


def check(case, run=dk.conv, place=on_cpu, fetch=np.asarray, **options):
    """Run `case` into a NaN-filled output, and compare it with the reference in float64.

    `place(values, layout)` puts an array on the device and gives it with its storage; `fetch` brings one back.
    """
    random, dtype = np.random.default_rng(0), DTYPES[case.dtype]
    shared = case.options | {"groups": case.x[1] // case.w[1]}

    def draw(shape, scale=1.0):
        return (scale * random.standard_normal(shape)).astype(dtype.numpy)

    x, w = draw(case.x), draw(case.w, np.prod(case.w[1:]) ** -0.5)
    bias = draw(case.w[:1]) if case.bias else None
    shape = dk.plan(dk.conv, x, w, algorithm="reference", **shared | {"blend": None}).output_shape
    reads_out = case.residual == "out" or (shared.get("blend") or (1, 0))[1]
    old = draw(shape) if reads_out else np.full(shape, np.nan, dtype.numpy)
    residual = old if case.residual == "out" else draw(shape) if case.residual else None

    x64, w64, bias64, residual64, want = (a if a is None else a.astype(np.float64) for a in (x, w, bias, residual, old))
    dk.conv(x64, w64, bias64, residual=residual64, out=want, algorithm="reference", **shared)

    out, storage = place(old, case.out_layout or case.layout)
    if case.residual:
        residual = out if case.residual == "out" else place(residual, case.residual)[0]
    x, w, bias = (a if a is None else place(a, case.layout)[0] for a in (x, w, bias))
    run(x, dk.pack(w) if case.packed else w, bias, residual=residual, out=out, **shared, **options)

    assert relative_error(fetch(out), want) <= dtype.tolerance
    written = np.count_nonzero(~np.isnan(fetch(storage).astype(np.float64)))
    assert written == want.size, "something was written between the elements of out"
