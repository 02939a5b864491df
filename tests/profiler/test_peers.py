import sys

import numpy as np
import pytest

from dnnkit.core.activation import DEFAULTS, Activation
from dnnkit.core.spec import CPU
from dnnkit.profiler import peers
from dnnkit.profiler.benches.cpu import CpuBench
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.trial import Contender, Trial
from tests.profiler.common import SMALL, right

PROBLEMS = {
    "fused": f"{SMALL} --bias --activation relu",
    "residual": f"{SMALL} --bias --residual --activation clipped_relu:0.5",
    "contiguous_unpacked": f"{SMALL} --layout contiguous --no-pack",
    "contiguous": f"{SMALL} --layout contiguous --residual",
    "strided_and_dilated": f"{SMALL} --stride 2,1 --dilation 1,2",
    "unequal_padding": f"{SMALL} --padding 0:2,-1:1",
    "reflect": f"{SMALL} --padding-mode reflect",
    "depthwise": "profile conv --input 2,16,7,6 --weight 16,1,3,3 --groups 16 --bias",
    "signal": "profile conv --input 2,8,20 --weight 4,8,3 --padding 1 --residual --bias",
    "volume": "profile conv --input 1,4,5,6,7 --weight 8,4,3,3,3 --padding 1 --bias --activation relu",
}


@pytest.fixture(params=peers.having("conv", CPU))
def peer(request, algorithms):
    """The name of an installed peer."""
    if remedy := peers.why_missing(request.param):
        pytest.skip(remedy)
    algorithms(direct=right)
    return request.param


def statuses(dnnkit, line, peer):
    (row,) = dnnkit(f"{line} --against {peer} --no-time --json").rows
    return {each["status"] for each in row["peers"]}


@pytest.mark.parametrize("line", PROBLEMS.values(), ids=PROBLEMS)
def test_every_configuration_does_the_same_work(dnnkit, peer, line):
    assert statuses(dnnkit, line, peer) == {"passed"}


@pytest.mark.parametrize("activation", DEFAULTS)
def test_an_activation_is_right_or_declined(dnnkit, peer, activation):
    found = statuses(dnnkit, f"{SMALL} --activation {activation}", peer)

    assert "failed" not in found
    assert ("passed" in found) == (activation not in ("power", "linear"))


def test_a_peer_that_declines_says_why(dnnkit, peer):
    run = dnnkit(f"{SMALL} --blend 2,0 --against {peer}")

    assert run.status == 0
    assert "declined: has no blend" in run.out


def test_the_ratio_is_over_the_fastest_configuration(dnnkit, peer):
    (row,) = dnnkit(f"{SMALL} --against {peer} --json").rows

    assert (row["peer"], row["peer_seconds"]) == (peer, min(each["seconds"] for each in row["peers"]))
    assert row["ratio"] == row["peer_seconds"] / row["seconds"]
    assert sys.modules.get("openvino_telemetry") is None


@pytest.mark.parametrize(
    "wrong",
    [Contender("idle", lambda: None, writes_out=True), Contender("misshapen", lambda: np.zeros((1, 8, 4, 4)))],
    ids=lambda contender: contender.variant,
)
def test_a_wrong_peer_is_discarded_without_failing_the_run(dnnkit, algorithms, monkeypatch, wrong):
    algorithms(direct=right)
    monkeypatch.setattr(peers, "load", lambda name, *_: peers.Peer(name, "1", [lambda *_: wrong]))

    run = dnnkit(f"{SMALL} --against torch --json")

    (row,) = run.rows
    assert (run.status, row["ratio"]) == (0, None)
    assert [(each["status"], each["seconds"]) for each in row["peers"]] == [("failed", None)]


def test_pytorch_is_not_led_to_change_the_layout_of_a_planar_pointwise_layer():
    onednn = pytest.importorskip("dnnkit.profiler.peers.onednn")
    workload = ConvWorkload((2, 8, 5, 5), (8, 8, 1, 1), layout="contiguous")
    assert onednn.eager(workload, Trial(workload, CpuBench()).arrays).call().is_contiguous()


def test_the_bare_convolution_is_held_to_the_bare_reference():
    torch = pytest.importorskip("torch")
    from dnnkit.profiler.peers import cudnn

    workload = ConvWorkload((2, 8, 6, 6), (4, 8, 3, 3), bias=True, activation=Activation("relu"))
    trial = Trial(workload, CpuBench())

    bare = cudnn.bare(workload, {name: torch.from_numpy(array) for name, array in trial.arrays.items()})

    assert trial.check(bare).fault is None
    assert trial.check(Contender("bare", bare.call)).fault


@pytest.mark.gpu
def test_cudnn_is_raced_on_a_card(dnnkit):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a card")

    run = dnnkit("profile resnet50 --match res4b --device cuda --dtype float16 --batch-size 4 --against torch --json")

    assert run.status == 0
    for row in run.rows:
        assert [(each["variant"], each["status"]) for each in row["peers"]] == [("fused", "passed"), ("bare", "passed")]
        assert None not in (row["seconds"], row["launch_seconds"], row["roofline"], row["ratio"])
