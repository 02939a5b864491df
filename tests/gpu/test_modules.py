"""Kernels that nothing can launch any more are unloaded from the card, and no others."""

import gc
from collections import defaultdict

import pytest
import torch

import dnnkit as dk
from dnnkit.backends.gpu import driver, modules
from dnnkit.ops.activation.api import ACTIVATE
from tests.gpu.device import needs_card

pytestmark = [pytest.mark.gpu, needs_card]

OTHERS = ("abs", "sigmoid", "tanh")  # each has a kernel of its own


@pytest.fixture
def unloaded(monkeypatch):
    """Only plans and graphs keep kernels, and each load unloads the rest. This lists what the driver answered."""
    answers, unload = [], driver.library().cuModuleUnload
    monkeypatch.setattr(modules, "load", modules.Module)
    monkeypatch.setattr(modules, "MOST_UNUSED", 1)
    monkeypatch.setattr(modules, "_unused", defaultdict(list))
    monkeypatch.setattr(driver.library(), "cuModuleUnload", lambda handle: answers.append(unload(handle)))
    return answers


@pytest.fixture
def x():
    return torch.linspace(-2, 2, 4096, device="cuda")


def forget():
    ACTIVATE.forget_plans()
    gc.collect()


def use_others(x):
    for name in OTHERS:
        forget()
        torch.testing.assert_close(dk.activate(x, name), getattr(torch, name)(x))


def test_a_kernel_that_is_still_queued_runs_before_it_is_unloaded(unloaded, x):
    use_others(x)
    plan = dk.plan(dk.activate, x, "relu")
    torch.cuda.synchronize()
    unloaded.clear()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        y = plan(x)
    del plan
    use_others(x)
    assert unloaded == [0] * (len(OTHERS) + 1)
    assert torch.equal(y, x.relu())


def test_a_plan_keeps_its_kernel(unloaded, x):
    plan = dk.plan(dk.activate, x, "relu")
    use_others(x)
    assert unloaded == [0] * (len(OTHERS) - 1)
    assert torch.equal(plan(x), x.relu())


def test_a_graph_keeps_its_kernel_and_nothing_is_unloaded_during_its_capture(unloaded, x):
    dk.activate(x, "silu")
    forget()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dk.activate(x, "relu")
    assert unloaded == []
    use_others(x)
    assert unloaded == [0] * len(OTHERS)
    x.neg_()
    graph.replay()
    assert torch.equal(y, x.relu())
