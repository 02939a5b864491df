"""Compile the layers for a card that is not here: python -m tests.gpu.cross_compile_layers sm_90 [CASE ...]

For each case, and both directions, it compiles the first variant of each kind and prints its kernels' names.
"""

import importlib
import sys
from unittest import mock

from dnnkit.dispatch.primitive import Primitive
from tests import layer_cases
from tests.gpu.cross_compile import CARDS, check_program

_TABLES = {
    "pool": layer_cases.POOLS,
    "softmax": layer_cases.SOFTMAXES,
    "activate": layer_cases.ACTIVATES,
    "lrn": layer_cases.LRNS,
    "dropout": layer_cases.DROPOUTS,
}
GLOBAL = layer_cases.Case("adaptive_max_pool", (5, 11, 7, 7), {"output_size": 1, "return_indices": True})
CASES = {f"{table}-{name}": case for table, cases in _TABLES.items() for name, case in cases.items()} | {
    "pool-split_planes": GLOBAL.but(x=(1, 2, 150, 131), layout="contiguous"),
    "pool-split_channels": GLOBAL.but(x=(1, 24, 70, 71), dtype="float64", index_dtype="int32"),
    "pool-short_int8_planes": GLOBAL.but(dtype="int8", layout="contiguous"),
    "pool-vectors_of_cells": layer_cases.MAX.but(x=(2, 3, 9, 32), dtype="float16", layout="contiguous"),
    "pool-vectors_of_channels": layer_cases.AVG.but(x=(2, 16, 9, 7), dtype="bfloat16", count_padding=False),
    "softmax-skewed": layer_cases.SOFTMAX.but(x=(9, 131), dtype="float16", out_layout="first"),
    "softmax-skewed_and_split": layer_cases.SOFTMAX.but(function="log_softmax", x=(2, 9001)),
    "softmax-columns": layer_cases.SOFTMAX.but(x=(2, 5, 6, 4), dtype="float16", layout="contiguous"),
    "softmax-columns_of_two_axes": layer_cases.SOFTMAX.but(
        function="log_softmax", x=(2, 3, 4, 6), layout="contiguous", axis=(0, 2), blend=(2, 0.5)
    ),
    "lrn-vectors_of_channels": layer_cases.LRN.but(x=(2, 32, 3, 5), dtype="float16"),
    "lrn-looped": layer_cases.LRN.but(x=(1, 2, 8, 5), region="within", size=7),
}


def problems(case):
    """Each primitive that checking the case calls, with its problem."""
    found, parse = {}, Primitive.problem

    def record(primitive, *arguments):
        found[primitive] = parse(primitive, *arguments)
        return found[primitive]

    with mock.patch.object(Primitive, "problem", record):
        layer_cases.check(case.but(algorithm="reference"))
    for primitive in found:
        primitive.runners.clear()
    return found.items()


if __name__ == "__main__":
    target = CARDS[sys.argv[1]]
    for name in sys.argv[2:] or CASES:
        for primitive, problem in problems(CASES[name]):
            module = importlib.import_module(next(each.module for each in primitive.algorithms if each.device == "gpu"))
            variants = list(module.variants(problem, target)) if problem.out.size else []
            kinds = {each.name.split()[0].strip("0123456789"): each for each in reversed(variants)}
            for program in (program for variant in kinds.values() for program in variant.programs()):
                print(name, f"{program.kernel.__module__}.{program.kernel.__name__}", flush=True)
                check_program(program, target)
