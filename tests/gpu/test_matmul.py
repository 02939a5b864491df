"""Every kernel of the matrix product, and every tile, against NumPy."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import dnnkit as dk
from dnnkit.backends.gpu import card
from dnnkit.core.arrays import to_numpy
from dnnkit.ops.matmul.gpu import splits
from tests import matmul_cases
from tests.gpu import device, interpreter
from tests.gpu.device import HAS_CARD, needs_card, tensor
from tests.matmul_cases import BASE, BATCH, CASES, ROW, random_cases

pytestmark = pytest.mark.gpu

check = functools.partial(matmul_cases.check, place=device.place, fetch=to_numpy)


def check_every_variant(case):
    offers = []

    def first(*arrays, **options):
        offers.extend(device.offers(*arrays, function=dk.matmul, **options))
        return device.run_offer(offers[0], *arrays, function=dk.matmul, **options)

    check(case, first)
    for offer in offers[1:]:
        check(case, functools.partial(device.run_offer, offer, function=dk.matmul))


@pytest.fixture
def many_multiprocessors(monkeypatch):
    if not HAS_CARD:
        monkeypatch.setattr(card, "_detect", lambda index: card.Card(0, "cuda", 80, 8, interpreter.CARD.shared_bytes))


@pytest.mark.parametrize("name", CASES)
def test_gemm(name):
    check(CASES[name], algorithm="gemm")


@pytest.mark.parametrize("name", [name for name in CASES if "row" in name or "vector" in name or "one_col" in name])
def test_gemv(name):
    check(CASES[name], algorithm="gemv")


def test_gemv_declines_many_rows():
    with pytest.raises(dk.Unsupported, match="needs at most 8 rows or a single column, got 64 rows and 128 columns"):
        check(BASE, algorithm="gemv")


@settings(max_examples=settings().max_examples // 4)
@given(random_cases())
def test_random_cases(case):
    check(case)


@pytest.mark.parametrize("dtype", ["float16", "float32"] if HAS_CARD else ["float16"])
@pytest.mark.parametrize("rows", [136 if HAS_CARD else 40, 3])
def test_every_tile(rows, dtype):
    columns = 136 if HAS_CARD else 24
    check_every_variant(BASE.but(a=(rows, 192), b=(192, columns), dtype=dtype, activation="relu", packed=rows < 8))


DEEP = BASE.but(a=(9, 4104), b=(4104, 24), activation="relu", blend=(2.0, 0.5))
SPLIT = {
    "tiles": DEEP.but(dtype="float16"),
    "row": DEEP.but(a=(4104,), out_layout="spaced"),
    "column": DEEP.but(a=(2, 40000), b=(40000,), packed=True),
    "batch": DEEP.but(a=(2, 9, 4104), b=(2, 4104, 24), out_layout="transposed"),
}


@pytest.mark.parametrize("name", SPLIT)
def test_split_sums(name, many_multiprocessors):
    def split(*arrays, **options):
        offers = device.offers(*arrays, function=dk.matmul, **options)
        offer = next(offer for offer in offers if offer[1].workspace_bytes)
        return device.run_offer(offer, *arrays, function=dk.matmul, **options)

    check(SPLIT[name], split)


def test_many_shares_add_up_in_float64(many_multiprocessors, monkeypatch):
    """tests/scale has the sums that need it."""
    monkeypatch.setattr(splits, "_MOST_SHARES", 1)
    test_split_sums(next(iter(SPLIT)), many_multiprocessors)


def test_no_workspace_is_needed(many_multiprocessors):
    with dk.config(workspace_limit=0):
        check(DEEP)


@needs_card
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "channel_slice"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_large_products(dtype, layout):
    check_every_variant(BASE.but(a=(2, 600, 320), b=(320, 1032), dtype=dtype, a_layout=layout, b_layout=layout))


@needs_card
@pytest.mark.parametrize("case", [BASE.but(a=(600, 512), b=(512, 520)), ROW.but(a=(3, 512), b=(512, 520)), BATCH])
def test_tf32_is_opt_in(case):
    check(case)
    a, b = (tensor(np.random.default_rng(0).random(shape), layout="contiguous") for shape in (case.a, case.b))
    with dk.config(tf32=True):
        np.testing.assert_allclose(to_numpy(dk.matmul(a, b)), to_numpy(a) @ to_numpy(b), rtol=2e-3)


@needs_card
@pytest.mark.parametrize("rows", [1, 40])
def test_offsets_past_32_bits(rows):
    apart = torch.zeros(2**31 + 4096, dtype=torch.float16, device="cuda").as_strided((2, rows, 64), (2**31 + 64, 64, 1))
    apart.copy_(torch.randint(-3, 4, apart.shape))
    b = torch.randint(-3, 4, (2, 64, 32)).to(apart)
    assert torch.equal(dk.matmul(apart, b), apart.contiguous() @ b)
