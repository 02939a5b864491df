"""From GPU programs to the candidates that the dispatcher chooses among, for primitives that are bound by memory."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from dnnkit.backends.gpu import cost, elementwise, launch
from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.program import Program
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel, Problem


class Variant(NamedTuple):
    name: str
    slowdown: float  # its estimated time, over that of moving the problem's bytes once
    programs: Callable[[], Sequence[Program]]  # launched in order
    workspace_bytes: int = 0  # in the slot after the problem's own


def tilings(
    programs: Callable[[Any, Card, elementwise.Tiling], Sequence[Program]], problem: Problem, card: Card
) -> list[Variant]:
    """The variants of a single pass over the elements."""
    return [
        Variant(str(tiling), 1 + rank / 100, functools.partial(programs, problem, card, tiling))
        for rank, tiling in enumerate(elementwise.TILINGS)
    ]


def why_not(problem: Problem, settings: Settings) -> str | None:
    """That of any algorithm that takes every problem, so that only the card can be a reason."""
    return card_of(problem.out.device).why_not()


def seconds(problem: Problem, variant: Variant) -> float:
    return cost.pass_seconds(card_of(problem.out.device), problem.bytes_moved) * variant.slowdown


def prepared(problem: Problem, settings: Settings, variant: Variant) -> list[launch.Launch]:
    card, call = card_of(problem.out.device), problem.command_line()
    return [launch.prepare(program, card, call=call, debug=settings.debug) for program in variant.programs()]


def candidates(
    variants: Callable[[Any, Card], Iterable[Variant]], problem: Problem, settings: Settings
) -> list[Candidate]:
    return [_candidate(problem, settings, each) for each in variants(problem, card_of(problem.out.device))]


def _candidate(problem: Problem, settings: Settings, variant: Variant) -> Candidate:
    size = variant.workspace_bytes

    def build() -> Kernel:
        launches = prepared(problem, settings, variant)

        def run(arrays: Sequence[Any], addresses: list[int]) -> None:
            if size:
                workspace = torch.empty(size, dtype=torch.uint8, device=arrays[0].device)
                addresses = [*addresses, workspace.data_ptr()]
            for queue in launches:
                queue(addresses)

        return Kernel(run, size)

    return Candidate(variant.name, seconds(problem, variant), size, build)
