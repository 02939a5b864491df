"""benchdnn's descriptors, options and batch files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnkit.replay.benchdnn import descriptors, output
from tests.profiler.replay.common import cases

SMALL = "mb1ic4oc4ih5kh3"
SHAPES = "--input 1,4,5,5 --weight 4,4,3,3"
SCALES = "--scales x_scale=1.0,w_scale=1.0,y_scale=1.0,y_zero_point=0"


@cases(
    {
        "--conv ic3ih224oc64oh112kh7sh2": "conv --input 2,3,224,224 --weight 64,3,7,7 --stride 2 --padding 2:3 --bias",
        "--conv ic8ih56oc8oh28kh1sh2": "conv --input 2,8,56,56 --weight 8,8,1,1 --stride 2 --padding 0:-1 --bias",
        "--conv ic4ih10oc4kh3dh1": "conv --input 2,4,10,10 --weight 4,4,3,3 --dilation 2 --bias",
        "--conv g2mb3_oc6ic4_iw9kw2": "conv --input 3,4,9 --weight 6,2,2 --groups 2 --bias",
        "--conv ic1oc1id5kd3pd1": "conv --input 2,1,5,5,5 --weight 1,1,3,3,3 --padding 1 --bias",
        "--conv ic2oc2iw9ow3kw2": "conv --input 2,2,9 --weight 2,2,2 --padding -2:-3 --bias",
        "--deconv ic4oc2iw3ow8kw3sw2pw0": (
            "conv_transpose --input 2,4,3 --weight 4,2,3 --stride 2 --padding 0:-1 --bias"
        ),
        "--bnorm mb3ic5eps1e-3": "batch_norm_training --input 3,5 --no-affine --eps 0.001",
        "--lrn --alg=WITHIN ic2ih4ls4alpha16_k2": (
            "lrn --input 2,2,4,4 --size 3 --alpha 9.0 --k 2.0 --region within --layout contiguous"
        ),
        "--softmax --axis=2 --mb=7 2x3x4_nx": "softmax --input 7,3,4 --axis 2 --layout contiguous",
    }
)
def test_descriptors(replay, text, expected):
    assert replay.problems(text) == [expected]


@given(st.data(), st.booleans())
def test_any_axis_has_the_output_that_its_descriptor_states(data, transposed):
    size, out, window, stride = (data.draw(st.integers(1, 9)) for _ in range(4))
    gaps, pad = data.draw(st.integers(0, 2)), data.draw(st.sampled_from(["", "pw0", "pw3"]))
    text = f"ic1oc1iw{size}ow{out}kw{window}sw{stride}dw{gaps}{pad}"
    (axis,) = descriptors.parse("deconv" if transposed else "conv", text).axes
    if transposed:
        assert (size - 1) * stride + axis.extent - axis.before - axis.after == out
        return
    cells = [p * stride + tap * (gaps + 1) - axis.before for p in range(out) for tap in range(window)]
    assert (axis.output, output._taps_inside(axis)) == (out, sum(0 <= cell < size for cell in cells))


@cases(
    {
        f"--dir=FWD_I --attr-post-ops=relu:0.1+sum:2 {SMALL}": (
            f"conv {SHAPES} --activation leaky_relu:0.1 --blend 1.0,2.0"
        ),
        f"--dir=FWD_D --attr-post-ops=sum:0.5+relu {SMALL}": (
            f"conv {SHAPES} --activation relu --blend 0.5,0.0 --residual --arrays residual=out"
        ),
        f"--dir=FWD_I --attr-post-ops=add:f32:per_oc+logistic+linear:3 {SMALL}": (
            f"conv {SHAPES} --activation sigmoid --blend 3.0,0.0 --bias"
        ),
        f"--dt=bf16 --bia-dt=f32 --stag=nchw --wtag=hwio --dtag=axb {SMALL}": (
            f"conv {SHAPES} --dtype bfloat16 --layout contiguous --bias --no-pack"
            " --arrays w=cdba,out=channels_last,bias=float32"
        ),
        f"--dir=BWD_W --dt=bf16:f32:bf16 {SMALL}": (
            f"conv --direction weights {SHAPES} --dtype bfloat16 --arrays out=float32"
        ),
        f"--cfg=u8s8u8 --dir=FWD_I {SMALL}": f"quantized_conv {SHAPES} {SCALES}",
        f"--dt=s8 --attr-post-ops=sum:0.5:3+relu {SMALL}": (
            f"quantized_conv {SHAPES} --x-dtype int8 --bias float32 --residual int8 --activation relu"
            f" {SCALES},residual_scale=0.5,residual_zero_point=3 --arrays residual=out"
        ),
        f"--dt=u8:s8:s8 --attr-scales=src:common:0.25+wei:per_oc"
        f" --attr-zero-points=src:common:2+dst:common:-3 {SMALL}": (
            f"quantized_conv {SHAPES} --y-dtype int8 --bias float32 --x-zero-point 2"
            " --scales x_scale=0.25,y_scale=1.0,y_zero_point=-3"
        ),
        "--bnorm --dir=FWD_I --flags=GH --attr-post-ops=relu:-1 --inplace=true --tag=axb ic4iw3": (
            "batch_norm --input 2,4,3 --activation leaky_relu:-1.0 --given --no-affine --eps 0.0625 --shift"
            " --arrays x=out"
        ),
        "--bnorm --dir=BWD_D --flags=CA --inplace=true ic4iw3": (
            "batch_norm_backward --input 2,4,3 --layout contiguous --activation relu --residual --eps 0.0625"
            " --no-shift --no-parameter-gradients --arrays dy=out"
        ),
        "--pool --dir=FWD_I --dt=u8 --tag=axb ic4iw9ow3kw2sw2": (
            "max_pool --input 2,4,9 --window 2 --padding -1:-2 --dtype uint8"
        ),
        "--softmax --dir=BWD_D --alg=LOGSOFTMAX --dtag=acb 2x3x4": (
            "log_softmax_backward --input 2,3,4 --layout contiguous --arrays dy=channels_last,y=channels_last"
        ),
    }
)
def test_options_give_their_problem_and_it_passes(replay, text, expected):
    assert [row["problem"] for row in replay.passes(f"benchdnn {text}")] == [expected]


def test_given_scales_leave_most_results_unsaturated():
    from dnnkit.profiler.benches.cpu import CpuBench
    from dnnkit.profiler.primitives.quantized import QuantizedConvWorkload
    from dnnkit.profiler.trial import Trial

    scales = ("x_scale", 1.0), ("w_scale", 1.0), ("y_scale", 1.0)
    workload = QuantizedConvWorkload((1, 32, 6, 6), (16, 32, 3, 3), scales=scales)
    expected = workload.expect(Trial(workload, CpuBench()).arrays).values
    assert ((expected > 0) & (expected < 255)).mean() > 0.9 and len(set(expected.flat)) > 50


@cases(
    {
        f"--stag=aBx16b {SMALL}": "blocked",
        f"--wtag=ghwio g2{SMALL}": "parts the groups",
        f"--dt=f8_e4m3 {SMALL}": "8-bit floating",
        f"--dt=u8:s8:u8 --dir=BWD_D {SMALL}": "no gradients",
        f"--deconv --dt=s8 {SMALL}": "transposed",
        f"--attr-post-ops=relu+tanh {SMALL}": "cannot express the post-ops relu+tanh at tanh",
        f"--attr-post-ops=sum:2+tanh {SMALL}": "cannot express",
        "--pool --dt=s8:f32 ic1iw4kw2": "one type",
        "--pool --dt=s32 ic1iw4kw2": "s32",
        "--pool --dt=u8 --alg=avg_p ic1iw4kw2": "no integer",
        "--pool --attr-post-ops=relu ic1iw4kw2": "no post-ops",
        "--softmax --sdt=s8 --ddt=s8 4x4": "no integer",
    }
)
def test_unsupported_problems_give_the_reason(replay, text, expected):
    (row,) = replay.rows(f"benchdnn {text}", "")
    assert (row["status"], expected in row["reason"]) == ("unsupported", True)


@cases(
    {
        "--conv ic4oc4ih9kh3kw1": "axis w needs iw",
        "--conv ic4oc4id4kd1ih4kh1": "both of h and w",
        "--conv ic4oc4": "no spatial axis",
        "--conv ic4ih4kh1": "oc must be given",
        "--conv ic4oc4ih2kh5": "oh would be -2",
        "--conv ic4oc4ih4kh1ph-1": "at 'ph-1'",
        "--conv g3ic4oc4ih4kh1": "g3 must divide",
        "--pool ic4oc4ih4kh1": "at 'oc4",
        "--conv --flags=G": "conv has no option --flags",
        "--conv --dt=f33": "--dt: a type must be one of",
        "--conv --attr-post-ops=rleu": "no post-op 'rleu'",
        "--conv --match=(": "regular expression",
        f"--conv --stag=abc {SMALL}": "does not name each of 4",
        f"--conv --matmul {SMALL}": "the driver must be one of",
        "--conv --batch=absent": "no batch file 'absent'",
        SMALL: "--driver",
    }
)
def test_mistakes_are_named(replay, text, expected):
    replay.refuses(text, expected)


def test_options_hold_until_changed_and_lists_multiply(replay):
    text = (
        '--bnorm --flags=,G --dt=f32,bf16 ic1 --dt= ic2 --reset ic3n"a*4" --match=.*ic5.* ic4 ic5'
        ' --reset --mb=9 ic3n"a*4"'
    )
    rows = replay.rows(text)
    assert [row["original"].removeprefix("--bnorm ") for row in rows] == [
        *("--dt=f32 ic1", "--dt=bf16 ic1", "--flags=G --dt=f32 ic1", "--flags=G --dt=bf16 ic1", "ic2", "--flags=G ic2"),
        *('ic3n"a*4"', "ic5", '--mb=9 ic3n"a*4"'),
    ]
    assert [rows[-1][name] for name in ("name", "repeats", "shape")] == ["a.training", 4, "9x3"]
    assert {row["shape"][0] for row in replay.rows(text, "--list --batch-size 1")} == {"1"}


def test_files_nest_and_options_flow_both_ways(replay, tmp_path):
    (folder := tmp_path / "lrn").mkdir()
    (folder / "top").write_text("--dt=f16, \\\n  bf16 --batch=inner # ic9\nic3 ic3\n")
    (folder / "inner").write_text("ic1\n--dt=f\\\n64 \\ ,f32\n")
    rows = replay.rows("lrn/top")
    assert [(row["original"].removeprefix("--lrn --dt="), row["source"]) for row in rows] == [
        *(("f16 ic1", "lrn/inner:1"), ("bf16 ic1", "lrn/inner:1")),
        *(("f64 ic3", "lrn/top:3"), ("f32 ic3", "lrn/top:3")) * 2,
    ]


@pytest.mark.parametrize(
    ("path", "text", "options"),
    [("x/shapes", "", "--driver lrn"), ("lrn/shapes", "", ""), ("x/test_lrn_ci", "", ""), ("pool/shapes", "--lrn", "")],
)
def test_where_the_driver_comes_from(replay, tmp_path, path, text, options):
    (tmp_path / path).parent.mkdir()
    (tmp_path / path).write_text(f"{text} ic3")
    assert replay.problems(path, options) == ["lrn --input 2,3 --size 5 --alpha 0.0001220703125"]


def test_a_bad_word_is_reported_and_the_rest_is_read(replay, tmp_path):
    (tmp_path / "shapes").write_text("nonsense\nic3\n--dt=f33\nic4 ic0\n")
    run = replay("shapes", "--driver lrn --list --json")
    assert (run.status, [row["name"] for row in run.rows]) == (2, ["ic3", "ic4"])
    assert [line.split()[1] for line in run.err.splitlines()] == ["shapes:1:", "shapes:3:", "shapes:4:"]


def chain(folder, depth, each, last):
    for level in range(depth):
        (folder / f"f{level}").write_text(f"--batch=f{level + 1}\n" * each)
    (folder / f"f{depth}").write_text(last)


@pytest.mark.parametrize(
    ("depth", "each", "last", "cause"),
    [
        (2, 1, "ic1 --batch=./f1", "cycle: f1 > f2 > f1"),
        (33, 1, "ic1", "more than 32 deep"),
        (30, 2, "ic1", "more than 1,000,000 problems"),
        (30, 2, "--reset", "more than 4,000,000 words"),
        (3, 10, f"--mb={','.join(map(str, range(1001)))} ic1", "more than 1,000,000 problems"),
    ],
    ids=["cycle", "nesting", "files", "options", "lists"],
)
def test_limits(replay, tmp_path, depth, each, last, cause):
    chain(tmp_path, depth, each, last)
    replay.refuses("f0", cause, options="--driver lrn")


def test_the_deepest_nesting_is_read(replay, tmp_path):
    chain(tmp_path, 32, 1, "ic1")
    assert len(replay.problems("f0", "--driver lrn")) == 1


def test_native_lines(replay):
    line = f"benchdnn --conv --dir=BWD_WB {SMALL}ph1nlayer --mode=C --dt=s8 {SMALL} --reset --mode=L {SMALL}"
    passed, timed, skipped, listed, total = replay(line, "--format native").out.splitlines()
    assert passed == f"0:PASSED __REPRO: --conv --dir=BWD_WB {SMALL}ph1nlayer"
    perf, engine, _, name, _, billions, _, least, _, usual, rate = timed.split(",")
    assert (perf, engine, name, float(billions)) == ("perf", "cpu", "layer", pytest.approx(2 * 16 * 13 * 13 / 1e9))
    assert float(least) <= float(usual) == pytest.approx(float(billions) / float(rate) * 1e3, rel=1e-4)
    assert (skipped.split()[0], listed.split()[0]) == ("1:SKIPPED", "2:LISTED")
    assert total.startswith("tests:3 passed:1 skipped:1 ") and total.endswith("failed:0 listed:1")
    assert len(replay.problems(passed)) == 2
