"""dk.quantize, dk.dequantize and dk.quantized_matmul on a GPU, against the reference bit for bit.

Run as a program, this module compiles the conversions for a card, which Triton cannot do beside its interpreter.
"""

import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.backends.gpu import grid
from dnnkit.core.arrays import to_numpy
from dnnkit.core.dtypes import ALL_DTYPES
from dnnkit.core.spec import ArraySpec, Device
from dnnkit.ops.quantize import gpu
from dnnkit.ops.quantize.problem import QuantizeProblem
from tests import quantize_cases
from tests.conv_cases import storage_of
from tests.gpu.cross_compile import CARDS, check_parameters, check_tuples
from tests.gpu.device import DEVICE, needs_card, place
from tests.gpu.subprocesses import TARGETS, run_module
from tests.quantize_cases import CASES

pytestmark = pytest.mark.gpu


def on_device(values):
    return torch.from_numpy(values).to(DEVICE)


def check(case):
    quantize_cases.check(case, lambda v, layout: place(v, layout) if v.size else (on_device(v), None), to_numpy)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_case(case):
    check(case)


def test_wide_offsets_and_spare_programs(monkeypatch):
    monkeypatch.setattr(grid, "_NARROW_LIMIT", 1)
    monkeypatch.setattr(grid, "ROW", 4)
    check(quantize_cases.Case((9 * 2048,)))


def test_parameters_may_lie_on_the_device_and_change_there():
    x, scale = on_device(np.ones((5, 83), np.float32)), on_device(np.full(5, 0.5, np.float32))
    assert dk.quantize(x, scale, 1, "int32", axis=0)[:, 0].tolist() == [3] * 5
    scale[1] = 0.25
    assert dk.quantize(x, scale, 1, "int32", axis=0)[:, 0].tolist() == [3, 5, 3, 3, 3]


@needs_card
def test_a_graph_keeps_the_parameters_that_it_captured():
    x, graph = on_device(np.ones((5, 83), np.float32)), torch.cuda.CUDAGraph()
    dk.quantize(x, 1.0, 0, "uint8")
    with torch.cuda.graph(graph):
        q = dk.quantize(x, 0.25, 1, "uint8")
    for scale in range(2, 100):
        dk.quantize(x, scale, 0, "uint8")
    x.fill_(2)
    graph.replay()
    assert (q == 9).all()


@pytest.mark.parametrize("weights", [torch.clone, dk.pack])
@pytest.mark.parametrize("shapes", [((2, 7, 32), (32, 48)), ((7, 19), (3, 19, 5)), ((7, 0), (0, 5))])
def test_the_matrix_product(shapes, weights):
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, shapes[0], np.uint8), random.integers(-128, 128, shapes[1], np.int8)
    bias = random.integers(-9999, 9999, b.shape[-1], np.int32)
    named = {"a_scale": 0.02, "a_zero_point": 119, "b_scale": 0.01, "b_zero_point": bias % 7, "y_scale": 0.1}
    y = dk.quantized_matmul(on_device(a), weights(on_device(b)), on_device(bias), **named, y_zero_point=99)
    assert_array_equal(to_numpy(y), dk.quantized_matmul(a, b, bias, **named, y_zero_point=99, algorithm="reference"))


@pytest.mark.parametrize("target", TARGETS)
def test_the_conversions_compile(target):
    names = ["float64_int32", "into_channels_last"]
    assert run_module("tests.gpu.test_quantize", target, *names).split() == names


def problems(case):
    def spec(dtype, layout):
        steps = storage_of(case.shape, layout)[1]
        strides = tuple(step * ALL_DTYPES[dtype].size * (size > 1) for size, step in zip(case.shape, steps))
        return ArraySpec(case.shape, strides, ALL_DTYPES[dtype], Device("gpu"))

    for source, result in ((case.real, case.code), (case.code, "float32")):
        x, out = spec(source, case.layout), spec(result, case.out_layout or case.layout)
        yield QuantizeProblem(x=x, out=out, axis=case.axis and case.axis % len(case.shape))


if __name__ == "__main__":
    card = CARDS[sys.argv[1]]
    for name in sys.argv[2:] or [name for name, case in CASES.items() if 0 not in case.shape]:
        for problem in problems(CASES[name]):
            program = gpu.program(problem, card)
            check_tuples(tuple(argument for argument in program.ordered if isinstance(argument, tuple)))
            compiled = program.compile(card)
            if card.backend == "cuda":
                check_parameters(program, card)
                assert ("div.rn" in compiled.asm["ptx"]) == problem.quantizes
        print(name)
