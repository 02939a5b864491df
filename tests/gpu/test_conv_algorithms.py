"""Every algorithm in every direction against the reference, whole and in pieces."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import dnnkit as dk
from dnnkit.core.arrays import to_numpy
from tests import conv_gradient_cases
from tests.conv_cases import BASE, CASES, random_cases
from tests.conv_gradient_cases import GRADIENT_CASES
from tests.gpu.device import DEVICE, HAS_CARD, Declined, calling, check_direction, offers, place, tensor

pytestmark = pytest.mark.gpu

ALGORITHMS = ("implicit_gemm", "direct", "gemm", "winograd", "fft")
DIRECTIONS = ("forward", "data", "weights")
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)

# The interpreter takes these, with few channels. A card takes them all.
QUICK = {
    *("partial_tiles", "one_pixel", "pointwise_strided", "cropping", "same_with_even_window", "dilated"),
    *("reflect", "replicate", "circular_and_cropped", "one_dimension", "three_dimensions_strided", "depthwise_3d"),
    *("groups_with_tails", "packed", "whole_epilogue", "blend", "contiguous", "spaced", "dense_bfloat16"),
    *("groups_float64", "strided_blend", "stride_and_dilation_share_a_factor", "strided_reflect_blend"),
}


def sized_for_here(case):
    if HAS_CARD:
        return case
    groups = case.x[1] // case.w[1]
    inputs, outputs, groups = min(case.w[1], 2), min(case.w[0] // groups, 3), min(groups, 2)
    return case.but(x=(min(case.x[0], 2), groups * inputs, *case.x[2:]), w=(groups * outputs, inputs, *case.w[2:]))


def winograd_declines(direction, case):
    """The limits that docs/gpu.md states, so that support cannot be lost unseen."""
    window = np.array(case.w[2:])
    stride, dilation = (np.broadcast_to(case.options.get(name, 1), window.shape) for name in ("stride", "dilation"))
    if direction == "data":
        window, stride = -(-window // (stride // np.gcd(stride, dilation))), 1
    points = math.prod(1 if taps == 1 else 4 if taps < 4 else 6 if taps < 6 else 8 for taps in window)
    too_long = window.max() > 7 or np.sum(window > 5) > 1 or points > 64
    return bool(np.any((stride > 1) & (window > 1))) or window.max() < 2 or too_long


def check_or_decline(direction, case, algorithm):
    if algorithm == "winograd" and winograd_declines(direction, case):
        with pytest.raises(dk.Unsupported, match="winograd needs"):
            check_direction(direction, case, algorithm=algorithm)
    else:
        check_direction(direction, case, algorithm=algorithm)


@pytest.mark.parametrize(
    ("name", "direction", "algorithm"),
    [
        (name, direction, algorithm)
        for name in CASES | GRADIENT_CASES
        for direction in DIRECTIONS
        for algorithm in ALGORITHMS[2 * (direction == "forward") :]  # test_conv.py has the other two
        if name in (CASES if direction == "forward" else GRADIENT_CASES) and (HAS_CARD or name in QUICK)
    ],
)
def test_named_cases(name, direction, algorithm):
    check_or_decline(direction, sized_for_here((CASES | GRADIENT_CASES)[name]), algorithm)


@each_algorithm
@each_direction
def test_random_cases(direction, algorithm):
    @settings(max_examples=settings.default.max_examples // 20)
    @given(random_cases())
    def test(case):
        check_or_decline(direction, sized_for_here(case), algorithm)

    test()


@pytest.mark.parametrize(
    "name", ["partial_tiles", "one_channel", "blend", "one_dimension", "three_dimensions", "contiguous_with_tails"]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bias(name, dtype):
    check_direction("bias", GRADIENT_CASES[name].but(dtype=dtype))


@pytest.mark.parametrize("shape", [(70, 5), (0, 5), (0, 5, 3), (3, 5, 4, 2, 6)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "channel_slice"])
def test_bias_of_any_rank(shape, layout):
    values = np.arange(math.prod(shape)).reshape(shape) % 5
    dy = tensor(values, "float16", layout) if values.size else torch.empty(shape, device=DEVICE).half()
    out = dk.conv_backward_bias(dy, out=tensor(np.ones(5), layout="spaced"), blend=(2, 3))
    assert out.tolist() == (2 * values.sum((0, *range(2, len(shape)))) + 3).tolist()


@each_algorithm
@each_direction
def test_transposed(direction, algorithm):
    stride = 1 if algorithm == "winograd" and direction != "forward" else (2, 3)
    case = sized_for_here(BASE.but(stride=stride, dilation=(1, 2), activation="relu", blend=(0.5, 2.0)))
    conv_gradient_cases.check_transposed(
        case, direction=direction, output_padding=(0, 1), place=place, fetch=to_numpy, algorithm=algorithm
    )


def test_transposed_cells_that_no_tap_reaches_get_the_bias():
    case = BASE.but(x=(1, 8, 5, 6), w=(8, 8, 1, 2), padding=0, stride=3, activation="gelu", dtype="float16")
    conv_gradient_cases.check_transposed(case, place=place, fetch=to_numpy)


@each_direction
@pytest.mark.parametrize(
    ("start", "x", "window", "count"),
    [("F(", (1, 2, 9, 7), (3, 3), 2), ("F(", (1, 2, 9, 7), (5, 2), 2), ("tiles", (1, 2, 9, 20), (3, 3), 3)],
)
def test_every_size_of_tile(direction, start, x, window, count):
    case = BASE.but(x=x, w=(3, 2, *window))
    for rank in range(count):
        check_direction(direction, case, calling(start, rank))
    with pytest.raises(Declined):
        check_direction(direction, case, calling(start, count))


@pytest.mark.parametrize(
    ("direction", "window", "variant"),
    [("forward", (5, 5), "F(4x4)"), ("data", (1, 7), "F(1x2)"), ("weights", (7, 1), "F(2x1)")],
)
def test_tiles_of_eight_points(direction, window, variant):
    case = BASE.but(x=(4, 512, 13, 13), w=(64, 512, *window))
    check_direction(direction, sized_for_here(case), calling(variant))


@pytest.mark.parametrize(
    "changes",
    [
        {"stride": 2, "layout": "contiguous"},
        {"stride": (1, 3), "dilation": (2, 1), "padding": [(2, -1), (0, 3)], "dtype": "float16"},
        {"padding_mode": "reflect", "packed": True, "dtype": "float64"},
        {"x": (5, 3, 4, 5, 6), "w": (8, 3, 2, 3, 3), "stride": 2},
    ],
    ids=str,
)
def test_data_gradient_through_columns(changes):
    def in_pieces(function, *arrays, **options):
        (whole,) = (each for _, each in offers(*arrays, function=function, **options) if each.variant == "columns")
        with dk.config(workspace_limit=whole.workspace_bytes * 2 // 3):
            return calling("columns")(function, *arrays, **options)

    case = BASE.but(x=(5, 3, 11, 9), w=(8, 3, 4, 3)).but(**changes)
    check_direction("data", case, in_pieces)
    check_direction("data", case, calling("columns"))


@each_direction
@pytest.mark.parametrize("algorithm", ["gemm", "winograd", "fft"])
@pytest.mark.parametrize("batch", [1, 5], ids=["rows", "images"])
def test_pieces_stay_within_the_workspace_limit(direction, algorithm, batch):
    def within_a_limit(function, *arrays, **options):
        limit = dk.plan(function, *arrays, **options).workspace_bytes * 2 // 5
        with dk.config(workspace_limit=limit):
            assert 0 < dk.plan(function, *arrays, **options).workspace_bytes <= limit
            function(*arrays, **options)
        with dk.config(workspace_limit=8), pytest.raises(dk.Unsupported, match=r"needs \d+ bytes.* is 8"):
            function(*arrays, **options)

    mode = "zeros" if direction == "data" else "circular"
    case = BASE.but(x=(batch, 2, 45 // batch, 11), w=(3, 2, 3, 3), padding=[(2, 1), (1, -1)], padding_mode=mode)
    check_direction(direction, case.but(residual="out", blend=(0.5, 2.0)), within_a_limit, algorithm=algorithm)


@pytest.mark.parametrize("direction", ["data", "weights", "bias"])
@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_auto_needs_no_workspace(direction, layout):
    with dk.config(workspace_limit=0):
        check_direction(direction, BASE.but(stride=2, dtype="float16", layout=layout))


@pytest.mark.parametrize("algorithm", ["gemm", "winograd", "fft"])
def test_packed_weights_keep_a_form_for_each_use(algorithm):
    random = np.random.default_rng(0)
    x, w = tensor(random.standard_normal((1, 2, 5, 6))), tensor(random.standard_normal((2, 2, 3, 3)))
    packed = dk.pack(w)
    for _ in range(2):
        for function, options in [
            (dk.conv, {}),
            (dk.conv, {"dilation": 2}),
            (dk.conv_transpose, {}),
            (dk.conv_transpose, {"stride": 2}),
        ]:
            expected = function(x, w, **options, algorithm="reference")
            assert torch.allclose(function(x, packed, **options, algorithm=algorithm), expected, atol=1e-4)
    sizes = [dk.plan(dk.conv, x, each, algorithm=algorithm).workspace_bytes for each in (packed, w)]
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize(
    ("algorithm", "window", "options", "reason"),
    [
        ("winograd", (3, 3), {"stride": (1, 2)}, r"unit stride, got \(1, 2\)"),
        ("winograd", (8, 1), {}, r"2 to 7 taps along its longest axis, got \(8, 1\)"),
        ("winograd", (7, 6), {}, r"at most 5 taps along all axes but one, got \(7, 6\)"),
        ("winograd", (3, 5, 5), {}, r"at most 64 points.*\(3, 5, 5\)"),
        ("fft", (2, 2), {"dilation": 2**15, "padding": 2**14}, r"at most 268435456 cells, got \d+"),
    ],
)
def test_a_refusal_names_the_value(algorithm, window, options, reason):
    x, w = tensor(np.ones((1, 1, *[8] * len(window)))), tensor(np.ones((1, 1, *window)))
    with pytest.raises(dk.Unsupported, match=reason):
        dk.conv(x, w, **options, algorithm=algorithm)


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
@pytest.mark.parametrize("scale", [6e4, 1e-6])
def test_transforms_keep_the_range_of_float16(algorithm, scale):
    x = tensor(scale * np.random.default_rng(0).uniform(0.5, 1, (1, 2, 6, 6)), "float16")
    w = tensor(np.full((2, 2, 3, 3), min(0.05 / scale, 3e4)), "float16")
    assert torch.allclose(dk.conv(x, w, algorithm=algorithm), dk.conv(x, w, algorithm="reference"), rtol=2e-3)
