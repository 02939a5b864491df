import os
import subprocess
import sys

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.cli import running
from dnnkit.core.dtypes import DTYPES
from tests.conv_cases import CASES, on_cpu
from tests.profiler.common import SMALL

ROUND_TRIPS = {
    **CASES,
    "activation_parameters": CASES["whole_tiles"].but(activation=dk.Activation("power", 1 / 3, -2.0, 1e-7)),
    "infinite_parameter": CASES["whole_tiles"].but(activation=dk.Activation("clip", beta=2.0)),
    "negative_padding_first": CASES["whole_tiles"].but(padding=-1),
    "one_pair_for_all_axes": CASES["whole_tiles"].but(padding=[(0, 1), (0, 1)]),
    "negative_blend": CASES["whole_tiles"].but(blend=(-1e-3, 1.0)),
    "empty_batch": CASES["whole_tiles"].but(x=(0, 32, 8, 8), layout="contiguous"),
}


def problem_of(case):
    """The problem that a library call makes of the case."""
    dtype, options = DTYPES[case.dtype].numpy, case.options | {"groups": case.x[1] // case.w[1]}

    def array(shape):
        return on_cpu(np.zeros(shape, dtype), case.layout)[0] if all(shape) else np.zeros(shape, dtype)

    x, w, bias = array(case.x), array(case.w), array(case.w[:1]) if case.bias else None
    shape = dk.plan(dk.conv, x, w, algorithm="reference", **options | {"blend": None}).output_shape
    residual = array(shape) if case.residual else None
    return dk.plan(dk.conv, x, w, bias, residual=residual, out=array(shape), algorithm="reference", **options).problem


@pytest.mark.parametrize("case", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_a_printed_problem_parses_to_itself(dnnkit, monkeypatch, case):
    original, parsed = problem_of(case), []
    monkeypatch.setattr(running, "check_algorithms", lambda workload, names: parsed.append(workload.problem))

    (row,) = dnnkit(f"profile {original.command_line()} --list --json").rows

    assert (row["status"], row["problem"]) == ("listed", original.command_line())
    for field in ("axes", "groups", "padding_mode", "epilogue", "dtype", "operations", "bytes_moved"):
        assert getattr(parsed[0], field) == getattr(original, field)


@pytest.mark.parametrize(
    ("flags", "printed"),
    [
        ("--device cuda:3", "--device cuda:3"),
        ("--device cuda", "--device cuda:0"),
        ("--batch-size 5", "--input 5,8,6,6"),
        ("--padding same --stride 2", "--stride 2 --padding 0:1"),
    ],
)
def test_listing_needs_no_device_and_spells_the_problem_out(dnnkit, flags, printed):
    assert printed in dnnkit(f"{SMALL} {flags} --list").out


CODES = "profile quantized_conv --input 1,8,6,6 --weight 8,8,3,3"
BAD_LINES = {
    "": "give a command",
    "frobnicate": "frobnicate",
    "profile": "resnet50",
    "tune": "resnet50",
    "tune resnet50 --seconds 0": "--seconds",
    "tune resnet50 --algorithm fastest": "'fastest'",
    "tune conv --input 1,8,6,6 --weight 8,4,3,3": "8 channels",
    "cache": "export",
    "cache import": "Missing argument",
    "cache import absent.json": "absent.json cannot be read",
    "cache export absent/choices.json": "cannot be written",
    "profile resnet51": "resnet51",
    "profile conv --input 1,8,6,6": "--weight",
    "profile conv --input 1 --weight 1": "(1,)",
    "profile conv --input 1,8,x --weight 8,8,3": "'1,8,x'",
    "profile conv --input '' --weight 8,8,3": "--input",
    "profile conv --input -1,8,6 --weight 8,8,3": "-1",
    "profile conv --input 1,8,6,6 --weight 8,4,3,3": "8 channels",
    "profile conv --input 1,8,2,2 --weight 8,8,3,3": "do not fit",
    f"profile conv --input 1,8,{10**30} --weight 8,8,3": "--input",
    "profile conv --input 1000,1000,3000,3000 --weight 8,1000,1,1": "GB is free",
    f"{SMALL} --frobnicate": "--frobnicate",
    f"{SMALL} --stride 0": "stride",
    f"{SMALL} --stride 1,1,1": "stride",
    f"{SMALL} --padding 1:2:3": "'1:2:3'",
    f"{SMALL} --padding full": "'full'",
    f"{SMALL} --padding-mode mirror": "'mirror'",
    f"{SMALL} --groups many": "--groups",
    f"{SMALL} --dtype int4": "'int4'",
    f"{SMALL} --layout nhwc": "'nhwc'",
    f"{SMALL} --activation relu:1": "'relu:1'",
    f"{SMALL} --activation elu:nan": "nan",
    f"{SMALL} --blend 1": "blend",
    f"{SMALL} --blend 1e9,0 --dtype float16": "overflows float16",
    f"{SMALL} --algorithm fastest": "'fastest'",
    f"{SMALL} --algorithm reference": "'reference'",
    f"{SMALL} --direction backward": "'backward'",
    "profile resnet50 --dtype int8 --direction data": "floating --dtype",
    "profile conv_transpose --input 1,8,6 --weight 8,8,3 --output-padding 1": "output_padding",
    "profile conv_backward_bias --input 8": "(8,)",
    f"{SMALL} --against caffe": "'caffe'",
    f"{SMALL} --device tpu": "'tpu'",
    f"{SMALL} --device cuda:99": "cuda:99",
    f"{SMALL} --threads 0": "--threads",
    f"{SMALL} --batch-size 0": "--batch-size",
    f"{SMALL} --json --csv": "--csv",
    f"{SMALL} --dtype '[/bold]\x1b[2J\n'": "[/bold]\\x1b[2J\\n",
    f"{CODES} --x-dtype float32": "--x-dtype",
    f"{CODES} --x-zero-point 256": "x_zero_point",
    f"{CODES} --w-zero-point 128": "w_zero_point",
    f"{CODES} --bias int8": "--bias",
    f"{CODES} --y-dtype int4": "'int4'",
    f"{CODES} --x-dtype int8 --accumulate int16": "accumulate",
    "profile integer_conv --input 1,70000,1 --weight 1,70000,1": "could pass int32",
    "profile quantized_matmul --input 4,5 --weight 6,7": "5 columns",
    "profile quantize --input 4,5 --axis 2": "axis",
    "profile dequantize --input 4,5 --x-dtype float32": "--x-dtype",
    "profile im2col --input 1,8,6,6,6 --window 3,3": "window",
    "profile im2col --input 8 --window 3": "(8,)",
    "profile im2col --input 1,8,6 --window 3 --dtype uint8 --pad-value -1": "pad_value",
    "profile im2col --input 1,8,6 --window 3 --pad-value nan": "pad_value",
    "profile col2im --input 1,8,6 --window 3 --groups 3 --layout group_first": "groups=3",
    "profile col2im-layers --order rows": "'rows'",
    "profile resnet50 --x-zero-point 3": "--dtype int8",
    "profile fbgemm-im2col --accumulate int8": "'int8'",
    "profile fbgemm-im2col --breakdown --device cuda": "--breakdown",
    "profile resnet50 --match depthwise": "'depthwise'",
    "profile resnet50 --match '('": "regular expression",
}


@pytest.mark.parametrize(("line", "named"), BAD_LINES.items())
def test_bad_input_gets_one_line_that_names_it(dnnkit, line, named):
    run = dnnkit(line)

    assert (run.status, run.out) == (2, "")
    assert run.err.count("\n") == 1
    assert named in run.err


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("--version", f"dnnkit {dk.__version__}"),
        ("--help", "profile"),
        ("profile --help", "mobilenet_v2"),
        ("profile conv --help", "Write A"),
        ("suites", "ResNeXt-101"),
        ("info", "GFLOP/s"),
    ],
)
def test_commands_that_only_tell(dnnkit, line, shown):
    run = dnnkit(line)

    assert run.status == 0
    assert shown in run.out


@pytest.mark.parametrize("command", ["profile", "tune"])
def test_a_bare_command_lists_only_what_it_takes(dnnkit, command):
    listed = dnnkit(command).err.rpartition(": ")[2].strip().split(", ")

    assert {"conv", "resnet50"} < set(listed) and "None" not in listed


def test_it_runs_as_a_module_without_any_peer_installed():
    hide_peers = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnxruntime', 'openvino']))"
    program = f"{hide_peers}; import runpy; runpy.run_module('dnnkit', run_name='__main__')"
    command = [sys.executable, "-c", program, *SMALL.split(), "--against", "all"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    run = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)

    assert run.returncode == 0, run.stderr
    assert "GFLOP/s" in run.stdout
    assert [line.partition("pip install ")[2] for line in run.stderr.splitlines()] == [
        "torch",
        "onnxruntime onnx",
        "openvino onnx",
    ]
