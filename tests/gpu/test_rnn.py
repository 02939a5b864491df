"""Recurrent networks on the GPU against the reference, forward and backward."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
import triton

import dnnkit as dk
from dnnkit.backends.gpu.card import Card
from dnnkit.core.arrays import to_numpy
from dnnkit.ops.conv.gpu.hopper import KNOWN_TRITON
from dnnkit.ops.rnn.gpu import binding, timeline
from tests import rnn_cases
from tests.effort import THOROUGH
from tests.gpu import device
from tests.gpu.device import DEVICE, HAS_CARD
from tests.gpu.subprocesses import TARGETS, run_module
from tests.rnn_cases import CASES, CELLS, Case

pytestmark = pytest.mark.gpu

check = functools.partial(rnn_cases.check, place=device.place, fetch=to_numpy)


# The interpreter takes a second for a few dozen programs, so without a card each of these stands for several cases.
SMALL = Case(steps=2, batch=3, inputs=5, hidden=6)
FEW = {
    "peepholes": SMALL.but(bidirectional=True, lengths=(1, 2, 0), layout="spaced", **CELLS["peepholes"]),
    "gru": SMALL.but(cell="gru", layers=2, dropout=0.4, dtype="float16", packed=("w_ih", "w_hh")),
    "reset_first": SMALL.but(inputs=6, skip_input=True, batch_first=True, **CELLS["reset_first"]),
    "relu": SMALL.but(cell="relu", batch=17, biases=(), states=(), weight_layout="transposed"),
    "tanh": SMALL.but(cell="tanh", hidden=17, dtype="float64"),
    "no_steps": SMALL.but(steps=0),
    "no_sequences": SMALL.but(batch=0, lengths=()),
}


@pytest.mark.parametrize("name", CASES if HAS_CARD or THOROUGH else FEW)
def test_standard(name):
    check((CASES if HAS_CARD or THOROUGH else FEW)[name], "standard")


IN_BLOCKS = {
    "one_way": SMALL.but(cell="gru", steps=3, layers=2),
    "two_ways": SMALL.but(
        steps=5 if HAS_CARD else 3, layers=3 if HAS_CARD else 1, bidirectional=True, lengths=(1, 3, 2)
    ),
}


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_inference_in_blocks_of_steps(name, monkeypatch):
    case = IN_BLOCKS[name]
    monkeypatch.setattr(binding, "BLOCK_BYTES", 2 * 4 * case.batch * (case.directions * 4 * case.hidden + case.inputs))
    check(case, "standard", backward=False)


def test_directions_whose_weights_lie_differently():
    placed = []

    def place(values, layout):
        """Transposes every matrix of the reverse direction."""
        placed.extend([values] * (values.ndim == 2))
        return device.place(values, "transposed" if values.ndim == 2 and len(placed) > 2 else layout)

    rnn_cases.check(
        SMALL.but(cell="tanh", bidirectional=True),
        "auto" if HAS_CARD else "standard",
        place,
        to_numpy,
        backward=HAS_CARD,
    )


def workspace_of(steps, layers=2):
    x = torch.zeros(1, 1, 1, device=DEVICE).expand(steps, 64, 64)
    weights = [[torch.zeros(256, 64, device=DEVICE)] * 2] * layers
    return dk.plan(dk.rnn, x, weights, cell="lstm", algorithm="standard").workspace_bytes


def test_the_workspace_of_inference_is_bounded():
    assert max(workspace_of(10**4), workspace_of(10**6)) < 2 * binding.BLOCK_BYTES


def test_inference_keeps_to_a_workspace_limit():
    with dk.config(workspace_limit=1 << 20):
        assert 0 < workspace_of(1000) <= 1 << 20
    with dk.config(workspace_limit=100), pytest.raises(dk.Unsupported, match="bytes of workspace"):
        workspace_of(1000)


def test_padding_has_no_rows():
    lengths = np.array([1, 3, 0, 3])
    rows = timeline.first_rows(lengths)
    assert rows.tolist() == [0, 3, 5, 7]
    assert timeline.order_of(lengths, rows).tolist() == [1, 3, 0, 2, 3, 3, 1, 0, 0, 3, 5, 7]


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_compile(target):
    compiled = set(run_module("tests.gpu.cross_compile_rnn", target).split())
    assert {"_rows_product", "_tiles_product", "_merge", "_open", "_step", "_gather", "_scatter"} <= compiled
    assert ("persistent_sweep" in compiled) == (target != "gfx942" and triton.__version__.startswith(KNOWN_TRITON))


@pytest.mark.parametrize(
    ("hidden", "options", "reason"),
    [(8, {"linear_before_reset": False}, "needs one product in a step"), (4096, {}, "needs w_hh to fit the registers")],
)
def test_persistent_says_why_not(hidden, options, reason):
    if not triton.__version__.startswith(KNOWN_TRITON):
        reason = "needs an NVIDIA card and Triton"
    zero = torch.zeros(1, device=DEVICE)
    with mock.patch.object(Card, "runs_ptx", True), pytest.raises(dk.Unsupported, match=reason):
        dk.rnn(
            zero.expand(1, 1, hidden),
            [[zero.expand(3 * hidden, hidden)] * 2],
            cell="gru",
            algorithm="persistent",
            **options,
        )
