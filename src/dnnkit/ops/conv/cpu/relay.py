"""A data gradient in two steps, a few images at a time: one into workspace, and a pass from there to the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_within
from dnnkit.backends.cpu.memory import borrow, give_back
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.conv.cpu.layer import ARRAYS
from dnnkit.ops.conv.gradient_problems import DataGradientProblem, plain_epilogue
from dnnkit.ops.conv.problem import ConvProblem

_ROOM = 8 << 20  # for the images of one round, unless one alone is larger


class Relay(NamedTuple):
    problem: DataGradientProblem  # of one round
    first: DataGradientProblem  # whose result is the workspace
    rounds: int

    @classmethod
    def of(cls, problem: DataGradientProblem, settings: Settings, first: Callable[[ConvProblem], ConvProblem]) -> Self:
        """`first` gives the forward problem of the first step, from that of some images."""

        def of_images(count: int) -> ConvProblem:
            x, out = (replace(spec, shape=(count, *spec.shape[1:])) for spec in (problem.out, problem.dy))
            return replace(problem.forward, x=x, out=out)

        room = _ROOM if settings.workspace_limit is None else min(_ROOM, settings.workspace_limit // 2)
        batch = problem.forward.batch
        most = min(room // first(of_images(1)).x.nbytes, batch)
        forward = of_images(next((count for count in range(most, 1, -1) if batch % count == 0), 1))
        step = DataGradientProblem(forward=first(forward), epilogue=plain_epilogue(problem.out.dtype))
        return cls(replace(problem, forward=forward), step, batch // forward.batch)

    @property
    def nbytes(self) -> int:
        return self.first.out.nbytes

    @property
    def second(self) -> ConvProblem:
        """The arrays of the second step, to which the workspace is x, with the geometry of the whole."""
        own = self.problem
        return replace(own.forward, x=self.first.out, bias=own.bias, out=own.out, epilogue=own.epilogue)

    def left_by(self, settings: Settings) -> Settings:
        """For the first step."""
        limit = settings.workspace_limit
        return settings if limit is None else replace(settings, workspace_limit=max(limit - self.nbytes, 0))

    def joined(self, candidate: Candidate, work: Work, cycles: float, settings: Settings) -> Candidate:
        """From one for the first step, and the work of the second."""
        dy_stride, out_stride = (spec.strides[0] * spec.shape[0] for spec in (self.problem.dy, self.problem.out))

        def build() -> Kernel:
            first: Kernel = candidate.build()
            threads = threads_within(settings, cycles, self.nbytes, work.scratch_bytes)
            second = Launch(work, len(ARRAYS), threads, settings)

            def run(arrays: Sequence[Any], at: list[int]) -> None:
                between = borrow(self.nbytes)
                for index in range(self.rounds):
                    first.run(arrays, [at[0] + index * dy_stride, at[1], 0, 0, between.address])
                    scratch = borrow(second.scratch_bytes)
                    second.run(scratch.address, between.address, 0, at[2], 0, at[-1] + index * out_stride)
                    give_back(scratch)
                give_back(between)

            return Kernel(run, self.nbytes + max(first.workspace_bytes, second.scratch_bytes))

        least = self.nbytes + max(candidate.workspace_bytes, work.scratch_bytes)
        return Candidate(candidate.variant, self.rounds * (candidate.seconds + cycles / CLOCK), least, build)
