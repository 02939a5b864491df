"""The integer kernels compile for each vendor's card, use its int8 tensor cores, and fuse no multiply-add.

The compiling is done by this module as a program, because a process that has loaded Triton's interpreter cannot.
"""

import re
import sys
from dataclasses import replace

import pytest

from dnnkit.core.dtypes import ALL_DTYPES
from dnnkit.core.spec import ArraySpec, Device, channels_last_order
from dnnkit.ops.quantized.gpu import filters, gather, plain, small_groups
from dnnkit.ops.quantized.problem import QuantizedProblem
from tests.gpu.cross_compile import CARDS, check_parameters, check_tuples
from tests.gpu.subprocesses import TARGETS, run_module

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target):
    compiled = set(run_module("tests.gpu.test_quantized_compile", target).split())
    assert compiled == {
        "_integer_gather",
        "_integer_small_groups",
        "_integer_plain",
        "_store_patches",
        "_arrange_filters",
    }


def problem(x, w, *, residual=False, **options):
    def spec(shape, dtype):
        return ArraySpec.dense(shape, channels_last_order(len(shape)), ALL_DTYPES[dtype], Device("gpu"))

    arrays = {"x": spec(x, "uint8"), "w": spec(w, "int8"), "bias": spec(w[:1], "int32")}
    parsed = QuantizedProblem.parse(**arrays, groups=x[1] // w[1], padding=1, **options)
    return replace(parsed, residual=parsed.out if residual else None)


def programs(card):
    dense = problem((8, 128, 28, 28), (64, 128, 3, 3), residual=True, activation="leaky_relu")
    variant = gather.variants(dense, card)[1]
    yield variant.program(True)
    yield filters.arranging_program(dense, card, variant.filters)
    yield small_groups.variants(problem((8, 128, 28, 28), (128, 4, 3, 3)), card)[0].program(False)
    variant = plain.variants(problem((8, 32, 99), (8, 16, 3), accumulate="int16"), card, stored=True)[0]
    yield variant.program(False)
    yield variant.patches()


if __name__ == "__main__":
    target = CARDS[sys.argv[1]]
    for program in programs(target):
        check_tuples(tuple(argument for argument in program.ordered if isinstance(argument, tuple)))
        compiled = program.compile(target)
        code = compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]
        multiplies = compiled.name in ("_integer_gather", "_integer_small_groups")
        assert bool(re.search(r"mma.*\.s8\.s8|v_mfma_i32.*i8", code)) == multiplies
        if target.backend == "cuda":
            assert not re.search(r"\b(fma\.rn|mul|add)\.f32", code), "only add.rn and mul.rn stay apart"
            check_parameters(program, target)
        print(compiled.name)
