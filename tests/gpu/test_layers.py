"""Pooling, softmax, activations, LRN and dropout on a GPU, against the reference.

A card runs every case. The interpreter runs a few, which between them reach every kernel.
"""

from unittest import mock

import pytest
import torch

import dnnkit as dk
from dnnkit.core import settings as dnnkit_settings
from dnnkit.core.arrays import to_numpy
from dnnkit.dispatch.choose import survey
from dnnkit.dispatch.primitive import PRIMITIVES, Primitive
from tests import layer_cases, layer_pitfalls
from tests.effort import THOROUGH
from tests.gpu import device
from tests.gpu.cross_compile_layers import CASES
from tests.gpu.device import DEVICE, HAS_CARD, place, run_offer
from tests.gpu.subprocesses import TARGETS, run_module

pytestmark = pytest.mark.gpu

EVERYTHING = HAS_CARD or THOROUGH

FEW = (
    *("pool-vectors_of_cells", "pool-vectors_of_channels", "pool-max_growing_planar", "pool-short_int8_planes"),
    *("pool-split_channels", "softmax-columns", "softmax-columns_of_two_axes", "softmax-softmax_float32"),
    *("softmax-skewed", "softmax-skewed_and_split", "lrn-vectors_of_channels", "lrn-looped"),
    *("activate-silu_bfloat16", "activate-silu_into_planar", "activate-in_place"),
    *("dropout-philox_across_a_carry", "dropout-philox_whole_vectors_planar", "dropout-xorwow_far_ahead"),
)


def check(case):
    layer_cases.check(case, place, to_numpy)


def check_every_candidate(case):
    """Each round takes the next candidate of both directions."""
    rank, counts = 0, [1]

    def choose(primitive, name, problem, *_):
        offers = survey(primitive.algorithms, name, problem, dnnkit_settings.current())[0]
        counts.append(len(offers))
        return offers[min(rank, len(offers) - 1)]

    with mock.patch.object(Primitive, "_choose", choose):
        while rank < max(counts):
            for primitive in PRIMITIVES.values():
                primitive.runners.clear()
            check(case)
            rank += 1


@pytest.mark.parametrize("name", CASES if EVERYTHING else FEW)
def test_named_cases(name):
    check(CASES[name])


@pytest.mark.skipif(not EVERYTHING, reason="is slow in the interpreter")
@pytest.mark.parametrize("name", [name for name in CASES if name in FEW or name.startswith("softmax")])
def test_every_candidate(name):
    check_every_candidate(CASES[name])


@pytest.mark.skipif(not EVERYTHING, reason="is slow in the interpreter")
class TestPitfalls(layer_pitfalls.Pitfalls):
    fetch = staticmethod(to_numpy)

    def put(self, values, layout):
        return place(values, layout)[0]


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_compile(target):
    """The cards share the cases out, unless the run is thorough."""
    names = FEW if THOROUGH else FEW[TARGETS.index(target) :: len(TARGETS)]
    lines = run_module("tests.gpu.cross_compile_layers", target, *names).splitlines()
    assert {line.split()[0] for line in lines} == set(names)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("window", [3, 9])
def test_padding_never_wins_among_negative_bytes(window, layout):
    x = torch.randint(-128, -1, (2, 32, 16, 32), dtype=torch.int8).contiguous(memory_format=layout).to(DEVICE)
    options = {"window": window, "stride": 2, "padding": window // 2}
    expected = dk.max_pool(x, **options, algorithm="reference")
    for offer in device.offers(x, function=dk.max_pool, **options)[:6]:
        assert torch.equal(run_offer(offer, x, function=dk.max_pool, **options), expected), offer[1].variant
