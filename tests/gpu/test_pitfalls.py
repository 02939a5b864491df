"""Faults that users have met in other libraries, on each kernel."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dnnkit as dk
from dnnkit.backends.gpu import grid, launch
from dnnkit.core.arrays import to_numpy
from dnnkit.dispatch.primitive import MOST_PLANS
from dnnkit.ops.conv.api import CONV
from tests.conv_cases import BASE
from tests.gpu.device import DEVICE, HAS_CARD, check, exact_offers, needs_card, run_offer, tensor
from tests.gpu.kernels import each_kernel

pytestmark = pytest.mark.gpu

each_algorithm = pytest.mark.parametrize("algorithm", ["implicit_gemm", "direct"])
each_width = pytest.mark.parametrize("dtype", ["float32", "float16"])


def assert_every_variant_gives(expected, *arrays, **options):
    for offer in exact_offers(*arrays, **options):
        result = to_numpy(run_offer(offer, *arrays, **options))
        assert_array_equal(result.ravel(), np.ravel(expected), err_msg=offer[1].variant)


def small_integers(kernel, image=(6, 8), batch=2):
    """x and w whose sums are exact in float16."""
    random = np.random.default_rng(0)
    x = random.integers(-2, 3, (batch, kernel.inputs, *image))
    w = random.integers(-1, 2, (kernel.outputs, kernel.inputs // kernel.groups, 3, 3))
    return x.astype(np.float64), w.astype(np.float64)


@each_width
def test_the_stride_of_a_dimension_of_size_1_never_matters(dtype):
    x = tensor(np.arange(1, 10).reshape(1, 1, 3, 3), dtype, "contiguous")
    w = tensor(np.reshape([1, 2, 3, 4, 0, 1, 0, 0], (2, 1, 2, 2)), dtype)
    assert_every_variant_gives([37, 47, 67, 77, 2, 3, 5, 6], x, w)
    assert_every_variant_gives([37, 47, 67, 77, 2, 3, 5, 6], x.as_strided(x.shape, (7, 5, 3, 1)), w)


@each_width
def test_a_transposed_view_is_not_read_as_dense(dtype):
    x, w = tensor(np.arange(1, 10).reshape(1, 1, 3, 3), dtype), tensor([[[[1, 2], [3, 4]]]], dtype)
    assert_every_variant_gives([35, 45, 65, 75], x, w.transpose(2, 3))


@each_kernel
@pytest.mark.parametrize("view", ["sliced", "transposed", "broadcast"])
def test_views_of_every_operand(kernel, view):
    # The copy engine takes no stride of 0, so there another kernel must step in.
    conv = dk.conv if (kernel.name, view) == ("hopper", "broadcast") else kernel.conv
    seen = {
        "sliced": lambda array: torch.cat([array, array], 3)[..., 1::2],
        "transposed": lambda array: array.transpose(2, 3),
        "broadcast": lambda array: array[:, :, :1].expand(array.shape),
    }[view]
    x, w = (seen(tensor(values, "float16")) for values in small_integers(kernel))
    options = {"padding": 1, "groups": kernel.groups}
    residual = seen(tensor(np.arange(2 * kernel.outputs * 48).reshape(2, -1, 6, 8) % 7, "float16"))
    expected = dk.conv(x, w, residual=residual, **options, algorithm="reference")
    assert torch.equal(conv(x, w, residual=residual, **options), expected)


def test_float32_is_not_rounded_unasked():
    x = tensor(np.full((8, 64, 16, 16) if HAS_CARD else (1, 64, 4, 4), 1 + 2.0**-12))
    assert_every_variant_gives(to_numpy(x), x, tensor(np.eye(64).reshape(64, 64, 1, 1)))


@needs_card
def test_tf32_is_used_on_request():
    x, w = tensor(np.full((8, 64, 16, 16), 1 + 2.0**-12)), tensor(np.eye(64).reshape(64, 64, 1, 1))
    with dk.config(tf32=True):
        for offer in exact_offers(x, w):
            assert torch.all(run_offer(offer, x, w) == (x if offer[0] == "direct" else 1))


@each_kernel
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_gives_its_limits(kernel, activation):
    x, w = (tensor(0 * values, "float16") for values in small_integers(kernel, (3, 4), batch=1))
    bias = tensor(np.resize([np.inf, -np.inf, -20, 20], kernel.outputs), "float16")
    y = to_numpy(kernel.conv(x, w, bias, groups=kernel.groups, activation=activation))
    assert_allclose(y[0, :, 0, 0], np.resize([np.inf, 0, 0, 20], kernel.outputs), rtol=0, atol=1e-7)


@each_width
def test_same_padding_with_dilation(dtype):
    x, w = tensor([[[1, 2, 3, 4, 5, 6]]], dtype), tensor([[[1, 10]]], dtype)
    assert_every_variant_gives([30, 41, 52, 63, 4, 5], x, w, dilation=3, padding="same")


@each_algorithm
@each_width
def test_an_empty_batch(algorithm, dtype):
    x = torch.empty(0, 2, 5, 5, dtype=getattr(torch, dtype), device=DEVICE)
    assert dk.conv(x, x.new_ones(1, 2, 3, 3), algorithm=algorithm).shape == (0, 1, 3, 3)


@each_kernel
def test_samples_more_than_2_to_the_31_elements_apart(kernel):
    x, w = (tensor(values, "float16") for values in small_integers(kernel))
    options = {"padding": 1, "groups": kernel.groups}
    expected = dk.conv(x, w, **options, algorithm="reference")

    apart = 2**31 + 64
    storage = x.new_empty(apart + 2**16)  # of which only the two ends are touched
    far_x = storage.as_strided(x.shape, (apart, *x.stride()[1:])).copy_(x)
    far_out = storage.as_strided(expected.shape, (apart, *expected.stride()[1:]), 2**15).copy_(expected)
    kernel.conv(far_x, w, residual=far_out, out=far_out, **options)
    assert torch.equal(far_out, 2 * expected)


@each_algorithm
def test_a_stride_and_a_dilation_near_2_to_the_31(algorithm):
    huge = 2**31 - 1
    x, w = tensor([[[1, 2, 3]]]), tensor([[[1, 10, 100]]])
    y = dk.conv(x, w, stride=huge, dilation=huge, padding=[(huge, huge)], algorithm=algorithm)
    assert y.ravel().tolist() == [10]


@each_kernel
def test_programs_in_several_rows_of_the_grid(kernel, monkeypatch):
    if kernel.name != "hopper":  # which has one program a multiprocessor
        monkeypatch.setattr(grid, "ROW", 2)
    check(kernel.adapt(BASE.but(x=(5, 32, 4, 29))), kernel.conv)


@pytest.mark.parametrize(
    ("batch", "channels"),
    [(65536, 1), *(pytest.param(*shape, marks=needs_card) for shape in [(1, 65536), (1, grid.ROW + 3)])],
)
def test_sizes_beyond_the_limits_of_a_grid(batch, channels):
    x, w = torch.full((batch, channels, 1, 1), 3.0, device=DEVICE), torch.full((channels, 1, 1, 1), 2.0, device=DEVICE)
    for offer in exact_offers(x, w, groups=channels)[: None if HAS_CARD else 1]:
        assert torch.all(run_offer(offer, x, w, groups=channels) == 6)


@each_kernel
@pytest.mark.parametrize("in_place", [False, True])
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(kernel, in_place):
    x, w = small_integers(kernel, (9, 12))
    x[0, 1, 4, 4], x[1, -1, 0, 10], x[1, 0, 7, 1], w[3, 0, 0, 0] = np.nan, np.inf, -np.inf, np.inf
    x, w = tensor(x, "float16"), tensor(w, "float16")
    options = {"padding": 1, "stride": (1, 2), "groups": kernel.groups}
    expected = to_numpy(dk.conv(x, w, **options, algorithm="reference"))

    out = tensor(np.ones(expected.shape), "float16")
    kernel.conv(x, w, residual=out if in_place else None, out=out, **options)
    assert_array_equal(to_numpy(out), expected + in_place)


@pytest.mark.parametrize(
    ("dtype", "inputs", "groups"), [("float32", 8, 1), ("float16", 64, 1), ("float16", 32, 8), ("float16", 3, 1)]
)
def test_changing_shapes_share_a_few_kernels(dtype, inputs, groups, monkeypatch):
    compiled, prepare = set(), launch.prepare

    def recording(program, *rest, **named):
        compiled.add(program.specialisation)
        return prepare(program, *rest, **named)

    monkeypatch.setattr(launch, "prepare", recording)
    w = dk.pack(tensor(np.ones((max(inputs, 8), inputs // groups, 3, 3)), dtype))
    storage, variants = torch.empty(3 * 16 * 2015 * inputs, dtype=w.dtype, device=DEVICE), set()
    for width in range(16, 2016, 1 if dtype == "float32" else 7):
        batch = 1 + width % 3
        x = storage[: batch * 16 * width * inputs].view(batch, 16, width, inputs).permute(0, 3, 1, 2)
        variants.add(dk.plan(dk.conv, x, w, groups=groups, padding="same", stride=2).variant)
    assert len(compiled) == len(variants) <= 5
    assert len(CONV.runners) <= MOST_PLANS


def test_workspace_is_the_copy_of_the_weights_and_can_be_refused():
    x, w = tensor(np.ones((8, 64, 16, 16)), "float16"), tensor(np.ones((64, 64, 3, 3)), "float16", "contiguous")
    whole = [each for name, each in exact_offers(x, w) if name != "gemm" and not each.variant.startswith("split")]
    assert {each.workspace_bytes for each in whole} == {0, w.nbytes}
    assert dk.plan(dk.conv, x, dk.pack(w)).workspace_bytes == 0
    with dk.config(workspace_limit=0):
        assert dk.plan(dk.conv, x, w, algorithm="implicit_gemm").workspace_bytes == 0
