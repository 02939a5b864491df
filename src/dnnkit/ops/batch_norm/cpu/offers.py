"""Batch norm on a CPU as the dispatcher sees it: its passes, as one kernel or as a stage for each."""

from collections.abc import Sequence
from typing import Any

from dnnkit.backends.cpu import memory
from dnnkit.backends.cpu.launch import CLOCK, Launch, Work, threads_within
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel, Run
from dnnkit.ops.batch_norm.cpu.elements import COEFFICIENTS
from dnnkit.ops.batch_norm.cpu.kernel import FINISHES, Passes
from dnnkit.ops.batch_norm.cpu.layer import Layer, Tiling, layer_arguments
from dnnkit.ops.batch_norm.cpu.reductions import PARTIALS
from dnnkit.ops.batch_norm.problem import BatchNormProblem, Numbers

_STREAMED_BYTES = 12_000_000  # a call that moves this much leaves little of its result in any cache
_STREAMED_RUN = 4096  # bytes; shorter runs gain only if they are whole lines


def passes_of(problem: BatchNormProblem) -> tuple[str, ...]:
    of_step = {
        "statistics": ("moments",) * problem.measures + ("finish_statistics",),
        "sums": ("gradient_sums", "finish_sums"),
    }
    return tuple(name for step in problem.steps for name in of_step.get(step, (step,)))


def offer(problem: BatchNormProblem, settings: Settings, tiling: Tiling, cycles: float, *, single: bool) -> Candidate:
    """With `single`, one kernel makes every pass. Otherwise each pass is a stage of its own."""
    layer, passes, arguments = Layer.of(problem), passes_of(problem), layer_arguments(problem, tiling)
    reduces = problem.measures or "sums" in problem.steps
    partials = 8 * len(PARTIALS) * tiling.pitch * tiling.parts * reduces  # of one block
    scratch = {"coefficients": len(COEFFICIENTS) * tiling.pitch * layer.arithmetic.size, "partials": partials * single}
    shared_partials = 0 if single else partials * tiling.blocks
    *temporaries, shared = (shared_partials + offset for offset in problem.temporary_offsets(CACHE_LINE))
    run_bytes = problem.walk.columns.size * problem.out.dtype.size
    streams = problem.bytes_moved >= _STREAMED_BYTES and (run_bytes % CACHE_LINE == 0 or run_bytes > _STREAMED_RUN)
    arguments |= {"partials": partials, "streams": int(streams)}
    arguments |= {"own_share": 1 / max(problem.count, 1), "share": 0.0, **Numbers(0.0, 0, 0.0, 0.0)._asdict()}

    work = None
    for stage in [passes] if single else [(name,) for name in passes]:
        tasks = tiling.blocks * (1 if single or stage[0] in FINISHES else tiling.parts)
        if tasks:  # An empty batch leaves only the finishes.
            work = Work(Passes(layer, stage, single), tasks, arguments, scratch, shared, work)
    if work is None:
        return Candidate("empty", 0, 0, lambda: OpenKernel(lambda numbers: lambda arrays, at: None, 0))

    def build() -> OpenKernel:
        threads = threads_within(settings, cycles, shared, work.scratch_bytes)
        prepared = Launch(work, len(problem.slots), threads, settings)
        size, borrow, give_back = prepared.scratch_bytes, memory.borrow, memory.give_back

        def bind(numbers: Numbers) -> Run:
            launch = prepared.changed(numbers._asdict() | {"share": 1 / max(numbers.population, 1)})

            def run(arrays: Sequence[Any], at: list[int]) -> None:
                block = borrow(size)
                launch.run(block.address, *at, *[block.address + offset for offset in temporaries])
                give_back(block)

            return run

        return OpenKernel(bind, size)

    variant = f"{'across' if layer.across else 'along'} {tiling.block}"
    return Candidate(variant, cycles / CLOCK, shared + work.scratch_bytes, build)
