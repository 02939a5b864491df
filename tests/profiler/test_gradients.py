import numpy as np
import pytest

import dnnkit as dk
from dnnkit.dispatch.primitive import PRIMITIVES
from dnnkit.profiler.peers import CONV_RELATIVES
from dnnkit.profiler.primitives.conv_gradients import DataGradientWorkload, WeightGradientWorkload
from dnnkit.profiler.race import Timing
from tests.profiler.common import SMALL, right, slightly_off

TRANSPOSED = "profile conv_transpose --input 2,8,5,6 --weight 8,3,3,3 --groups 2 --stride 2"
PROBLEMS = {
    "plain": f"{SMALL} --batch-size 2 --bias --activation relu",
    "pointwise": "profile conv --input 2,8,6,6 --weight 4,8,1,1",
    "blend_in_16_bits": f"{SMALL} --blend 2,0.5 --dtype bfloat16 --layout contiguous --pack",
    "unequal_padding": f"{SMALL} --padding 0:2,-1:1 --stride 2,1 --dilation 1,2",
    "reflect": f"{SMALL} --padding-mode reflect",
    "signal": "profile conv --input 2,8,20 --weight 4,4,3 --groups 2 --stride 3",
    "depthwise_volume": "profile conv --input 1,4,5,6,7 --weight 4,1,3,3,3 --groups 4 --padding 1",
    "transposed": f"{TRANSPOSED} --padding 1 --output-padding 1,0 --bias --activation relu",
    "transposed_blend": f"{TRANSPOSED} --blend 1,1 --layout contiguous",
}


@pytest.fixture
def everywhere(algorithms):
    """Gives convolution and all its relatives the same scripted algorithms."""

    def install(**behaviours):
        for name in ("conv", "conv_backward_bias", *CONV_RELATIVES):
            algorithms(PRIMITIVES[getattr(dk, name)], **behaviours)

    return install


@pytest.mark.parametrize("line", PROBLEMS.values(), ids=PROBLEMS)
def test_each_direction_is_verified_and_pytorch_does_the_same_work(dnnkit, everywhere, line):
    everywhere(direct=right)

    forward, *gradients = rows = dnnkit(f"{line} --direction all --against torch --no-time --json").rows

    assert [row["primitive"] for row in gradients] == [
        f"{forward['primitive']}_backward_{of}" for of in ("data", "weights")
    ]
    assert {row["status"] for row in rows} == {"passed"}
    for row in gradients:
        assert {peer["status"] for peer in row["peers"]} - {"unsupported"} == {"passed"}
        assert dnnkit(f"profile {row['problem']} --list --json").rows[0]["problem"] == row["problem"]


@pytest.mark.parametrize(
    "line",
    [f"{SMALL} --direction data,weights", f"{TRANSPOSED} --direction all", "profile conv_backward_bias --input 2,8,5"],
)
def test_a_wrong_gradient_fails(dnnkit, everywhere, line):
    everywhere(direct=slightly_off)

    run = dnnkit(f"{line} --json")

    assert (run.status, {row["status"] for row in run.rows}) == (1, {"failed"})


def test_the_gradient_of_a_bias_is_raced(dnnkit, everywhere):
    everywhere(direct=right)

    (row,) = dnnkit("profile conv_backward_bias --input 2,8,5,5 --blend 1,1 --against torch --json").rows

    assert (row["status"], row["peer"], row["gflops"]) == ("passed", "torch", None)


def test_onednn_is_raced_in_both_layouts_even_where_pytorch_would_not_use_it(dnnkit, everywhere):
    torch = pytest.importorskip("torch")
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of PyTorch has no oneDNN")
    everywhere(direct=right)

    (row,) = dnnkit(f"{PROBLEMS['pointwise']} --direction weights --against torch --no-time --json").rows

    passed = {peer["variant"] for peer in row["peers"] if peer["status"] == "passed"}
    assert passed >= {"onednn channels_last", "onednn contiguous"}


@pytest.mark.parametrize(
    ("flag", "packed"), [("", [True, False]), ("--pack", [True, True]), ("--no-pack", [False] * 2)]
)
def test_weights_are_packed_only_going_forward_unless_told(dnnkit, monkeypatch, flag, packed):
    found = []
    monkeypatch.setattr("dnnkit.cli.running.check_algorithms", lambda workload, names: found.append(workload.problem.w))

    dnnkit(f"{SMALL} --direction forward,data {flag} --list")

    assert [w.packed for w in found] == packed


@pytest.mark.parametrize("gradient", [DataGradientWorkload, WeightGradientWorkload])
def test_a_large_gradient_is_sampled_and_its_last_value_is_among_the_samples(gradient):
    workload = gradient((2, 32, 600, 600), (32, 32, 1, 1))
    values = workload.draw(np.random.default_rng(0))
    if gradient is DataGradientWorkload:
        result = np.einsum("nkhw,kc->nchw", values["dy"], values["w"][..., 0, 0], optimize=True)
    else:
        result = np.einsum("nkhw,nchw->kc", values["dy"], values["x"], optimize=True)[..., None, None]
    expectation = workload.expect(values)
    assert expectation.values.size < result.size
    assert expectation.judge(result, 2e-5).fault is None

    result[-1, -1, -1, -1] += 100

    assert expectation.judge(result, 2e-5).fault


def test_all_algorithms_are_ranked_with_their_workspace_and_error(dnnkit, algorithms, monkeypatch):
    algorithms(direct=right, gemm=right, winograd=right)
    times = iter([3.0, 1.0, 2.0, 1.0])
    monkeypatch.setattr("dnnkit.profiler.race._timing", lambda *_: Timing(seconds := next(times), seconds, 0, None))

    lines = dnnkit(f"{SMALL} --algorithm ALL").out.splitlines()

    heading = next(place for place, line in enumerate(lines) if "median" in line)
    assert {"workspace", "error"} <= set(lines[heading].split())
    for name, line in zip(("gemm*", "winograd", "direct^"), lines[heading + 1 :]):
        assert name in line


def test_an_algorithm_may_be_asked_for_by_another_name(dnnkit, algorithms):
    algorithms(direct=right, gemm=right)

    rows = dnnkit(f"{SMALL} --algorithm ALGO_0,gemm,algo_1,Winograd_NonFused --no-time --json").rows

    assert [row["algorithm"] for row in rows] == ["gemm", "direct", "winograd"]
