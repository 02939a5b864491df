import pytest

from dnnkit.profiler import peers
from dnnkit.profiler.primitives.batch_norm import BackwardWorkload
from dnnkit.profiler.suites import normalization


@pytest.mark.parametrize(
    "problem",
    [
        "batch_norm --input 2,5,3 --residual",
        "batch_norm --input 2,16,3,3 --dtype int8 --given",
        "batch_norm --input 0,3",
        "batch_norm_training --input 6,3,4,5 --axes 0 --layout contiguous --no-affine --running",
        "batch_norm_training --input 2,3,4 --axes 0,1,2 --dtype float64 --given",
        "batch_norm_backward --input 4,8,3,3 --dtype bfloat16 --dy-dtype float32 --activation leaky_relu:0.2",
        "batch_norm_backward --input 4,8,3,3 --activation silu --residual --given",
        "batch_norm_backward --input 4,8,3,3 --recompute",
        "batch_norm_backward --input 8,64,56,56 --activation relu",
    ],
)
def test_a_row_passes_and_prints_its_own_problem(dnnkit, problem):
    run = dnnkit(f"profile {problem} --algorithm all --json")
    assert [(row["status"], row["problem"]) for row in run.rows] == [("passed", problem)] * 2


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("batch_norm --input 4", "2 to 5 dimensions"),
        ("batch_norm --input 4,3 --axes 0,0", "none twice"),
        ("batch_norm_training --input 1,3 --running", "unbiased"),
        ("batch_norm_backward --input 4,3 --dtype int8", "int8"),
        ("batch_norm_backward --input 4,3 --recompute --activation relu", "--recompute"),
    ],
)
def test_bad_problems(dnnkit, problem, message):
    run = dnnkit(f"profile {problem}")
    assert (run.status, run.out) == (2, "")
    assert message in run.err


def test_a_wrong_result_beside_the_main_one_fails(dnnkit, monkeypatch):
    right = BackwardWorkload.other_results

    def spoilt(self, arguments, returned):
        return right(self, arguments, returned) | {"dshift": returned[2] * 1.001}

    monkeypatch.setattr(BackwardWorkload, "other_results", spoilt)
    run = dnnkit("profile batch_norm_backward --input 4,8,3,3 --json")
    assert run.status == 1
    assert run.rows[0]["reason"].startswith("in dshift, the error")


def test_the_suite_has_a_batch_norm_for_each_convolution():
    assert sum(layer.repeats for layer in normalization.layers() if layer.name.endswith("training")) == 53


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch_is_right_in_both_layouts(dnnkit, device):
    if peers.why_missing("torch") or (device == "cuda" and not pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("needs PyTorch on that device")
    rows = dnnkit(f"profile batch-norm --match ^512x7 --device {device} --against torch --json").rows
    assert [[peer["status"] for peer in row["peers"]] for row in rows] == [["passed"] * 2] * 3
