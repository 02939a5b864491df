"""A tile variant of a GPU kernel, and how it is offered to the dispatcher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dnnkit.backends.gpu import cost, launch
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.core.arrays import allocator, unpacked
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, channels_last_order
from dnnkit.dispatch.algorithm import Candidate, Kernel
from dnnkit.ops.conv.gpu.layer import W
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True, slots=True)
class Variant:
    name: str
    seconds: float
    program: Callable[[], Program]


def reading_weights_in_place(variant: Variant, problem: ConvProblem, card: Card, settings: Settings) -> Candidate:
    def build() -> Kernel:
        queue = launch.prepare(variant.program(), card, call=problem.command_line(), debug=settings.debug)

        def run(arrays: Sequence[Any], addresses: list[int]) -> None:
            queue(addresses)

        def run_packed(arrays: Sequence[Any], addresses: list[int]) -> None:
            addresses[W] = unpacked(arrays[W]).data_ptr()
            queue(addresses)

        return Kernel(run_packed if problem.w.packed else run, 0)

    return Candidate(variant.name, variant.seconds, 0, build)


def with_channels_last_weights(problem: ConvProblem) -> ConvProblem:
    w = problem.w
    return replace(problem, w=ArraySpec.dense(w.shape, channels_last_order(len(w.shape)), w.dtype, w.device))


def copying_weights(variant: Variant, problem: ConvProblem, card: Card, settings: Settings) -> Candidate:
    """For a variant of `with_channels_last_weights(problem)`. Each call copies the weights into its workspace."""
    w = problem.w

    def build() -> Kernel:
        queue = launch.prepare(variant.program(), card, call=problem.command_line(), debug=settings.debug)

        def run(arrays: Sequence[Any], addresses: list[int]) -> None:
            copy = allocator(arrays[W], w, channels_last_order(len(w.shape)))()
            try:
                copy.copy_(arrays[W])
            except RuntimeError as error:
                raise launch.fault(error, problem.command_line()) from None
            addresses[W] = copy.data_ptr()
            queue(addresses)

        return Kernel(run, w.nbytes)

    return Candidate(f"{variant.name} copied weights", variant.seconds + cost.copy_seconds(card, w), w.nbytes, build)
