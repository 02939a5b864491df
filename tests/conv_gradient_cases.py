"""The checks that each case of tests/conv_cases.py goes through backwards, on every device.

`run(function, *arguments, **options)` makes the call. `place` and `fetch` are as in the forward check.
"""

import numpy as np

import dnnkit as dk
from dnnkit.core.dtypes import DTYPES
from tests.conv_cases import BASE, CASES, DEPTHWISE, GROUPS_OF_4, on_cpu, relative_error

GEOMETRY = ("stride", "padding", "dilation", "padding_mode")
FORWARD_ONLY = {"no_bias", "residual", "residual_in_another_layout", "residual_is_out"}

GRADIENT_CASES = {name: case for name, case in CASES.items() if name not in FORWARD_ONLY} | {
    "strided": BASE.but(stride=2),
    "strided_odd_image": BASE.but(x=(2, 32, 9, 7), stride=2),
    "strided_blend": BASE.but(w=(64, 32, 1, 2), padding=0, stride=(2, 3), blend=(0.5, -2.0)),
    "strided_contiguous": BASE.but(x=(2, 19, 9, 21), w=(23, 19, 3, 3), stride=2, layout="contiguous"),
    "stride_and_dilation_share_a_factor": BASE.but(x=(1, 32, 17, 19), stride=(2, 4), dilation=(2, 6), padding=3),
    "stride_beyond_the_image": BASE.but(x=(2, 32, 3, 4), stride=7),
    "strided_reflect_blend": BASE.but(stride=2, padding=2, padding_mode="reflect", blend=(2.0, 0.5)),
    "replicate_bfloat16": BASE.but(padding=[(2, 1), (1, 9)], padding_mode="replicate", dtype="bfloat16"),
    "patches": BASE.but(x=(2, 3, 16, 16), w=(48, 3, 4, 4), stride=4, padding=0),
    "groups_of_4_strided": GROUPS_OF_4.but(x=(2, 32, 9, 10), stride=2),
    "groups_of_4_3d": GROUPS_OF_4.but(x=(1, 32, 4, 5, 6), w=(32, 4, 3, 3, 3)),
    "depthwise_3d_strided": DEPTHWISE.but(x=(1, 16, 5, 6, 7), w=(16, 1, 3, 3, 3), stride=2),
    "three_taps_in_one_dimension": BASE.but(x=(2, 32, 50), w=(48, 32, 3)),
}
_LATEST = {}  # a reference, which serves one variant after another


def call(function, *arguments, **options):
    return function(*arguments, **options)


class Operands:
    """The arrays of a case's forward pass, with y standing for its gradient."""

    def __init__(self, case):
        self.case, self.dtype, self._random = case, DTYPES[case.dtype], np.random.default_rng(0)
        self.geometry = {name: case.options[name] for name in GEOMETRY if name in case.options}
        self.geometry["groups"] = case.x[1] // case.w[1]
        self.x, self.w = self.draw(case.x), self.draw(case.w, np.prod(case.w[1:]) ** -0.5)
        self.y = self.draw(dk.plan(dk.conv, self.x, self.w, algorithm="reference", **self.geometry).output_shape)

    def draw(self, shape, scale=1.0):
        return (scale * self._random.standard_normal(shape)).astype(self.dtype.numpy)

    def check(self, function, arrays, shapes, shape, run=call, place=on_cpu, fetch=np.asarray, **options):
        """Run into a NaN-filled output of that shape, and compare with the reference in float64."""
        case, options = self.case, options | {"blend": self.case.options.get("blend")}
        old = self.draw(shape) if (options["blend"] or (1, 0))[1] else np.full(shape, np.nan, self.dtype.numpy)
        if (key := repr((case, function, options))) not in _LATEST:
            want, wide = old.astype(np.float64), [a.astype(np.float64) for a in arrays]
            function(*wide, *shapes, out=want, **options | {"algorithm": "reference"})
            _LATEST.clear()
            _LATEST[key] = want
        want = _LATEST[key]

        out, storage = place(old, case.out_layout or case.layout)
        placed = [place(a, case.layout)[0] for a in arrays]
        placed = [dk.pack(p) if a is self.w and case.packed else p for a, p in zip(arrays, placed)]
        run(function, *placed, *shapes, out=out, **options)

        assert relative_error(fetch(out), want) <= self.dtype.tolerance
        written = np.count_nonzero(~np.isnan(fetch(storage).astype(np.float64)))
        assert written == want.size, "something was written between the elements of out"


def check_data(case, run=call, **options):
    a = Operands(case)
    a.check(dk.conv_backward_data, (a.y, a.w), [case.x], case.x, run, **a.geometry, **options)


def check_weights(case, run=call, **options):
    a = Operands(case)
    a.check(dk.conv_backward_weights, (a.y, a.x), [case.w], case.w, run, **a.geometry, **options)


def check_bias(case, run=call, **options):
    a = Operands(case)
    a.check(dk.conv_backward_bias, (a.y,), [], case.w[:1], run, **options)


def check_transposed(case, run=call, direction="forward", output_padding=0, **options):
    """From the case's output back to an image like its input. The case must pad with zeros."""
    a = Operands(case)
    geometry = {name: value for name, value in a.geometry.items() if name != "padding_mode"}
    geometry["output_padding"] = output_padding
    large = a.draw(dk.plan(dk.conv_transpose, a.y, a.w, algorithm="reference", **geometry).output_shape)
    if direction == "forward":
        arrays = (a.y, a.w, a.draw(case.x[1:2])) if case.bias else (a.y, a.w)
        options["activation"] = case.options.get("activation")
        a.check(dk.conv_transpose, arrays, [], large.shape, run, **geometry, **options)
    elif direction == "data":
        a.check(dk.conv_transpose_backward_data, (large, a.w), [], a.y.shape, run, **geometry, **options)
    else:
        a.check(dk.conv_transpose_backward_weights, (large, a.y), [case.w], case.w, run, **geometry, **options)
