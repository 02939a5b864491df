"""Offering a schedule to the dispatcher, and queueing its launches for each block and each step."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dnnkit.backends.gpu import launch
from dnnkit.backends.gpu.card import card_of
from dnnkit.backends.gpu.grid import grid_for
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.steps import SCRATCH
from dnnkit.backends.gpu.table import Table
from dnnkit.backends.gpu.views import reaches
from dnnkit.core.arrays import unpacked
from dnnkit.core.integers import ceil_div, even_share
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel, Run
from dnnkit.ops.conv.gpu.variant import Variant
from dnnkit.ops.dropout.problem import Chances, DropoutProblem
from dnnkit.ops.rnn.gpu import timeline
from dnnkit.ops.rnn.gpu.backward import backward
from dnnkit.ops.rnn.gpu.forward import Method, Schedule, forward
from dnnkit.ops.rnn.gpu.slots import END, FIRST, STEP, Call
from dnnkit.ops.rnn.problem import Numbers, RnnBackwardProblem, RnnProblem

BLOCK_BYTES = 64 << 20  # of the input's projection in inference, unless a single step needs more
_MOST_PLANES = 7  # in a table
_MOST_ORDERS = 16  # sets of lengths that a plan keeps on the card

AnyProblem = RnnProblem | RnnBackwardProblem
Places = list[tuple[int, int]]  # the slot and the offset of each of a launch's arrays
Queue = Callable[[list[int], list[Any]], None]  # takes the address in each slot, and the numbers


def network_of(asked: AnyProblem) -> RnnProblem:
    return asked.forward if isinstance(asked, RnnBackwardProblem) else asked


def as_candidate(asked: AnyProblem, settings: Settings, name: str, method: Method) -> Candidate:
    call, schedule = _scheduled(asked, settings, method)
    blocks = ceil_div(call.problem.steps, call.block) if call.block else 1
    seconds = blocks * sum(part.seconds for stage in schedule.stages for part in stage)

    def build() -> OpenKernel:
        return OpenKernel(_Runner(call, schedule, asked).bind, schedule.scratch_bytes)

    return Candidate(name, seconds, schedule.scratch_bytes, build)


def _scheduled(asked: AnyProblem, settings: Settings, method: Method) -> tuple[Call, Schedule]:
    """With the longest blocks that the workspace allows."""
    problem, card = network_of(asked), card_of(asked.out.device)
    row = problem.directions * problem.hidden
    step_bytes = max(problem.batch, 1) * (row * problem.gates + problem.inputs(0)) * problem.dtype.accumulator.size
    most = problem.steps if problem.training else BLOCK_BYTES // step_bytes
    block = problem.steps and even_share(problem.steps, most)

    backward_operands = (asked.dy, asked.dh, asked.dc, asked.dx) if isinstance(asked, RnnBackwardProblem) else ()
    operands = problem.x, problem.y, problem.h0, problem.c0, *backward_operands, *itertools.chain(*problem.passes)
    tables = (problem.steps + 2) * (problem.batch + 64) * max(_MOST_PLANES * row, problem.inputs(0))
    grid = grid_for(card, [tables, *reaches(*(each and each.spec for each in operands))])
    while True:
        call = Call(problem, card, settings, grid, block)
        schedule = backward(asked, call, method) if isinstance(asked, RnnBackwardProblem) else forward(call, method)
        limit = settings.workspace_limit
        if problem.training or block <= 1 or limit is None or schedule.scratch_bytes <= limit:
            return call, schedule
        block = ceil_div(block, 2)


class _Lengths(NamedTuple):
    order: Table | None
    longest: int
    first_row: Callable[[int], int]  # of a time


class _Runner:
    def __init__(self, call: Call, schedule: Schedule, asked: AnyProblem) -> None:
        self._call, self._scratch_bytes = call, schedule.scratch_bytes
        self._reporting: dict[str, Any] = {"call": asked.command_line(), "debug": call.settings.debug}
        self._extra_steps = isinstance(asked, RnnBackwardProblem)
        self._stages = [self._queues(stage) for stage in schedule.stages]
        self._last = self._queues(schedule.last)
        self._packed = [each.slot for weights in call.problem.passes for each in weights if each and each.spec.packed]
        self._lengths = functools.lru_cache(maxsize=_MOST_ORDERS)(functools.partial(_arranged, call))

    def _queues(self, parts: Iterable[Variant]) -> list[Queue]:
        found: list[Queue] = []
        for part in parts:
            steps = part.steps()
            programs = [step.work for step in steps if isinstance(step.work, Program)]
            places = [[(each.slot, each.offset) if each else (0, 0) for each in step.arrays] for step in steps]
            if programs and "step" in programs[0].arguments:
                rounds = launch.prepare_rounds(programs, self._call.card, STEP, **self._reporting)
                found.append(functools.partial(_queue_each_step, rounds, places, self._extra_steps))
            else:
                launches = [launch.prepare(program, self._call.card, **self._reporting) for program in programs]
                found += [functools.partial(_queue_once, *each) for each in zip(launches, places)]
        return found

    def bind(self, checked: Numbers) -> Run:
        block = max(self._call.block, 1)
        order, longest, first_row = self._lengths(None if checked.lengths is None else checked.lengths.tobytes())
        dropout = _as_words(DropoutProblem.parameters(p=checked.dropout, seed=checked.seed))

        def numbers_of(first: int, end: int) -> list[Any]:
            """As slots.py lists them."""
            rows = first_row(end) - first_row(first), first_row(longest - first) - first_row(longest - end)
            return [order.address() if order else 0, *dropout, longest, first, end, *rows, first]

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            scratch = arrays[0].new_empty(self._scratch_bytes, dtype=torch.uint8)
            addresses = [*at, 0, 0]
            addresses[SCRATCH] = scratch.data_ptr()
            for slot in self._packed:
                addresses[slot] = unpacked(arrays[slot]).data_ptr()
            for stage in self._stages:
                for first in range(0, longest or 1, block):
                    queue_all(stage, addresses, first, min(first + block, longest))
            if self._last:
                queue_all(self._last, addresses, 0, longest)

        def queue_all(queues: list[Queue], addresses: list[int], first: int, end: int) -> None:
            numbers = numbers_of(first, end)
            for queue in queues:
                queue(addresses, numbers)

        return run


def _arranged(call: Call, given: bytes | None) -> _Lengths:
    if not given:
        return _Lengths(None, call.problem.steps, call.problem.batch.__mul__)
    lengths = np.frombuffer(given, np.int64)
    rows = timeline.first_rows(lengths)
    return _Lengths(Table(timeline.order_of(lengths, rows), call.card), len(rows) - 1, rows.item)


def _as_words(chances: Chances) -> tuple[int, int, int]:
    return chances.seed, chances.least_kept, int(np.float64(chances.scale).view(np.int64))


def _queue_once(queue: launch.Launch, places: Places, addresses: list[int], numbers: list[Any]) -> None:
    queue([addresses[slot] + offset for slot, offset in places] + numbers)


def _queue_each_step(
    rounds: launch.Rounds, every: list[Places], extra: int, addresses: list[int], numbers: list[Any]
) -> None:
    own = [[addresses[slot] + offset for slot, offset in places] + numbers for places in every]
    rounds(own, numbers[END] + extra - numbers[FIRST])
