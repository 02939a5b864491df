"""The launches that make up one call, and the workspace between them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dnnkit.backends.gpu import launch
from dnnkit.backends.gpu.card import card_of
from dnnkit.backends.gpu.program import Program
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel, Run
from dnnkit.ops.batch_norm.gpu.layer import KernelNumbers
from dnnkit.ops.batch_norm.problem import BatchNormProblem, Numbers

_ALIGNMENT = 256


def as_candidate(
    problem: BatchNormProblem,
    settings: Settings,
    variant: str,
    seconds: float,
    programs: Callable[[], list[Program]],
    partial_bytes: int = 0,
) -> Candidate:
    """The programs lack only their `numbers`. Any partial sums take the slot after the problem's own."""
    card = card_of(problem.x.device)
    offsets = problem.temporary_offsets(_ALIGNMENT)
    size = offsets[-1] + partial_bytes

    def bind(needed: list[Program], numbers: Numbers) -> Run:
        prepare = functools.partial(launch.prepare, card=card, call=problem.command_line(), debug=settings.debug)
        given = {"numbers": KernelNumbers.of(numbers)}
        launches = [prepare(replace(program, arguments=program.arguments | given)) for program in needed]

        def run(arrays: Sequence[Any], addresses: list[int]) -> None:
            if size:
                workspace = torch.empty(size, dtype=torch.uint8, device=arrays[0].device)
                start = workspace.data_ptr()
                addresses = [*addresses, *[start + offset for offset in offsets]]
            for queue in launches:
                queue(addresses)

        return run

    def build() -> OpenKernel:
        return OpenKernel(functools.partial(bind, programs()), size)

    return Candidate(variant, seconds, size, build)
