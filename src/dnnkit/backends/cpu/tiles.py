"""Cutting nested loops over several strided arrays into tiles, one a task. Sizes and strides arrive at run time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Index, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.loops import Loop

MOST_ON_STACK = 64 << 10  # bytes


class Level(NamedTuple):
    """A loop, and how many of its steps a tile takes. From one task to the next, the first level moves."""

    loop: Loop
    block: int = 1

    @property
    def blocks(self) -> int:
        return ceil_div(self.loop.size, self.block)


def padded(levels: Sequence[Level], least: int) -> list[Level]:
    """With levels of one step, up to `least` or an even number more: a batch of one needs no kernel of its own."""
    still = Level(Loop(1, (0,) * len(levels[0].loop.strides)))
    return [*levels, *[still] * (least + round_up(max(len(levels) - least, 0), 2) - len(levels))]


def filling(loops: Sequence[Loop], steps: int) -> list[Level]:
    """Levels whose tile has about so many steps in all, and takes the first loops as whole as it can."""
    levels = []
    for loop in loops:
        levels.append(Level(loop, even_share(loop.size, steps)))
        steps //= levels[-1].block
    return levels


def task_count(levels: Sequence[Level]) -> int:
    return math.prod(level.blocks for level in levels)


def arguments(levels: Sequence[Level], name: str = "level") -> dict[str, int]:
    found: dict[str, int] = {}
    for depth, level in enumerate(levels):
        values = {"size": level.loop.size, "block": level.block, "blocks": level.blocks}
        found |= {f"{name}{depth}.{key}": value for key, value in (*values.items(), *enumerate(level.loop.strides))}
    return found


class Grid:
    """A kernel's view of the levels."""

    def __init__(self, b: KernelBuilder, levels: int, arrays: int, name: str = "level") -> None:
        def each(key: object) -> list[Value]:
            return [b.argument(f"{name}{depth}.{key}") for depth in range(levels)]

        self._b, self.sizes, self.block, self.blocks = b, each("size"), each("block"), each("blocks")
        self.strides = [each(place) for place in range(arrays)]  # by array, then by level

    def tile(self, task: Value) -> tuple[list[Value], list[Value]]:
        """Its first step and its number of steps, on each level."""
        starts = []
        for block, blocks in zip(self.block, self.blocks):
            starts.append(task % blocks * block)
            task //= blocks
        return starts, [self._b.at_most(size - at, block) for size, at, block in zip(self.sizes, starts, self.block)]

    def offset(self, place: int, steps: Sequence[Index], first_level: int = 0) -> Value:
        """In that array, of so many steps on each level from `first_level` on."""
        strides = self.strides[place][first_level:]
        return sum((stride * step for stride, step in zip(strides, steps)), self._b.index(0))


def room(b: KernelBuilder, name: str) -> Value:
    """A region of scratch memory, for work that has gone through `with_room`. Call it before the loop over tasks."""
    on_stack = b.argument(f"stack.{name}")
    return b.select(on_stack > 0, b.stack(on_stack), b.scratch(name))


def with_room(work: Work) -> Work:
    """Small regions move to the threads' stacks, so that they need no workspace."""
    small = work.scratch_bytes <= MOST_ON_STACK
    sizes = {f"stack.{name}": round_up(size, CACHE_LINE) * small for name, size in work.scratch.items()}
    scratch = dict.fromkeys(work.scratch, 0) if small else work.scratch
    return work._replace(arguments={**work.arguments, **sizes}, scratch=scratch)
