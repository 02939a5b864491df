"""im2col and col2im as the dispatcher sees them. Neither needs workspace."""

import numpy as np

from dnnkit.backends.gpu import cost, launch
from dnnkit.backends.gpu.card import card_of
from dnnkit.backends.gpu.program import Program
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel, OpenKernel, Run
from dnnkit.ops.gpu_candidates import why_not as why_not
from dnnkit.ops.im2col.gpu import expand, gather
from dnnkit.ops.im2col.gpu.layer import layer_arguments
from dnnkit.ops.im2col.problem import Col2imProblem, Im2colProblem


def candidates(problem: Im2colProblem | Col2imProblem, settings: Settings) -> list[Candidate]:
    card = card_of(problem.out.device)
    arguments, expands = layer_arguments(problem, card), isinstance(problem, Im2colProblem)
    variant, program = expand.program(problem, arguments) if expands else gather.program(problem, arguments)

    def prepare(program: Program) -> Run:
        queue = launch.prepare(program, card, call=problem.command_line(), debug=settings.debug)
        return lambda arrays, addresses: queue(addresses)

    def with_pad_value(pad_value: np.ndarray) -> Run:
        return prepare(expand.program(problem, arguments, int(pad_value.view(f"i{pad_value.itemsize}")))[1])

    def build() -> Kernel | OpenKernel:
        return OpenKernel(with_pad_value, 0) if expands else Kernel(prepare(program), 0)

    return [Candidate(variant, cost.copy_seconds(card, problem.columns), 0, build)]
