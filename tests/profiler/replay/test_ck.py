"""ckProfiler and the two examples."""

import re

import numpy as np
import pytest

from tests.profiler.common import right, slightly_off
from tests.profiler.replay.common import cases

SIZES = "2 2 1 3 4 3 1 6 5 2 1 1 1 1 0 2 0"
FLAGS = "--input 1,8,6,5 --weight 6,4,3,1 --stride 2,1 --padding 1:2,0 --groups 2"
EPS = "--eps 1.1920928955078125e-07"
SMALL = "2 1 1 8 8 3 3 6 6 1 1 1 1 1 1 1 1"
NUMBER = r"(\d[\d.e+-]*)"


@cases(
    {
        f"grouped_conv_fwd 0 1 0 1 2 0 1 {SIZES}": f"conv {FLAGS} --no-pack",
        f"grouped_conv_fwd 1 1 1 1 0 1 {SIZES}": f"conv {FLAGS} --dtype float16 --no-pack --fill=-5:4",
        f"grouped_conv_fwd 2 2 1 1 0 0 1 {SIZES}": (
            f"conv {FLAGS} --dtype bfloat16 --layout contiguous --no-pack --arrays w=channels_last"
        ),
        f"grouped_conv_fwd 3 1 0 1 2 0 1 {SIZES}": f"quantized_conv {FLAGS} --x-dtype int8 --no-pack",
        f"grouped_conv_bwd_data 0 1 1 2 0 1 {SIZES}": f"conv --direction data {FLAGS}",
        f"grouped_conv_bwd_weight 2 2 1 2 0 1 {SIZES} -1": (
            f"conv --direction weights {FLAGS} --dtype bfloat16 --arrays out=channels_last,out=float32"
        ),
        f"conv_tensor_rearrange 0 1 1 2 0 1 0 {SIZES}": (
            "im2col --input 1,8,6,5 --window 3,1 --stride 2,1 --padding 1:2,0 --groups 2 --arrays out=bac"
        ),
        f"conv_tensor_rearrange 3 0 1 2 0 1 1 {SIZES}": (
            "col2im --input 1,8,6,5 --window 3,1 --stride 2,1 --padding 1:2,0 --groups 2 --dtype int8"
            " --layout group_first"
        ),
        "bnorm_infer --inOutLengths=4,6 --reduceDims 0 1 3 0": f"batch_norm --input 4,6 --given {EPS}",
        "bnorm_fwd 6 1 0 3 0 -D4,3,2,2,5 -R 3,0 -v 1": (
            "batch_norm_training --input 4,3,2,2,5 --axes 0,3 --dtype float64 --layout contiguous --running"
            f" {EPS} --no-unbiased"
        ),
        "bnorm_bwd -D 4,3,5 -R 0,1 0 0 2 1": (
            "batch_norm_backward --input 4,3,5 --axes 0,1 --dtype float16 --dy-dtype float32 --layout contiguous"
            f" --recompute {EPS} --arrays scale=float16,shift=float16 --fill=-5:4"
        ),
    }
)
def test_each_operation_gives_its_problem_and_passes(replay, text, expected):
    assert {row["problem"] for row in replay.passes(f"ckProfiler {text}", "--algorithm auto")} == {expected}
    assert replay.problems(f"dnnkit profile {expected}") == [expected]


@pytest.mark.parametrize("init", range(4))
@pytest.mark.parametrize("operation", ["bnorm_fwd 1 1 1", "bnorm_bwd 1 1", "bnorm_infer 1"])
def test_batch_norm_passes_with_each_initialisation(replay, operation, init):
    replay.passes(f"ckProfiler {operation} {init} 0 -D 3,5,4,8 -R 0,1,2")


def test_groups_that_are_stored_apart_are_separate_calls(replay):
    (row,) = replay.rows(f"ckProfiler grouped_conv_bwd_weight 0 0 1 2 0 1 {SIZES} 1")
    assert row["problem"].startswith("conv --direction weights --input 1,4,6,5 --weight 3,4,3,1")
    assert (row["repeats"], "one of 2 calls" in row["note"]) == (2, True)


@cases(
    {
        f"grouped_conv_fwd 4 1 0 1 1 0 1 {SIZES}": "8-bit floating",
        f"grouped_conv_bwd_weight 3 1 1 1 0 1 {SIZES} 1": "8-bit floating",
        f"grouped_conv_bwd_weight 4 1 1 1 0 1 {SIZES} 1": "no gradients",
        "bnorm_bwd -D 4,3 -R 0 3 0 2 1": "no gradients",
    }
)
def test_unsupported_types_give_the_reason(replay, text, expected):
    (row,) = replay.rows(f"ckProfiler {text}", "")
    assert (row["status"], row["original"]) == ("unsupported", f"ckProfiler {text}")
    assert expected in row["reason"]


@cases(
    {
        "gemm 1 2": "must be one of bnorm_fwd",
        f"grouped_conv_bwd_data 0 1 1 2 0 1 {SIZES} 7": "got 24 arguments",
        f"grouped_conv_bwd_data 0 2 1 2 0 1 {SIZES}": "layout must be at most 1",
        f"grouped_conv_bwd_data 0 1 1 3 0 1 {SIZES}": "init must be one of",
        "bnorm_fwd -D 4,3 1 0 0 2 1": "needs -R",
        "bnorm_fwd -D 4,3 -R 2 1 0 0 2 1": "each of axes",
        "bnorm_fwd -D 4,3 -R 0 1 0 0 2": "takes 5 arguments",
        "bnorm_fwd -D 4,3 -R 0 --fast 1 0 0 2 1": "--fast",
    }
)
def test_mistakes_are_named(replay, text, expected):
    replay.refuses(f"ckProfiler {text}", expected)


def test_every_algorithm_is_tried_and_the_best_is_named(replay, algorithms):
    algorithms(direct=right, fft="cannot", gemm=slightly_off)
    run = replay(f"ckProfiler grouped_conv_fwd 0 1 0 1 2 0 1 {SMALL}", "--format native")
    lines = run.out.splitlines()
    time, flops, speed = map(
        float, re.fullmatch(rf"Perf: +{NUMBER} ms, {NUMBER} TFlops, {NUMBER} GB/s, \S+", lines[0]).groups()
    )
    assert flops * time * 1e9 == pytest.approx(2 * 8 * 8 * 36 * 9, rel=1e-4)
    assert speed * time * 1e6 == pytest.approx(4 * (2 * 8 * 36 + 64 * 9), rel=1e-4)
    assert lines[1] == "dnnkit:fft does not support this problem"
    assert lines[2].startswith("Error: Incorrect results! dnnkit:gemm")
    assert lines[3:6] == ["Best configuration parameters:", "name: dnnkit:direct:scripted", f"avg_time: {time:g}"]
    assert (run.status, [line.split()[0] for line in lines[6:]]) == (1, ["tflops:", "GB/s:"])


def test_batch_norm_prints_its_lines_only_when_timing(replay):
    line = "ckProfiler bnorm_bwd -D 3,5,4,8 -R 0,1,2 1 1 2"
    assert replay(f"{line} 0", "--format native").out == "found 2 instances\n"
    *_, best = replay(f"{line} 1", "--format native").out.splitlines()
    time, speed = map(float, re.fullmatch(rf"best perf = {NUMBER} ms, {NUMBER} GB/s, dnnkit:\S+", best).groups())
    assert speed * time * 1e6 == pytest.approx(4 * (3 * 480 + 4 * 8), rel=1e-4)


def test_the_example_has_its_defaults_and_descriptors(replay):
    assert replay.problems("./bin/example_image_to_column_f32") == ["im2col --input 32,1,64,64 --window 4 --fill=-5:4"]
    lines = replay(f"column_to_image 1 2 1 {SMALL}", "--format native").out.splitlines()
    assert lines[:2] == [
        "in: dim 3, lengths {1, 36, 72}, strides {2592, 72, 1}",
        "out: dim 5, lengths {1, 1, 8, 6, 6}, strides {288, 288, 1, 48, 8}",
    ]
    assert re.fullmatch(rf"Perf: {NUMBER} ms, {NUMBER} GB/s", lines[2])


def test_log_prints_the_arrays(replay):
    out = replay("ckProfiler conv_tensor_rearrange 0 1 1 1 1 0 0 1 1 1 1 1 2 3 1 1 0 0", "--format native").out
    arrays = dict(line.split(": ") for line in out.splitlines()[-3:])
    a, b, c = arrays["x"].split(",")
    assert arrays["out"] == arrays["reference"] == ",".join([a, b, b, c])


def test_dumps_hold_the_arrays_in_their_order_and_stay_in_their_folder(replay, tmp_path):
    (folder := tmp_path / "dumps").mkdir()
    (outside := tmp_path / "outside").write_text("kept")
    (folder / "dump_y.bin").symlink_to(outside)
    replay.passes("ckProfiler bnorm_fwd -D 3,5,4,8 -R 0,1,2 -o 1 1 0 1 2 0", "--dump-dir dumps")
    dumps = {path.stem.removeprefix("dump_"): np.fromfile(path, np.float32) for path in folder.iterdir()}
    x = dumps.pop("x").reshape(-1, 8)
    assert set(dumps) == {name + suffix for name in ("y", "mean", "invvar") for suffix in ("", "_ref")}
    assert set(x.flat) == set(range(-5, 5))
    np.testing.assert_allclose(dumps["mean"], x.mean(0), atol=1e-6)
    np.testing.assert_allclose(dumps["invvar_ref"], 1 / x.std(0), rtol=1e-5)
    np.testing.assert_allclose(dumps["y"], dumps["y_ref"], atol=1e-5)
    assert (outside.read_text(), sorted(path.name for path in tmp_path.iterdir())) == ("kept", ["dumps", "outside"])
