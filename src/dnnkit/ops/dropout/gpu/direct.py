"""Dropout's candidates on a GPU. The scale, the seed and the offset travel with each launch, as addresses do."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

from dnnkit.backends.gpu import elementwise
from dnnkit.backends.gpu.card import Card, card_of
from dnnkit.backends.gpu.launch import Launch
from dnnkit.backends.gpu.table import Table
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel, Run
from dnnkit.ops.dropout.generators import xorwow_start
from dnnkit.ops.dropout.gpu import drawing, masking, xorwow
from dnnkit.ops.dropout.problem import Chances, DropoutProblem
from dnnkit.ops.gpu_candidates import Variant, prepared, seconds
from dnnkit.ops.gpu_candidates import why_not as why_not

# As the arguments of drawing.Tiling, with the best on an H100 first.
TILINGS = {"philox": ((4, 32, 0), (4, 16, 0)), "xorwow": ((1, 64, 8), (2, 64, 16))}


def candidates(problem: DropoutProblem, settings: Settings) -> list[Candidate]:
    card = card_of(problem.out.device)

    def build(variant: Variant, tiling: Any) -> OpenKernel:
        (queue,), tables = prepared(problem, settings, variant), []
        if problem.generator == "xorwow":
            tables = [xorwow.jump_table(card), xorwow.polynomial_table(card, tiling.lanes, tiling.apart)]
        return OpenKernel(functools.partial(_bind, queue, problem.generator, tables), 0)

    return [
        Candidate(variant.name, seconds(problem, variant), 0, functools.partial(build, variant, tiling))
        for variant, tiling in zip(variants(problem, card), _tilings(problem, card))
    ]


def variants(problem: DropoutProblem, card: Card) -> list[Variant]:
    def programs(tiling: Any) -> list[Any]:
        return [drawing.program(tiling) if problem.draws else masking.program(problem, card, tiling)]

    return [
        Variant(str(tiling), 1 + rank / 100, functools.partial(programs, tiling))
        for rank, tiling in enumerate(_tilings(problem, card))
    ]


def _tilings(problem: DropoutProblem, card: Card) -> Sequence[Any]:
    if problem.generator is None:
        return elementwise.TILINGS
    return [drawing.Tiling(problem, card, *each) for each in TILINGS[problem.generator]]


def _bind(queue: Launch, generator: str | None, tables: Sequence[Table], chances: Chances) -> Run:
    seeded = [chances.seed]
    if generator == "xorwow":
        state, counter = xorwow_start(chances.seed)
        seeded = [*state.tolist(), counter]
    words = [int.from_bytes(struct.pack("<d", chances.scale), "little"), chances.least_kept, chances.offset, *seeded]

    def run(arrays: Sequence[Any], addresses: list[int]) -> None:
        queue([*addresses, *words, *[table.address() for table in tables]])

    return run
