"""The loops in which a register tile passes over one segment of its sum."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.ops.conv.cpu.phases import Phases, PhaseTaps

# Given the address of a panel, the loops of a register tile's sums over it. Each turn has its inputs and its weights.
Sweep = Callable[[Value], Iterator[tuple[list[Value], Value]]]


class Loop(NamedTuple):
    trips: Index
    input_stride: Index
    weight_stride: int


def over_taps(channels: Loop, axes: Sequence[tuple[Phases, PhaseTaps, Index]], weight_stride: int) -> list[Loop]:
    """Outermost first. Each axis has its stride from tap to tap. Where taps follow on in memory, their loops merge."""
    loops = [channels]
    for axis, taps, stride in reversed(axes):
        inner, loop = loops[0], Loop(taps.length, stride * axis.coarse_step, weight_stride * axis.step)
        if inner.trips == 1:
            loops[0] = loop
        elif isinstance(inner.trips, int) and loop[1:] == tuple(inner.trips * stride for stride in inner[1:]):
            loops[0] = inner._replace(trips=inner.trips * loop.trips)
        elif loop.trips != 1:
            loops.insert(0, loop)
        weight_stride *= axis.taps
    return loops


def turns(
    b: KernelBuilder, loops: Sequence[Loop], sources: list[Value], weights: Value
) -> Iterator[tuple[list[Value], Value]]:
    """Each turn's addresses of inputs and of weights. Every loop moves them all, which keeps the innermost short."""
    if not loops:
        yield sources, weights
        return
    with b.loop(loops[0].trips) as index:
        offset, weights = index * loops[0].input_stride, weights + index * loops[0].weight_stride
        yield from turns(b, loops[1:], [source + offset for source in sources], weights)
