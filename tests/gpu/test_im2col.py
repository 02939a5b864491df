"""The GPU's im2col and col2im against the reference. Each case compiles two kernels, so the cases are few."""

import numpy as np
import pytest
import torch

import dnnkit as dk
from dnnkit.backends.gpu import grid
from dnnkit.core.arrays import to_numpy
from dnnkit.ops.im2col.api import COL2IM, IM2COL
from tests import im2col_cases
from tests.gpu.device import DEVICE, HAS_CARD, needs_card
from tests.gpu.subprocesses import TARGETS, run_module
from tests.im2col_cases import CASES, check, check_col2im

pytestmark = pytest.mark.gpu

ON_CARD = (
    *("gemm", "gemm_dilated", "gemm_cropping", "gemm_three_dimensions", "gemm_stem", "gemm_bfloat16", "gemm_int8"),
    *("unfold", "unfold_many_taps", "unfold_one_dimension", "unfold_float16", "unfold_float64"),
    *("groups_of_4_uint8", "group_first", "groups_inside_rows", "depthwise", "gemm_from_planar", "gemm_spaced"),
    "unfold_from_channels_last",
)
_MARGIN = 256  # bytes on each side of an array on a card, where there are no guard pages


@pytest.fixture(autouse=True)
def _fresh_runners():
    yield
    IM2COL.runners.clear()
    COL2IM.runners.clear()


def place(values, layout):
    view, storage = im2col_cases.on_cpu(values, layout, at_end=values.nbytes % 16 == 0)
    storage, start = torch.from_numpy(storage), 0
    if HAS_CARD:
        storage, start = torch.nn.functional.pad(storage, (_MARGIN, _MARGIN), value=255).cuda(), _MARGIN
    steps = [stride // view.itemsize for stride in view.strides]
    typed = storage.view(getattr(torch, values.dtype.name))
    return typed.as_strided(view.shape, steps, start // view.itemsize), storage


@pytest.mark.parametrize("name", ON_CARD if HAS_CARD else CASES)
def test_named_cases(name):
    check(CASES[name], place, to_numpy)


def test_exact_sums_into_int32():
    check_col2im(CASES["groups_of_4_uint8"], place, to_numpy, out_dtype=np.int32)


@pytest.mark.parametrize("name", ["gemm", "unfold"])
def test_64_bit_offsets(name, monkeypatch):
    monkeypatch.setattr(grid, "is_wide", lambda magnitudes: True)
    check(CASES[name], place, to_numpy)


@needs_card
def test_columns_of_over_2_to_the_31_elements():
    x = dk.channels_last(torch.randint(0, 28, (64, 64, 256, 256), dtype=torch.uint8, device=DEVICE))
    columns = dk.im2col(x, 3, padding=1)
    assert columns.numel() > 2**31
    assert torch.equal(columns.view(64, 256, 256, 9, 64)[..., 4, :], x.permute(0, 2, 3, 1))
    assert torch.equal(dk.col2im(columns, x.shape, 3, padding=1)[..., 1:-1, 1:-1], 9 * x[..., 1:-1, 1:-1])


@pytest.mark.parametrize("name", ["gemm", "unfold"])
def test_new_sizes_and_pad_values_share_their_kernels(name, monkeypatch):
    from dnnkit.backends.gpu import launch

    seen, prepare, case = set(), launch.prepare, CASES[name]
    monkeypatch.setattr(launch, "prepare", lambda p, *a, **k: seen.add(p.specialisation) or prepare(p, *a, **k))
    for batch, height, width in [(2, 6, 7), (1, 2, 16), (3, 5, 3)]:
        check(case.but(x=(batch, case.x[1], height, width)), place, to_numpy)
    x = place(np.ones(case.x, np.float32), case.image)[0]
    assert dk.im2col(x, 3, **case.options, pad_value=-np.inf)[0, 0, 0] == -np.inf
    assert len(seen) == 2


@pytest.mark.parametrize("value", [1, 2, 3, 7, 56, 641, 2**16 + 1, 2**29 + 1, 2**30 - 1])
def test_division_by_multiplying_is_exact_up_to_the_largest_pixel(value):
    _, multiplier, shift = (each.value for each in grid.divisor_of(value, grid.Grid(wide=False, chained=False)))
    top = (2**31 - 1) // value * value
    for pixel in (0, value - 1, value, top - 1, top, 2**31 - 1):
        assert 2 * pixel * (multiplier + 2**32) >> 32 >> shift == pixel // value


@pytest.mark.skipif(HAS_CARD, reason="the other tests compile for the card")
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_compile(target):
    names = "groups_of_4_uint8", "unfold_from_channels_last"
    compiled = run_module("tests.gpu.cross_compile_im2col", target, *names).splitlines()
    assert {line.split()[1] for line in compiled} == {"patches", "planes", "gather"}
