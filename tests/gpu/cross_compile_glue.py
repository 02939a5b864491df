"""Compile the glue primitives for a card that is not here: python -m tests.gpu.cross_compile_glue sm_90"""

import importlib
import sys

import numpy as np

import dnnkit as dk
from dnnkit.dispatch.primitive import PRIMITIVES
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.arithmetic.quantized import quantized_add
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample
from tests import glue_cases
from tests.conv_cases import on_cpu
from tests.glue_cases import LAST, drawn, some
from tests.gpu.cross_compile import CARDS, check_program


def array(shape, dtype, layout=LAST):
    return on_cpu(drawn(shape, dtype), layout)[0]


def calls():
    """Unless the run is thorough, one for each function that a kernel takes."""
    for source, result in some(glue_cases.CONVERSIONS[:3:2], glue_cases.CONVERSIONS):
        yield copy, [array(99, source)], {"dtype": result}
    for shape, dtype, layout, out_layout in some([], glue_cases.COPIES.values()):
        yield copy, [array(shape, dtype, layout)], {"out": array(shape, dtype, out_layout)}
    for operation, dtype in [("power", "float32"), *some([("divide", "int32")], glue_cases.OPERATED)]:
        yield arithmetic, [array((2, 32, 5, 5), dtype), array((32, 1, 1), dtype), operation], {}
    for a_shape, b_shape, layout, _ in some([], glue_cases.BROADCASTS.values()):
        yield arithmetic, [array(a_shape, "float16", layout), array(b_shape, "float16"), "add"], {"activation": "gelu"}
    scaling = {f"{name}_{part}": 1 for name in "aby" for part in ("scale", "zero_point")}
    yield quantized_add, [array(99, "uint8"), array(99, "int8")], {**scaling, "activation": "relu"}
    vectors = (2, 32, 5, 6), 2, 10, 2, "float16", LAST, LAST
    for case in [vectors, *some([glue_cases.RESAMPLINGS["columns"]], glue_cases.RESAMPLINGS.values())]:
        shape, axis, outputs, taps, dtype, layout, _ = case
        indices = np.zeros(outputs if taps is None else (outputs, taps), np.int64)
        weights = None if taps is None else indices.astype("float64" if dtype == "float64" else "float32")
        yield resample, [array(shape, dtype, layout), indices, weights], {"axis": axis}


def program(function, arguments, options, card):
    problem = dk.plan(function, *arguments, **options, algorithm="reference").problem
    module = importlib.import_module(PRIMITIVES[function].algorithms[-1].module)
    return module.variants(problem, card)[0].programs()[0] if problem.out.size else None


if __name__ == "__main__":
    target = CARDS[sys.argv[1]]
    for call in calls():
        if found := program(*call, target):
            print(call[0].__name__, flush=True)
            check_program(found, target)
