"""What only a card shows of recurrent networks: the persistent kernel, every tile, streams and graphs."""

from unittest import mock

import numpy as np
import pytest
import torch

import dnnkit as dk
from dnnkit.dispatch import primitive
from dnnkit.dispatch.choose import survey
from tests.gpu.device import needs_card
from tests.gpu.test_rnn import check
from tests.rnn_cases import BASE, CASES, CELLS, DEEP

pytestmark = [pytest.mark.gpu, needs_card]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.linear_before_reset])
def test_persistent(name):
    check(CASES[name], "persistent")


LONG = BASE.but(steps=12, inputs=64, dtype="float16")
LARGE = {
    "one_sequence": LONG.but(batch=1, hidden=1024),
    "directions_in_turn": LONG.but(batch=40, hidden=1024, bidirectional=True, cell="gru", dtype="bfloat16"),
    "many_tiles_for_a_team": LONG.but(batch=300, hidden=256, lengths=tuple(np.arange(300) * 7 % 13)),
    "half_vectors": LONG.but(batch=9, hidden=652, bidirectional=True),
    "odd_size": LONG.but(batch=9, hidden=131, cell="tanh"),
    "float32_batch": LONG.but(batch=21, hidden=256, dtype="float32", cell="gru"),
    "float32": LONG.but(batch=2, hidden=1000, dtype="float32"),
    "float64": LONG.but(batch=2, hidden=300, dtype="float64", **CELLS["peepholes"]),
}


@pytest.mark.parametrize("algorithm", ["standard", "persistent"])
@pytest.mark.parametrize("name", LARGE)
def test_large_layers(name, algorithm):
    check(LARGE[name], algorithm)


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("algorithm", ["standard", "persistent"])
def test_the_other_tiles(algorithm, rank):
    def choose(self, name, problem, specs, values):
        offers, _ = survey(self.algorithms, name, problem, dk.core.settings.current())
        return offers[-1 - rank * len(offers) // 4]

    with mock.patch.object(primitive.Primitive, "_choose", choose):
        check(LONG.but(steps=4, batch=70, hidden=200, cell="gru", bidirectional=True), algorithm)


def lstm(batch, hidden, dtype=torch.float16):
    torch.manual_seed(0)
    module = torch.nn.LSTM(hidden, hidden, bidirectional=True).to("cuda", dtype).requires_grad_(False)
    return torch.randn(30, batch, hidden, device="cuda", dtype=dtype), module.all_weights


def training_step(x, weights, **options):
    y, _, _, saved = dk.rnn(
        x, weights, cell="lstm", bidirectional=True, training=True, algorithm="persistent", **options
    )
    gradients = dk.rnn_backward(y, saved, algorithm="persistent")
    return y, gradients.dx, gradients.dweights[1][1]


def all_equal(first, second):
    return all(map(torch.equal, first, second))


def test_persistent_kernels_share_the_card_with_other_streams():
    """Each wants every multiprocessor, and would wait for ever if only some of its programs had started."""
    x, weights = lstm(64, 512)
    wanted, large = training_step(x, weights), torch.ones(4096, 4096, device="cuda", dtype=torch.float16)
    streams = [torch.cuda.Stream(priority=-(index % 2)) for index in range(4)]
    torch.cuda.synchronize()
    found = []
    for _ in range(10):
        for stream in streams:
            with torch.cuda.stream(stream):
                found.append(training_step(x, weights))
                large @ large
    torch.cuda.synchronize()
    assert all(all_equal(each, wanted) for each in found)


@pytest.mark.parametrize("lengths", [None, [30, 2, 17]])
def test_a_graph_replays_a_training_step(lengths):
    x, weights = lstm(3, 64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = training_step(x, weights, lengths=lengths)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert all_equal(found, training_step(x, weights, lengths=lengths))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_nan_that_looks_unwritten_is_not_waited_for(dtype):
    x, weights = lstm(3, 64, dtype)
    h0 = torch.zeros(2, 3, 64, device="cuda", dtype=dtype)
    h0[:, 1].view(torch.int8).fill_(-1)
    x[:, 1].view(torch.int8).fill_(-1)
    for each in training_step(x, weights, h0=h0)[:2]:
        assert each[:, 1].isnan().all()
        assert each[:, ::2].isfinite().all()


@pytest.mark.parametrize("case", [DEEP, DEEP.but(bidirectional=False, lengths=None)], ids=["two_ways", "one_way"])
def test_persistent_in_blocks(case, monkeypatch):
    monkeypatch.setattr("dnnkit.ops.rnn.gpu.binding.BLOCK_BYTES", 8000)
    check(case.but(steps=9, lengths=case.lengths and (8, 3, 0, 9, 4)), "persistent", backward=False)


def test_a_search_checks_and_times_both_algorithms():
    x, weights = lstm(3, 64)
    findings = dk.find(dk.rnn, x, weights, cell="lstm", bidirectional=True)
    assert {each.algorithm for each in findings if each.seconds} == {"standard", "persistent"}


@pytest.mark.parametrize(("forward", "backward"), [("standard", "persistent"), ("persistent", "standard")])
def test_either_algorithm_takes_what_the_other_saved(forward, backward):
    x, weights = lstm(3, 64)
    y, _, _, saved = dk.rnn(x, weights, cell="lstm", bidirectional=True, training=True, algorithm=forward)
    torch.testing.assert_close(
        dk.rnn_backward(y, saved, algorithm=backward).dx, training_step(x, weights)[1], atol=1e-3, rtol=1e-2
    )


@pytest.mark.parametrize("algorithm", ["standard", "persistent"])
def test_sequences_more_than_32_bits_apart(algorithm):
    x, weights = lstm(2, 64)
    apart = torch.zeros(2**31 + 4096, dtype=x.dtype, device="cuda").as_strided(x.shape, (64, 2**31 + 64, 1)).copy_(x)
    found, wanted = (
        dk.rnn(each, weights, cell="lstm", bidirectional=True, algorithm=algorithm).y for each in (apart, x)
    )
    torch.testing.assert_close(found, wanted)
