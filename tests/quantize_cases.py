"""Conversions to test on every device, and the check that each goes through."""

from typing import NamedTuple

import numpy as np

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES
from tests.conv_cases import on_cpu


class Case(NamedTuple):
    shape: tuple[int, ...]
    axis: int | None = None
    layout: str = "contiguous"
    out_layout: str | None = None
    real: str = "float32"
    code: str = "uint8"


IMAGES = (2, 20, 9, 11)
TYPES = {
    f"{real}_{code}": Case((5, 83), axis, real=real, code=code)
    for real, code, axis in (
        ("float32", "uint8", None),
        ("float32", "int8", 1),
        ("float32", "int32", 0),
        ("float16", "int8", 0),
        ("bfloat16", "uint8", 1),
        ("float64", "int8", None),
        ("float64", "int32", 1),
    )
}
SHAPES = {
    "no_dimensions": Case(()),
    "empty": Case((3, 0, 2), 0),
    "empty_axis": Case((3, 0, 2), 1),
    "less_than_a_vector": Case((3,)),
    "several_tasks": Case((16384 + 77,)),
    "planar_channels": Case(IMAGES, 1),
    "channels_last": Case(IMAGES, 1, "channels_last"),
    "three_channels_last": Case((2, 3, 40, 41), 1, "channels_last"),
    "depthwise_filters": Case((70, 1, 3, 3), 0),
    "axis_of_one": Case((1, 70), 0),
    "negative_axis": Case(IMAGES, -2),
    "slice_of_channels": Case(IMAGES, 1, "channel_slice"),
    "spaced": Case(IMAGES, None, "spaced"),
    "into_channels_last": Case(IMAGES, 1, "contiguous", "channels_last"),
    "into_three_channels_last": Case((2, 3, 20, 17), 1, "contiguous", "channels_last"),
    "nothing_merges": Case((2, 3, 2, 3, 2, 5), 3, "transposed", "contiguous"),
}
CASES = TYPES | SHAPES


def check(case, place=on_cpu, fetch=np.asarray):
    """Both directions, against the reference bit for bit. A fifth of the values are ties, and a fifth next to one."""
    random, code = np.random.default_rng(0), ALL_DTYPES[case.code]
    count = () if case.axis is None else case.shape[case.axis]
    scale, zero_point = random.uniform(0.01, 2, count), random.integers(*code.limits, count, endpoint=True)
    step = np.reshape(
        scale, [n if d == (case.axis or 0) % len(case.shape) and count != () else 1 for d, n in enumerate(case.shape)]
    )
    units, kind = random.uniform(-300, 300, case.shape), random.integers(0, 5, case.shape)
    x = np.asarray(np.where(kind < 2, np.floor(units) + 0.5 + kind * 1e-5, units) * step).astype(
        ALL_DTYPES[case.real].numpy
    )
    if x.size > 100:
        x.flat[7:77:10] = np.nan, np.inf, -np.inf, 6e4, -6e4, 0.0, -0.0
    q = np.asarray(random.integers(*code.limits, case.shape, endpoint=True), code.numpy)

    for function, source, options in ((dk.quantize, x, {"dtype": case.code}), (dk.dequantize, q, {})):
        want = function(source, scale, zero_point, **options, axis=case.axis, algorithm="reference")
        out, storage = place(np.zeros_like(want), case.out_layout or case.layout) if want.size else (None, None)
        placed = place(source, case.layout)[0]
        before = storage if out is None else fetch(storage).copy()
        got = fetch(function(placed, scale, zero_point, **options, axis=case.axis, out=out))
        np.testing.assert_array_equal(got, want, strict=True)
        if out is not None:
            changed = fetch(storage).view(f"u{want.itemsize}") != before.view(f"u{want.itemsize}")
            assert changed.sum() == np.count_nonzero(want), "something was written between the elements of out"
