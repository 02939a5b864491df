"""MIOpenDriver, typed and logged."""

import re

import pytest

from tests.profiler.replay.common import CONV, CONV_PROBLEM, cases

LOGGED = "MIOpen(HIP): Command [LogCmd] ./bin/MIOpenDriver"
IMAGE = "-n 2 -c 4 -H 6 -W 5"
INPUT = "--input 2,4,6,5"
PLANAR = "--layout contiguous"


@cases(
    {
        f"convfp16 {IMAGE} -k 6 -y 3 -x 1 -p 1 -u 2 -j 2 -g 2 -F 1 --pad_d 0 --conv_stride_d 0 -k 8x": [
            f"conv {INPUT} --weight 8,2,3,1 --stride 2,1 --padding 1,0 --dilation 1,2 --groups 2 --dtype float16"
            f" {PLANAR} --no-pack"
        ],
        f"conv {IMAGE} -k 4 -F 6 -b 1 -z same -v 2 -I NHWC -f NHWC -O CHWN": [
            f"conv --direction data {INPUT} --weight 4,4,3,3 --stride 1,2 --padding 1 --arrays dy=bcda",
            f"conv --direction weights {INPUT} --weight 4,4,3,3 --stride 1,2 --padding 1"
            " --arrays dy=bcda,out=channels_last",
            "conv_backward_bias --input 2,4,6,3 --layout contiguous --arrays dy=bcda",
        ],
        f"conv {IMAGE} -k 2 -_ 3 -! 4 '-#' 2 -@ 2 -x 7 -F 1": [
            f"conv --input 2,4,4,6,5 --weight 2,4,2,3,7 --stride 2,1,1 --padding 0,0,0:2 {PLANAR} --no-pack"
        ],
        f"conv {IMAGE} -k 6 -g 2 -m trans -u 2 -Y 1 -F 1": [
            f"conv_transpose {INPUT} --weight 4,3,3,3 --stride 2,1 --groups 2 --output-padding 1,0 {PLANAR} --no-pack"
        ],
        f"convint8 {IMAGE} -k 4 -F 1": [f"integer_conv {INPUT} --weight 4,4,3,3 --x-dtype int8 {PLANAR} --no-pack"],
        f"bnorm {IMAGE} -r 1": [f"batch_norm_training {INPUT} --axes 0 {PLANAR} --running --eps 0.001"],
        f"bnormbfp16fp32 {IMAGE} -m 1 -F 0 -b 1 -L NHWC": [
            f"batch_norm_backward {INPUT} --dtype bfloat16 --recompute --eps 0.001"
        ],
        f"bnorm {IMAGE} -m 1 --forw 0 -b 1 -r 1": [f"batch_norm_backward {INPUT} {PLANAR} --eps 0.001"],
        f"bnorm {IMAGE} -m 1 --forw 2 -b 1 -s 1": [f"batch_norm {INPUT} {PLANAR} --given --eps 0.001"],
        f"pool {IMAGE} -y 2 -v 2 -q 1 -m avg -F 1": [
            f"avg_pool {INPUT} --window 2,3 --stride 2,1 --padding 0,1 --no-count-padding {PLANAR}"
        ],
        "pool --input 2x4x6x5,120x1x20x4 -u 2 -m avg_in -F 2": [f"avg_pool_backward {INPUT} --window 3 --stride 1,2"],
        "pool -W 2x4x6x5,200x50x8x1 -M 0": [
            f"max_pool {INPUT} --window 3 --stride 1 --index-dtype int32 --return-indices {PLANAR}"
            " --arrays x=200x50x8x1",
            f"max_pool_backward {INPUT} --window 3 --stride 1 --index-dtype int32 {PLANAR} --arrays out=200x50x8x1",
        ],
        f"softmax {IMAGE} -a 2 -m 0 -A 2 -B 0.5 -F 1": [f"log_softmax {INPUT} --axis 1,2,3 --blend 2.0,0.5 {PLANAR}"],
        f"lrn {IMAGE} -m 1 -N 4 -F 1": [f"lrn {INPUT} --size 4 --alpha 0.001 --extra after {PLANAR}"],
        f"activ {IMAGE} -m 2 -A 0.5 -F 2": [f"activate_backward {INPUT} --activation tanh:0.5:1.0 {PLANAR}"],
        "dropout -d 4,9 -p 0.25 -l 3 -m 1 -F 1": [
            f"dropout --input 4,9 --generator xorwow --p 0.25 --seed {2**32 + 3}"
        ],
        "rnn -m gru -n 3,2,2,1 -k 3 -W 4 -H 4 -b 1 -p 1 -c 1 -t 1": [
            "rnn --cell gru --input 3,3,4 --hidden 4 --skip-input --states --ragged --batches 3,2,2 --no-pack"
        ],
    }
)
def test_each_command_gives_its_problems_and_passes(replay, text, expected):
    assert [row["problem"] for row in replay.passes(f"MIOpenDriver {text}")] == expected


def test_the_batch_sizes_of_steps_become_lengths():
    from dnnkit.profiler.primitives.rnn import RnnWorkload

    assert RnnWorkload("tanh", (6, 5, 2), 2, batches=(5, 3, 3, 1)).lengths.tolist() == [6, 3, 3, 1, 1]


def test_the_fast_softmax_runs_by_name(replay):
    assert [row["algorithm"] for row in replay.passes(f"MIOpenDriver softmax {IMAGE} -a 0")] == ["fast", "accurate"]


@cases(
    {
        f"conv {IMAGE} -k 3 -g 2 -m trans -F 1": "--weight 4,3,3,3",
        f"bnorm {IMAGE} -m 1 --forw 1 -s 1": "--running",
        f"bnorm {IMAGE} -m 1 --forw 1 -r 1 -I 1": "--running",
    }
)
def test_logged_lines_are_read_as_they_were_written(replay, text, expected):
    (problem,) = replay.problems(f"{LOGGED} {text}")
    assert expected in problem


def test_a_log_is_read_through_and_repeats_are_counted(replay, tmp_path):
    call = CONV.removeprefix("MIOpenDriver")
    (tmp_path / "log").write_text(
        f"Epoch 1: building MIOpenDriver failed\nMIOpen(HIP): Command [LogCmdFindConvolution] MIOpenDriver{call}\n"
        f"[41] {LOGGED}.exe{call} -t 1\nmiopenConvolutionForward: ./bin/{CONV} -i 5\n{LOGGED} CBAInfer -F 4\n"
        f"{LOGGED}{call} -F 3\n"
    )
    run = replay("log", "--list --json")
    assert [(row["repeats"], row["source"]) for row in run.rows] == [(3, "log:2"), (1, "log:6")]
    assert (run.status, run.rows[0]["problem"]) == (0, CONV_PROBLEM)
    assert "lines passed over: 2, 1 of them MIOpenDriver CBAInfer" in run.err


@cases(
    {
        "convint8 -F 4": "no gradients",
        "convint8 -m trans -F 1": "transposed",
        "convfp8 -F 1": "8-bit floating",
        "convfp16 -U bf8 -F 1": "8-bit floating",
        "conv -I NCHWc -F 1": "blocked",
        "convint8 -Z 1 -L 4 -F 1": "blocked",
    }
)
def test_unsupported_problems_give_the_reason(replay, text, expected):
    (row,) = replay.rows(f"MIOpenDriver {text}", "")
    assert (row["status"], expected in row["reason"]) == ("unsupported", True)


@cases(
    {
        "gemm -m 4": "must be one of conv",
        "conv --width 3": "no flag '--width'",
        "conv --in_h=3": "two words",
        "conv -n": "-n needs a value",
        "conv -n many": "--batchsize must be an integer, got 'many'",
        "conv -c 4 -g 3": "must divide",
        "conv -I NDHWC": "--in_layout must be the letters NCHW",
        "bnorm -A 2": "--alpha must be 1",
        "pool -W 2x4x6x5 -O 2x4x6x5": "--output must have lengths (2, 4, 4, 3)",
        "pool -W 2x4x6x5,1x1x1x1": "overlap",
        "rnn -n 2,3 -k 2": "never grow",
        "dropout -p 2": "p must be",
    }
)
def test_mistakes_are_named(replay, text, expected):
    replay.refuses(f"MIOpenDriver {text}", expected)


def test_a_file_that_is_not_read_is_noted(replay):
    assert "--in_data" in replay.rows(f"{CONV} -d x.bin")[0]["note"]


def test_native_lines(replay):
    assert "Elapsed" not in replay(f"{CONV} -t 0", "--format native").out
    _, solution, elapsed, header, values, verdict = replay(CONV, "--format native").out.splitlines()
    assert solution.startswith("MIOpen Forward Conv. Algorithm: ")
    time = re.fullmatch(r"GPU Kernel Time Forward Conv\. Elapsed: ([\d.]+) ms \(average\)", elapsed)[1]
    stats = dict(zip(*(line.removeprefix("stats: ").split(", ") for line in (header, values)), strict=True))
    assert [stats[name] for name in ("name", "ho", "flopCnt", "timeMs")] == ["fwd-conv3x3u1", "4", "4608", time]
    assert verdict.startswith("Forward Convolution Verifies OK")


@pytest.mark.parametrize("base", ["conv", "bnorm", "pool", "softmax", "lrn", "activ", "dropout", "rnn"])
def test_every_flag_has_a_default(replay, base):
    assert all("float16" in problem for problem in replay.problems(f"MIOpenDriver {base}fp16"))
