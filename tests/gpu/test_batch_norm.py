"""The GPU's batch norm against the reference. Each case compiles several kernels, so a card runs fewer of them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.backends.gpu import grid
from dnnkit.core.arrays import to_numpy
from tests import activation_cases
from tests.batch_norm_cases import ALGORITHMS, CASES, FUSED, LARGE, LAYOUTS, PLANAR, check, random_cases
from tests.batch_norm_pitfalls import Pitfalls, each_algorithm
from tests.effort import THOROUGH
from tests.gpu.device import DEVICE, HAS_CARD, needs_card
from tests.gpu.subprocesses import TARGETS, run_module
from tests.gpu.test_im2col import place

pytestmark = pytest.mark.gpu


class TestPitfalls(Pitfalls):
    place, fetch = staticmethod(place), staticmethod(to_numpy)


@each_algorithm
@pytest.mark.parametrize("name", CASES | LARGE if HAS_CARD or THOROUGH else [*CASES, "many_short_runs"])
def test_named_cases(name, algorithm):
    check((CASES | LARGE)[name], algorithm, place, to_numpy)


@settings(max_examples=settings().max_examples // (20 if HAS_CARD else 4))
@given(random_cases(LAYOUTS[:-1]), st.sampled_from(ALGORITHMS))
def test_random_cases(case, algorithm):
    check(case, algorithm, place, to_numpy)


@pytest.mark.parametrize("dtype", ["float32"] if HAS_CARD else ["float32", "float64"])
@pytest.mark.parametrize("activation", activation_cases.ACTIVATIONS, ids=repr)
def test_slopes(activation, dtype):
    activation_cases.check_slopes(activation, dtype, lambda values: place(values, "contiguous")[0], to_numpy)


@pytest.mark.parametrize("case", [FUSED, PLANAR], ids=["channels_last", "planar"])
def test_64_bit_offsets(case, monkeypatch):
    monkeypatch.setattr(grid, "is_wide", lambda magnitudes: True)
    check(case, "two_stage", place, to_numpy)


def test_single_pass_declines_a_long_channel():
    with pytest.raises(dk.Unsupported, match="elements a channel"):
        dk.plan(dk.batch_norm, torch.empty(2**24, 1, device=DEVICE), algorithm="single_pass")


@needs_card
def test_over_2_to_the_31_elements():
    x = torch.ones(2**25 + 2, 64, dtype=torch.float16, device=DEVICE)
    x[1::2] = 3
    y, saved = dk.batch_norm_training(x, eps=0, activation="relu")
    assert torch.equal(y[-2:], x[:2] // 2)
    assert torch.allclose(
        dk.batch_norm_backward(x, x, None, saved, out=y)[2], x.new_tensor(3.0 * (2**24 + 1), dtype=torch.float32)
    )


@needs_card
@each_algorithm
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_captured_step_gives_the_same_bits_on_every_replay(layout, algorithm):
    x, dy = (torch.randn(32, 256, 14, 14, device=DEVICE).half().contiguous(memory_format=layout) for _ in range(2))

    def step():
        y, saved = dk.batch_norm_training(x, residual=dy, activation="relu", algorithm=algorithm)
        return y, saved.mask, *dk.batch_norm_backward(dy, x, None, saved, algorithm=algorithm)

    wanted, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, found, wanted))


@pytest.mark.skipif(HAS_CARD, reason="the other tests compile for the card")
@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_compile(target):
    compiled = run_module("tests.gpu.cross_compile_batch_norm", target, "float16", "recomputed_planar").splitlines()
    assert {line.split()[1] for line in compiled} == {"_single_pass", "_sum", "_merge", "_store"}
