"""Compile batch norm for a card that is not here: python -m tests.gpu.cross_compile_batch_norm sm_90 [CASE ...]"""

import sys
from dataclasses import replace

import dnnkit as dk
from dnnkit.ops.batch_norm.gpu import single_pass, two_stage
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers
from tests.batch_norm_cases import CASES, draw
from tests.gpu.cross_compile import CARDS, check_program
from tests.im2col_cases import on_cpu


def programs(case, card):
    arrays = {name: on_cpu(each, case.layout if each.shape == case.x else "")[0] for name, each in draw(case).items()}
    dy, options = arrays.pop("dy"), {"axes": case.axes, "activation": case.activation, "algorithm": "reference"}
    forward = dk.plan(dk.batch_norm_training, **arrays, **options)
    saved = forward(**arrays)[1]
    backward = dk.plan(dk.batch_norm_backward, dy, arrays["x"], arrays.get("scale"), saved, algorithm="reference")
    for problem in (forward.problem, backward.problem):
        numbers = {"numbers": KernelNumbers.of(problem.parameters())}
        for program in single_pass.programs(problem, card) + two_stage.programs(problem, card):
            yield replace(program, arguments=program.arguments | numbers)


if __name__ == "__main__":
    target = CARDS[sys.argv[1]]
    for name in sys.argv[2:] or CASES:
        for program in programs(CASES[name], target):
            print(name, program.kernel.__name__, flush=True)
            check_program(program, target)
