"""Compile the kernels of the gradients, gemm, winograd and fft: python -m tests.gpu.cross_compile_training sm_90"""

import sys
from dataclasses import replace
from unittest import mock

from dnnkit.backends.gpu import card as cards
from dnnkit.backends.gpu import launch
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.gpu import algorithms
from dnnkit.ops.conv.gradient_problems import BiasGradientProblem, DataGradientProblem, WeightGradientProblem
from tests.gpu.cross_compile import CARDS, check_program, problem

DENSE = (8, 128, 28, 28), (256, 128, 3, 3)
GROUPED = (8, 128, 28, 28), (128, 4, 3, 3)
STEM = (8, 3, 224, 224), (64, 3, 7, 7)
LINE = (8, 6, 99), (8, 3, 3)

# The direction, the algorithm, how the variant's name starts, and the forward problem.
CALLS = [
    ("data", "implicit_gemm", "hopper", problem(*DENSE, "float16", blend=(1, 1))),
    ("data", "implicit_gemm", "stem", problem(STEM[0], (32, 3, 3, 3), "float16", stride=2)),
    ("data", "implicit_gemm", "gather", problem(DENSE[0], (64, 128, 1, 1), "bfloat16", stride=2)),
    ("data", "direct", "plain", problem(*LINE, "float32", padding_mode="replicate")),
    ("weights", "implicit_gemm", "hopper", problem(*DENSE, "bfloat16", stride=2)),
    ("weights", "implicit_gemm", "stem", problem(*STEM, "float16", stride=2)),
    ("weights", "implicit_gemm", "hopper 64x192", problem(*GROUPED, "float16")),
    ("weights", "direct", "small_groups", problem(*GROUPED, "float16")),
    ("weights", "direct", "depthwise", problem(GROUPED[0], (128, 1, 2, 2), "float32")),
    ("weights", "winograd", "F(2)", problem(*LINE, "float64", blend=(1, 1))),
    ("data", "gemm", "columns", problem(*STEM, "float32", stride=2, contiguous=True)),
    ("forward", "gemm", "patches", problem(*LINE, "float32", contiguous=True)),
    ("forward", "fft", "tiles", problem(*LINE, "float16", residual=True)),
]


def in_direction(direction, forward):
    if direction == "bias":
        return BiasGradientProblem.parse(dy=forward.out)
    if direction == "forward":
        return forward
    kind = DataGradientProblem if direction == "data" else WeightGradientProblem
    return kind(forward=replace(forward, bias=None), epilogue=forward.epilogue)


def programs_of(candidate):
    with mock.patch.object(launch, "prepare") as prepare:
        candidate.build()
    return [call.args[0] for call in prepare.call_args_list]


if __name__ == "__main__":
    target = CARDS[sys.argv[1]]
    with mock.patch.object(cards, "_detect", lambda index: target):
        for direction, name, start, forward in CALLS:
            algorithm = next(each for each in algorithms.FORWARD if each.name == name)
            found = algorithm.candidates(in_direction(direction, forward), Settings())
            for candidate in sorted((c for c in found if c.variant.startswith(start)), key=lambda c: c.seconds)[:1]:
                for program in programs_of(candidate):
                    print(program.kernel.__name__, flush=True)
                    check_program(program, target)
