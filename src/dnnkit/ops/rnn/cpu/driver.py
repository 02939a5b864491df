"""What the two directions' lists of launches share: the workspace, threads, states, and the time loops."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from dnnkit.backends.cpu.launch import Launch, Work, threads_within
from dnnkit.backends.cpu.memory import borrow, give_back
from dnnkit.core.forking import import_module
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import OpenKernel, Run
from dnnkit.ops.matmul.cpu.blocking import Blocking
from dnnkit.ops.rnn.cpu.areas import Area, Room, row_pitch
from dnnkit.ops.rnn.cpu.moving import mover
from dnnkit.ops.rnn.cpu.schedule import Schedule
from dnnkit.ops.rnn.cpu.team import SEAT_BYTES
from dnnkit.ops.rnn.cpu.time_loop import TimeLoop
from dnnkit.ops.rnn.problem import Numbers, Operand, RnnProblem

Chore = Callable[[list[int], Schedule], None]  # takes the call's addresses

_SHARED_STEP = 3  # A step is worth sharing at a third of the size that a launch is, since the threads are awake.


class Job(Protocol):
    @property
    def cycles(self) -> float: ...

    def work(self, threads: int) -> Work: ...


class Call:
    """What one run of a driver works on. The workspace's address follows those of the arrays."""

    __slots__ = ("arrays", "at", "numbers", "schedule", "scratch")

    def __init__(
        self, arrays: Sequence[Any], at: list[int], scratch: int, numbers: Numbers, schedule: Schedule
    ) -> None:
        self.arrays, self.at, self.scratch, self.numbers, self.schedule = arrays, at, scratch, numbers, schedule


class Driver(ABC):
    """Making one lays out the workspace and counts the cost. Only `build` compiles."""

    def __init__(self, problem: RnnProblem, blocking: Blocking, settings: Settings, *, backward: bool) -> None:
        self.problem, self.blocking, self.settings = problem, blocking, settings
        self.sums, self.room = problem.dtype.accumulator, Room()
        self.pitch = row_pitch(problem.hidden, self.sums)
        self.h, self.c = (self.room.take(len(problem.passes) * problem.batch, self.pitch) for _ in range(2))
        self.loops = [TimeLoop(problem, number, blocking, backward) for number in range(len(problem.passes))]
        self.jobs: list[tuple[Job, int]] = [(loop, 1) for loop in self.loops]  # each with how often it runs
        self._scratch_bytes, self._seats = 0, 1

    @property
    def cycles(self) -> float:
        return sum(job.cycles * times for job, times in self.jobs)

    @property
    def least_bytes(self) -> int:
        return self.room.nbytes + SEAT_BYTES + max(job.work(1).scratch_bytes for job, _ in self.jobs)

    def build(self) -> OpenKernel:
        problem = self.problem
        self._everyone = Schedule.full(len(problem.passes), max(problem.batch, 4))  # a bias has up to 4 gates
        self._full = Schedule.full(problem.steps, problem.batch)
        self.dropper = None
        if problem.drops:
            self.dropper = import_module("dnnkit.ops.rnn.cpu.dropping").Dropper(problem, self.settings)
        self._compile()
        self._scratch_offset = self.room.nbytes + self._seats * SEAT_BYTES
        return OpenKernel(self._bind, self._scratch_offset + self._scratch_bytes)

    @abstractmethod
    def _compile(self) -> None: ...

    @abstractmethod
    def _run(self, call: Call) -> None: ...

    def _bind(self, numbers: Numbers) -> Run:
        schedule = self._full if numbers.lengths is None else Schedule(self.problem.steps, numbers.lengths)

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            workspace = borrow(self._scratch_offset + self._scratch_bytes)
            base = workspace.address
            self._run(Call(arrays, [*at, base], base + self._scratch_offset, numbers, schedule))
            give_back(workspace)

        return run

    # Launches

    def launch(self, job: Any) -> Callable[..., None]:
        """Of a matrix product."""
        return self._counted(job.launch(self._threads(job.cycles), self.settings))

    def loop_launch(self, loop: TimeLoop, words: int, arguments: dict[str, int]) -> Callable[..., None]:
        """It takes a Call, and then all the kernel's words but the team's counters and the lengths."""
        work = loop.work(self._threads(min(loop.cycles, _SHARED_STEP * loop.step_cycles)))
        work = self.blocking.linked(work._replace(arguments={**work.arguments, **arguments}))
        run, size = self._counted(Launch(work, words, work.tasks, self.settings)), work.tasks * SEAT_BYTES
        self._seats, offset = max(self._seats, work.tasks), self.room.nbytes

        def launch(call: Call, *rest: int) -> None:
            counters = call.at[-1] + offset
            ctypes.memset(counters, 0, size)
            run(call.scratch, counters, call.schedule.lengths, *rest)

        return launch

    def _threads(self, cycles: float) -> int:
        return threads_within(self.settings, cycles, self.room.nbytes, self.least_bytes - self.room.nbytes)

    def _counted(self, launch: Launch) -> Callable[..., None]:
        self._scratch_bytes = max(self._scratch_bytes, launch.scratch_bytes)
        return launch.run

    # Chores

    def move_states(self, h: Operand | None, c: Operand | None, *, outwards: bool = False) -> list[Chore]:
        """Or their gradients. On the way in, an absent one is zeros."""
        states = [(h, self.h), (c, self.c)] if self.problem.cell == "lstm" else [(h, self.h)]
        return [self._move_state(operand, area, outwards) for operand, area in states]

    def _move_state(self, operand: Operand | None, area: Area, outwards: bool) -> Chore:
        passes, everyone = len(self.problem.passes), self._everyone
        if operand is None:
            return _clearing(area, passes * self.problem.batch)
        move, slot = mover(operand.spec, area.pitch, self.settings, outwards=outwards), operand.slot
        return lambda at, schedule: move(0, at[slot], area.at(at), schedule.order, everyone.lengths, 0, passes)

    def load_gates(self, operand: Operand | None, gates: int, area: Area) -> Chore:
        """A bias or the peepholes, into a row for each gate."""
        if operand is None:
            return _clearing(area, gates)
        spec, hidden, everyone, slot = operand.spec, self.problem.hidden, self._everyone, operand.slot
        strides = spec.strides if len(spec.shape) == 2 else (hidden * spec.strides[0], spec.strides[0])
        spec = replace(spec, shape=(1, gates, hidden), strides=(0, *strides))
        move = mover(spec, area.pitch, self.settings, outwards=False)
        return lambda at, schedule: move(0, at[slot], area.at(at), everyone.order, everyone.lengths, 0, 1)


def _clearing(area: Area, rows: int) -> Chore:
    def clear(at: list[int], schedule: Schedule) -> None:
        ctypes.memset(area.at(at), 0, rows * area.pitch)

    return clear
