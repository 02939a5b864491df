"""The gradients' own kernels and tile variants, and the faults that users have met in other libraries."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.backends.gpu import card, grid, launch
from dnnkit.core.arrays import to_numpy
from tests.conv_cases import BASE
from tests.conv_gradient_cases import GRADIENT_CASES
from tests.gpu.device import (
    DEVICE,
    HAS_CARD,
    Declined,
    calling,
    check_direction,
    exact_offers,
    offers,
    run_offer,
    tensor,
)
from tests.gpu.kernels import CHANNELWISE, GATHER, HOPPER, SMALL_GROUPS, STEM, as_parameter, each_kernel
from tests.gpu.test_conv_algorithms import each_algorithm

pytestmark = pytest.mark.gpu

each_gradient = pytest.mark.parametrize("direction", ["data", "weights"])

FUNCTIONS = {"data": dk.conv_backward_data, "weights": dk.conv_backward_weights}

# What each fast kernel must take, in both directions.
COMMON = ("partial_tiles", "one_pixel", "no_padding", "unequal_padding", "cropping", "strided_odd_image", "blend")
TAKES = {
    SMALL_GROUPS: (*COMMON, "padding_wider_than_window", "reflect", "dense_bfloat16"),
    CHANNELWISE: (*COMMON, "padding_wider_than_window", "depthwise_3d", "dense_bfloat16"),
    STEM: (*COMMON, "stem", "same_with_even_window", "circular_and_cropped", "contiguous_stem", "dense_bfloat16"),
    HOPPER: (
        *COMMON,
        *("pointwise", "pointwise_strided", "pointwise_padded", "unequal_strides", "dilated", "one_dimension"),
        *("dilated_beyond_the_image", "three_dimensions_strided", "stride_and_dilation_share_a_factor", "packed"),
        *("strided_blend", "stride_beyond_the_image", "dense_bfloat16"),
    ),
}


@pytest.fixture
def _many_multiprocessors(monkeypatch):
    """So that a small problem is split in the interpreter too."""
    if not HAS_CARD:
        monkeypatch.setattr(card, "_detect", lambda index: card.Card(0, "cuda", 80, 8, 163 << 10))


def adapted(kernel, case):
    case = kernel.adapt(case)
    return case.but(w=(192, *case.w[1:])) if kernel is HOPPER else case  # Both ways the depth is whole steps.


def operands(kernel, direction, image=(6, 8), batch=2, **options):
    """Small integers, whose sums are exact: dy, the other array and the result's shape; then the options."""
    case, random = adapted(kernel, BASE.but(x=(batch, 32, *image))), np.random.default_rng(0)
    options |= {"padding": 1, "groups": kernel.groups}
    x, w = (random.integers(-1, 2, shape).astype(np.float64) for shape in (case.x, case.w))
    dy = random.integers(-1, 2, dk.plan(dk.conv, x, w, **options, algorithm="reference").output_shape)
    return dy.astype(np.float64), *((w, x.shape) if direction == "data" else (x, w.shape)), options


@each_gradient
@pytest.mark.parametrize(
    ("kernel", "name"), [as_parameter(k, name, id=f"{k.name}-{name}") for k, names in TAKES.items() for name in names]
)
def test_each_fast_kernel_on_each_geometry(kernel, name, direction):
    check_direction(direction, adapted(kernel, GRADIENT_CASES[name]), calling(kernel.name))


RAGGED = BASE.but(x=(3, 72, 7, 9), w=(136, 72, 3, 2), stride=(1, 2), dtype="float16")
DEEP = RAGGED.but(x=(3, 264, 7, 9), w=(256, 264, 3, 2))
GROUPED = BASE.but(x=(5, 48, 5, 9), dtype="float16")
VARIANT_CASES = [
    (GATHER, "weights", "float16", RAGGED, 6),
    (GATHER, "weights", "float32", RAGGED.but(x=(3, 12, 7, 9), w=(40, 12, 3, 2), dtype="float32"), 3),
    (GATHER, "data", "float16", RAGGED.but(x=(1, 72, 7, 9), w=(24, 72, 3, 2)), 5),
    (GATHER, "weights", "copied_images", BASE.but(x=(2, 8, 5, 6), w=(8, 8, 3, 3), layout="contiguous"), 2),
    (
        GATHER,
        "data",
        "copies",
        BASE.but(x=(2, 8, 5, 4), w=(8, 8, 2, 2), stride=2, layout="contiguous", dtype="float16"),
        6,
    ),
    (SMALL_GROUPS, "weights", "depthwise", GROUPED.but(w=(48, 1, 2, 3)), 2),
    (SMALL_GROUPS, "weights", "of_16", GROUPED.but(w=(48, 16, 3, 3), stride=2, dtype="bfloat16"), 2),
    (SMALL_GROUPS, "data", "of_16", GROUPED.but(w=(48, 16, 3, 3), stride=2), 2),
    (CHANNELWISE, "weights", "float16", GROUPED.but(x=(3, 8, 3, 9), w=(8, 1, 2, 3)), 4),
    (CHANNELWISE, "weights", "large", GROUPED.but(x=(1, 3, 5, 9), w=(3, 1, 7, 7), dtype="float32"), 2),
    (STEM, "data", "one_channel", BASE.but(x=(3, 1, 9, 26), w=(40, 1, 5, 8), stride=2, dtype="float16"), 1),
    (STEM, "weights", "three_dimensions", BASE.but(x=(1, 2, 3, 4, 9), w=(8, 2, 2, 3, 3)), 1),
    (HOPPER, "data", "float16", DEEP, 5),
    (HOPPER, "data", "groups", RAGGED.but(x=(3, 384, 7, 9), w=(192, 128, 3, 2)), 4),
    (HOPPER, "weights", "float16", DEEP.but(w=(264, 264, 3, 2)), 9),
    (HOPPER, "weights", "groups", RAGGED.but(w=(120, 24, 3, 2), dtype="bfloat16"), 4),
    (HOPPER, "weights", "bundles_of_4", RAGGED.but(w=(72, 4, 3, 3)), 4),
    (HOPPER, "weights", "bundles_of_32", RAGGED.but(x=(3, 96, 7, 9), w=(96, 32, 3, 2)), 4),
    (HOPPER, "weights", "depthwise", RAGGED.but(w=(72, 1, 5, 5)), 4),
]


@pytest.mark.usefixtures("_many_multiprocessors")
@pytest.mark.parametrize(
    ("kernel", "direction", "case", "count"),
    [as_parameter(k, d, case, count, id=f"{k.name}-{d}-{name}") for k, d, name, case, count in VARIANT_CASES],
)
def test_every_tile_variant(kernel, direction, case, count):
    for rank in range(count):
        check_direction(direction, case, calling(kernel.name, rank))
    with pytest.raises(Declined):
        check_direction(direction, case, calling(kernel.name, count))


@each_algorithm
def test_a_float32_gradient_beside_16_bit_images_is_not_rounded(algorithm):
    dy, x = tensor(np.full((3, 8, 6, 6), 1023), "float16"), tensor(np.full((3, 8, 8, 8), 1 + 2.0**-10), "float16")
    out = tensor(np.ones((8, 8, 3, 3)), "float32", "transposed")
    dk.conv_backward_weights(dy, x, out.shape, out=out, blend=(1, 1), algorithm=algorithm)
    assert np.allclose(to_numpy(out), 108 * 1023 * (1 + 2.0**-10) + 1, rtol=1e-5)


def assert_each_algorithm_gives(expected, function, signal, window, third, *, dtype, **options):
    arrays = tensor([[signal]], dtype), tensor([[window]], dtype), third
    for offer in exact_offers(*arrays, function=function, **options):
        out = tensor(np.full((1, 1, len(expected)), np.nan), dtype)
        run_offer(offer, *arrays, function=function, out=out, **options)
        assert_array_equal(to_numpy(out).ravel(), expected, err_msg=offer[1].variant)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_cells_that_no_window_reaches(dtype):
    data = dk.conv_backward_data
    assert_each_algorithm_gives([3, 0, 6, 0], data, [1, 2], [3], (1, 1, 4), dtype=dtype, stride=2)
    expected = [2, 3, 5, 7, 3, 4, 5, 0]
    assert_each_algorithm_gives(expected, data, [1, 1], [1, 2, 3, 4, 5], (1, 1, 8), dtype=dtype, stride=3, padding=1)
    assert_each_algorithm_gives([0], data, [1], [1], (1, 1, 1), dtype=dtype, stride=3, padding=[(1, 0)])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_parameter_of_a_transposed_convolution_at_once(dtype):
    options = {"stride": 2, "padding": 1, "output_padding": 1, "dilation": 2}
    expected = [0.5, 12.5, 0.5, 123.5, 0.5, 230.5, 0.5, 300.5]
    bias = tensor([0.5], dtype)
    assert_each_algorithm_gives(expected, dk.conv_transpose, [1, 2, 3], [1, 10, 100], bias, dtype=dtype, **options)


@each_algorithm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_empty_batch(algorithm, dtype):
    x, dy, w = (torch.ones(shape, dtype=dtype, device=DEVICE) for shape in [(0, 2, 5, 5), (0, 1, 3, 3), (1, 2, 3, 3)])
    assert dk.conv(x, w, algorithm=algorithm).shape == dy.shape
    assert dk.conv_backward_data(dy, w, x.shape, algorithm=algorithm).shape == x.shape
    assert torch.all(dk.conv_backward_weights(dy, x, w.shape, out=np.nan * w, algorithm=algorithm) == 0)
    assert torch.all(dk.conv_backward_weights(dy, x, w.shape, out=w, blend=(2, 3), algorithm=algorithm) == 3)


@each_algorithm
@pytest.mark.usefixtures("_many_multiprocessors")
def test_the_same_bits_on_every_run_and_at_every_thread_count(algorithm):
    shape, random = (8, 16, 20, 20) if HAS_CARD else (3, 2, 8, 8), np.random.default_rng(0)
    dy, x = (tensor(random.standard_normal(shape)) for _ in range(2))
    results = set()
    for threads in (1, 2, 3, 8) * 5 if HAS_CARD else (1, 8):
        with dk.config(threads=threads):
            dw = dk.conv_backward_weights(dy, x, (shape[1], shape[1], 3, 3), padding=1, algorithm=algorithm)
        results.add(to_numpy(dw).tobytes())
    assert len(results) == 1


@each_kernel
@each_gradient
@pytest.mark.parametrize("stride", [1, 2])
def test_nan_and_infinity_reach_only_the_results_that_read_them(kernel, direction, stride):
    dy, other, shape, options = operands(kernel, direction, (8, 8), stride=stride)
    dy[0, 1, 2, 2], dy[1, -1, 0, 3] = np.nan, np.inf
    if direction == "weights":
        other[0, 0, 0, 0], other[1, 2, -1, -1] = np.nan, -np.inf
    arguments = tensor(dy, "float16"), tensor(other, "float16"), shape
    expected = to_numpy(FUNCTIONS[direction](*arguments, **options, algorithm="reference"))
    result = to_numpy(calling(kernel.name)(FUNCTIONS[direction], *arguments, **options))
    if direction == "weights" and kernel in (HOPPER, STEM, CHANNELWISE):  # At an edge they spread it over the window.
        expected, result = (np.where(np.isfinite(a).all((2, 3), keepdims=True), a, np.nan) for a in (expected, result))
    assert_array_equal(result, expected)


@pytest.mark.parametrize("direction", ["forward", "data", "weights"])
@pytest.mark.parametrize(
    ("image", "dtype", "out_layout", "pixels"),
    [((6, 4), "float16", None, 8), ((2, 3, 6), "bfloat16", "channels_last", 4), ((1, 14), "float32", None, 2)],
)
def test_pointwise_layers_load_planes_as_vectors(image, dtype, out_layout, pixels, direction):
    def call(function, *arrays, **options):
        found = offers(*arrays, function=function, **options)
        offer = next(each for each in found if each[1].variant.endswith(f"by {pixels} pixels"))
        return run_offer(offer, *arrays, function=function, **options)

    case = BASE.but(x=(7, 24, *image), w=(40, 24, *[1] * len(image)), padding=0, layout="contiguous", dtype=dtype)
    check_direction(direction, case.but(out_layout=out_layout), call)


@pytest.mark.usefixtures("_many_multiprocessors")
@pytest.mark.parametrize(
    ("direction", "case"),
    [
        ("forward", BASE.but(x=(2, 130, 4, 3), w=(24, 130, 3, 3), dtype="float16", residual="out", activation="relu")),
        ("forward", BASE.but(x=(1, 300, 4, 4), w=(10, 300, 1, 1), padding=0, layout="contiguous")),
        ("data", BASE.but(x=(3, 12, 5, 4), w=(70, 12, 3, 3), stride=2, dtype="float64")),
    ],
)
def test_a_deep_layer_with_few_tiles_is_split(direction, case):
    check_direction(direction, case.but(blend=(2, 0.5)), calling("split"))


@each_algorithm
def test_cells_past_the_last_window_are_never_read(algorithm):
    x = np.full((1, 8, 9, 9), np.nan)
    x[..., 1:7, 1:7] = 1
    x, dy, w = (tensor(each, "float16") for each in (x, np.ones((1, 8, 4, 4)), np.ones((8, 8, 3, 3))))
    options = {"padding": [(-1, -2)] * 2, "algorithm": algorithm}
    assert torch.all(dk.conv(x, w, **options) == 72)
    assert torch.all(dk.conv_backward_weights(dy, x, w.shape, **options) == 16)
    assert torch.all(dk.conv_backward_weights(dy, x, (8, 1, 3, 3), groups=8, **options) == 16)


@each_kernel
@each_gradient
def test_samples_more_than_2_to_the_31_elements_apart(kernel, direction):
    dy, other, shape, options = operands(kernel, direction)
    dy, other = tensor(dy, "float16"), tensor(other, "float16")
    expected = FUNCTIONS[direction](dy, other, shape, **options, algorithm="reference")
    apart = 2**31 + 64
    storage = dy.new_empty(apart + 2**16)  # of which only the two ends are touched

    def far(array, start):
        return storage.as_strided(array.shape, (apart, *array.stride()[1:]), start).copy_(array)

    other, out = (other, far(expected * 0, 2**15)) if direction == "data" else (far(other, 2**15), None)
    result = calling(kernel.name)(FUNCTIONS[direction], far(dy, 0), other, shape, out=out, **options)
    assert torch.equal(result, expected)


@each_algorithm
@each_gradient
def test_64_bit_offsets_and_programs_in_several_rows_of_the_grid(algorithm, direction, monkeypatch):
    monkeypatch.setattr(grid, "is_wide", lambda magnitudes: True)
    monkeypatch.setattr(grid, "ROW", 2)
    case = BASE.but(x=(5, 2, 4, 29), w=(3, 2, 3, 3), padding_mode="reflect", blend=(1, 1))
    check_direction(direction, case, algorithm=algorithm)


@pytest.mark.parametrize("kernel", [GATHER, SMALL_GROUPS, STEM], ids=lambda kernel: kernel.name)
@each_gradient
def test_changing_shapes_share_a_few_kernels(kernel, direction, monkeypatch):
    compiled = set()
    monkeypatch.setattr(launch, "prepare", lambda program, *rest, **named: compiled.add(program.specialisation))
    w = tensor(np.ones(kernel.adapt(BASE).w), "float16")
    for width in range(16, 2016, 61):
        batch = 1 + width % 3
        x, dy = (w.new_empty(batch, 16, width, n).permute(0, 3, 1, 2) for n in (kernel.inputs, kernel.outputs))
        others = (w, x.shape) if direction == "data" else (x, w.shape)
        dk.plan(FUNCTIONS[direction], dy, *others, padding=1, groups=kernel.groups)
    assert len(compiled) <= 10


@each_gradient
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 4, 1), (64, 64, 1), (64, 64, 16)])
def test_no_two_variants_share_a_name(inputs, outputs, groups, stride, direction):
    shapes = (2, outputs, 8 // stride, 8 // stride), (outputs, inputs // groups, 3, 3), (2, inputs, 8, 8)
    dy, w, x = (tensor(np.ones(shape), "float16", "contiguous" if groups == 1 else "channels_last") for shape in shapes)
    others = (w, x.shape) if direction == "data" else (x, w.shape)
    found = offers(dy, *others, function=FUNCTIONS[direction], stride=stride, padding=1, groups=groups)
    assert len({(algorithm, candidate.variant) for algorithm, candidate in found}) == len(found)
