"""The primitives on 8-bit codes, and im2col and col2im: their command lines, verification and peers."""

import platform

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.core.dtypes import INT8, UINT8
from dnnkit.core.spec import CPU
from dnnkit.profiler import peers
from dnnkit.profiler.benches.cpu import CpuBench
from dnnkit.profiler.primitives.im2col import Col2imWorkload, Im2colWorkload
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload, QuantizedConvWorkload
from dnnkit.profiler.primitives.quantized_matmul import QuantizedMatmulWorkload
from dnnkit.profiler.trial import Contender, Trial

SCALES = {"x_scale": 0.5, "x_zero_point": 3, "w_scale": 0.25, "y_scale": 2.0}


def zeros(dtype, *shape):
    return np.zeros(shape, dtype)


def image(dtype, *shape):
    return dk.channels_last(zeros(dtype, *shape))


def call(function, *arguments, **options):
    return function, arguments, options


X, W = image("u1", 2, 8, 6, 7), zeros("i1", 4, 4, 3, 3)
GROUP_FIRST = zeros("f4", 2, 3, 6, 7, 4).transpose(1, 0, 4, 2, 3)
CALLS = {
    "plain": call(dk.quantized_conv, X, W, groups=2, **SCALES),
    "geometry": call(
        dk.quantized_conv, X, W, groups=2, stride=(2, 1), padding=[(0, 2), (-1, 1)], dilation=(1, 2), **SCALES
    ),
    "epilogue": call(
        dk.quantized_conv,
        X,
        W,
        zeros("f4", 4),
        groups=2,
        residual=image("f2", 2, 4, 4, 5),
        y_dtype="int8",
        activation=dk.Activation("leaky_relu", 0.3),
        **SCALES,
    ),
    "other_codes": call(
        dk.quantized_conv, zeros("i1", 1, 3, 9), zeros("u1", 5, 3, 2), zeros("i4", 5), y_dtype="int32", **SCALES
    ),
    "float_result": call(dk.quantized_conv, X, W, groups=2, y_dtype="float64", **SCALES),
    "sums": call(dk.integer_conv, image("i1", 1, 2, 3, 4, 5), zeros("i1", 3, 2, 2, 2, 2), padding="same"),
    "saturating_sums": call(dk.integer_conv, X, W, groups=2, accumulate="int16"),
    "matrices": call(
        dk.quantized_matmul, zeros("u1", 5, 9), zeros("i1", 9, 7), zeros("i4", 7), activation="relu", **SCALES
    ),
    "batches": call(
        dk.quantized_matmul,
        zeros("i1", 2, 1, 5, 9),
        zeros("u1", 3, 9, 7),
        residual=zeros("f4", 2, 3, 5, 7),
        y_dtype="float32",
        **SCALES,
    ),
    "matrix_by_vector": call(dk.quantized_matmul, zeros("u1", 5, 9), zeros("i1", 9), accumulate="int16", **SCALES),
    "vector_by_vector": call(dk.quantized_matmul, zeros("u1", 9), zeros("i1", 9), **SCALES),
    "no_terms": call(dk.quantized_matmul, zeros("u1", 5, 0), zeros("i1", 0, 7), **SCALES),
    "quantize": call(dk.quantize, image("f4", 2, 8, 6, 7), 0.5, 0, "uint8"),
    "quantize_along_axis": call(dk.quantize, zeros("f2", 2, 8, 6), 0.5, 0, "int32", axis=-2),
    "quantize_a_scalar": call(dk.quantize, zeros("f8"), 0.5, 0, "int8"),
    "dequantize": call(dk.dequantize, zeros("i1", 5, 9), 0.5, 0, axis=0),
    "im2col": call(dk.im2col, X, (3, 2), stride=2, padding=[(0, 2), (1, 1)], groups=2),
    "unfold": call(dk.im2col, zeros("f2", 2, 3, 9), 3, dilation=2, order="unfold"),
    "group_first": call(dk.im2col, GROUP_FIRST, (3, 3)),
    "col2im": call(dk.col2im, zeros("i1", 2, 84, 36), X.shape, 3, padding=1, groups=2),
    "fold": call(dk.col2im, zeros("f4", 2, 72, 20), X.shape, 3, order="unfold"),
    "to_group_first": call(dk.col2im, zeros("f4", 2, 60, 36), GROUP_FIRST.shape, (3, 3)),
}


@pytest.mark.parametrize(("function", "arguments", "options"), CALLS.values(), ids=CALLS)
def test_a_printed_problem_parses_to_itself_and_passes(dnnkit, function, arguments, options):
    line = dk.plan(function, *arguments, algorithm="reference", **options).problem.command_line()

    run = dnnkit(f"profile {line} --no-time --json")

    assert [(row["primitive"], row["problem"], row["status"]) for row in run.rows] == [
        (function.__name__, line, "passed")
    ]


def storing(trial, workload, spoil, **traits):
    """A contender that stores the reference's result through `spoil(out, y)`."""
    inputs = {name: array for name, array in trial.arrays.items() if name != "out"}
    y = workload.primitive.function(**inputs, **workload.options, **workload.parameters, algorithm="reference")
    return Contender("scripted", lambda: spoil(trial.arrays["out"], y), writes_out=True, **traits)


def off_by(steps):
    def spoil(out, y):
        out[...] = y
        last = (-1,) * y.ndim
        out[last] = y[last] + steps if y[last] < 100 else y[last] - steps

    return spoil


SHAPES = (2, 8, 6, 6), (4, 8, 3, 3)
EXACT = {
    "quantized_conv": QuantizedConvWorkload(*SHAPES, activation=dk.Activation("relu")),
    "integer_conv": IntegerConvWorkload(*SHAPES),
    "sampled_rows": QuantizedMatmulWorkload((3000, 600), (600, 400)),
    "sampled_images": Im2colWorkload((3, 40, 104, 104), (3, 3), dtype=INT8),
    "col2im": Col2imWorkload((2, 8, 6, 6), (3, 3), dtype=UINT8),
}


@pytest.mark.parametrize("workload", EXACT.values(), ids=EXACT)
def test_one_step_in_one_value_fails(workload):
    trial = Trial(workload, CpuBench())

    assert trial.check(storing(trial, workload, off_by(0))).fault is None
    assert "by up to 1" in trial.check(storing(trial, workload, off_by(1))).fault


def test_a_peer_may_be_one_step_off_but_not_two():
    workload = EXACT["quantized_conv"]
    trial = Trial(workload, CpuBench())

    assert trial.check(storing(trial, workload, off_by(1), own_rounding=True)).fault is None
    assert trial.check(storing(trial, workload, off_by(2), own_rounding=True)).fault


def test_a_missed_store_shows_even_where_the_right_code_is_the_lowest():
    workload = EXACT["quantized_conv"]
    trial = Trial(workload, CpuBench())

    verdict = trial.check(storing(trial, workload, lambda out, y: np.copyto(out, y, where=y > 0)))

    assert "never written" in verdict.fault


def test_the_codes_drawn_fill_the_range_and_few_saturate():
    workload = QuantizedConvWorkload((1, 32, 16, 16), (64, 32, 3, 3))

    codes = workload.expect(workload.draw(np.random.default_rng(0))).values

    assert (codes.min(), codes.max()) == (0, 255)
    assert codes.std() > 30
    assert np.isin(codes, (0, 255)).mean() < 0.05


CONV = "--input 2,16,7,6 --weight 16,16,3,3 --padding 1"
GROUPED = "--input 1,32,8,8 --weight 32,4,3,3 --padding 1 --groups 8"
EVERY_INT8_PEER = {"fbgemm", "onednn", "openvino"}
RACES = {
    f"quantized_conv {CONV} --bias int32 --activation relu": EVERY_INT8_PEER,
    f"quantized_conv {GROUPED} --stride 2 --bias float32 --x-zero-point 7": EVERY_INT8_PEER,
    f"quantized_conv {CONV} --padding 0:2 --x-zero-point 7 --layout contiguous": EVERY_INT8_PEER,
    "quantized_conv --input 2,8,20 --weight 4,8,3": EVERY_INT8_PEER,
    "quantized_conv --input 1,4,5,6,7 --weight 8,4,3,3,3 --padding 1": EVERY_INT8_PEER,
    f"quantized_conv {CONV} --w-zero-point -2": {"fbgemm"},
    f"quantized_conv {CONV} --y-dtype float32": {"onednn", "openvino"},
    f"quantized_conv {CONV} --residual uint8 --activation relu": {"openvino"},
    f"integer_conv {GROUPED} --accumulate int16": EVERY_INT8_PEER,
    "quantized_matmul --input 20,64 --weight 64,32 --bias int32 --activation relu": EVERY_INT8_PEER,
    "quantize --input 2,8,6,6": {"torch"},
    "quantize --input 8,30 --axis 0 --y-dtype int8": {"torch"},
    "dequantize --input 2,8,6,6 --axis 1": {"torch"},
    "im2col --input 2,8,6,7 --window 3,2 --stride 2,1 --padding 1 --groups 2": {"torch"},
    "im2col --input 2,8,9 --window 3 --padding 0:2 --pad-value 3": {"torch"},
    "col2im --input 2,8,6,7 --window 3 --padding 1 --dilation 1,2 --order unfold --layout contiguous": {"torch"},
}


@pytest.mark.parametrize(("line", "able"), RACES.items())
def test_each_peer_is_right_or_declines(dnnkit, line, able):
    if platform.machine() != "x86_64" and able != {"torch"}:
        pytest.skip("which int8 kernels the peers have is known only for x86")
    installed = {name for name in peers.having(line.split()[0], CPU) if not peers.why_missing(name)}

    (row,) = dnnkit(f"profile {line} --against all --no-time --json").rows

    assert [each for each in row["peers"] if each["status"] == "failed"] == []
    assert {each["peer"] for each in row["peers"] if each["status"] == "passed"} == able & installed


def test_the_ratio_over_fbgemm_is_given_beside_that_over_the_fastest(dnnkit):
    if "fbgemm" not in pytest.importorskip("torch").backends.quantized.supported_engines:
        pytest.skip("needs FBGEMM")
    line = "profile fbgemm-layers --match res5 --against fbgemm,onednn"

    for row in dnnkit(f"{line} --json").rows:
        (fbgemm,) = (each for each in row["peers"] if each["peer"] == "fbgemm")
        assert row["fbgemm_ratio"] == fbgemm["seconds"] / row["seconds"] >= row["ratio"]
    assert "\nover fbgemm " in dnnkit(line).out


def test_openvino_is_refused_where_it_would_compute_in_floats(dnnkit, monkeypatch):
    if remedy := peers.why_missing("openvino"):
        pytest.skip(remedy)
    from dnnkit.profiler.peers import openvino_int8

    monkeypatch.setattr(openvino_int8, "_real", lambda codes, *_: openvino_int8.ops.convert(codes, "f32"))

    assert "would not compute this layer in int8" in dnnkit(f"profile quantized_conv {CONV} --against openvino").out


def test_on_a_gpu_the_peer_is_cudnns_float16_and_says_so(dnnkit, monkeypatch):
    torch = pytest.importorskip("torch")
    from dnnkit.profiler.peers import cudnn, cudnn_float16

    on_cpu = cudnn.bare
    monkeypatch.setattr(
        cudnn, "bare", lambda work, arrays: on_cpu(work, {k: torch.from_numpy(v) for k, v in arrays.items()})
    )
    monkeypatch.setitem(peers.LIBRARIES["torch"].cpu, "quantized_conv", cudnn_float16.__name__.rpartition(".")[2])

    (row,) = dnnkit(f"profile quantized_conv {CONV} --bias int32 --against torch --no-time --json").rows

    assert ("cuDNN float16, bare", "passed") in [(each["variant"], each["status"]) for each in row["peers"]]


@pytest.mark.gpu
@pytest.mark.parametrize("suite", ["fbgemm-layers", "im2col-layers", "col2im-layers"])
def test_the_peers_are_raced_on_a_card(dnnkit, suite):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a card")

    (row,) = dnnkit(
        f"profile {suite} --match res3.grouped.3x3s1 --device cuda --batch-size 4 --against all --json"
    ).rows

    assert {row["status"], *(each["status"] for each in row["peers"])} == {"passed"}
    assert None not in (row["seconds"], row["roofline"], row["ratio"])


def test_a_copy_is_held_to_the_bandwidth_alone(dnnkit):
    line = "profile col2im --input 2,8,6,7 --window 3 --padding 1"

    (row,) = dnnkit(f"{line} --json").rows

    assert row["roofline"] == pytest.approx(row["gbytes_per_second"] / row["peak_gbytes_per_second"])
    assert row["gflops"] is None
    assert "of copy" in dnnkit(line).out


def test_no_peer_is_given_an_empty_array(dnnkit):
    (row,) = dnnkit("profile quantized_matmul --input 4,64 --weight 64,0 --against all --json").rows

    assert (row["status"], row["peers"]) == ("passed", [])
