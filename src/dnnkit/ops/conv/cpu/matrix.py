"""The matrix of patches that `gemm` multiplies, made in shared memory a round of boxes at a time.

It is [box][slab][pixel][tap][channel], with the room of a whole box for each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol, Self

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.staging import Staging

ROOM = 8 << 20  # so that the shared cache can keep it from its writing to its reading


class Product(Protocol):
    """The kernel that reads the matrix."""

    @property
    def staging(self) -> Staging | None: ...

    @property
    def slabs(self) -> int: ...

    def stage(self, b: KernelBuilder, box: Box, slab: Value, start: Value) -> None: ...


def room(settings: Settings, other_bytes: int) -> int:
    """Half of what a limit leaves is for the threads."""
    return ROOM if settings.workspace_limit is None else min(ROOM, (settings.workspace_limit - other_bytes) // 2)


@contextmanager
def boxes_of_round(b: KernelBuilder, parts: int) -> Iterator[tuple[Value, Value]]:
    """A loop over this thread's tasks, each the number of a box and one of its parts."""
    with b.tasks() as task:
        number = b.argument("round") * b.argument("round_boxes") + task // parts
        with b.when(number < b.argument("boxes")):
            yield number, task % parts


def patches(b: KernelBuilder, number: Value, slab: Value, slabs: int) -> Value:
    within = number - b.argument("round") * b.argument("round_boxes")
    return b.shared() + (b.argument("matrix") + (within * slabs + slab) * b.argument("patches_bytes"))


class Rounds(NamedTuple):
    grid: Grid
    boxes: int  # in one round
    patches_bytes: int  # of a box and a slab
    nbytes: int

    @classmethod
    def of(cls, staging: Staging, slabs: int, grid: Grid, largest: Grid, room: float) -> Self:
        """`largest` is the grid of one thread, whose workspace then serves any number."""

        def patches_bytes(grid: Grid) -> int:
            return round_up(staging.nbytes(grid.box), CACHE_LINE) + CACHE_LINE  # which the last step may reach into

        box_bytes = slabs * max(patches_bytes(grid), patches_bytes(largest))
        nbytes = box_bytes * max(int(min(largest.boxes * box_bytes, room)) // box_bytes, 1)
        boxes = even_share(max(grid.boxes, 1), nbytes // (slabs * patches_bytes(grid)))
        return cls(grid, boxes, patches_bytes(grid), nbytes)

    def around(self, work: Work, product: Product) -> Work:
        """From the work of one round's products."""
        sizes = {"boxes": self.grid.boxes, "round_boxes": self.boxes, "patches_bytes": self.patches_bytes}
        return work._replace(
            arguments={**work.arguments, **sizes, "matrix": work.shared_bytes},
            scratch={name: size for name, size in work.scratch.items() if name != "staged"},
            shared_bytes=work.shared_bytes + self.nbytes,
            before=Work(_ToMatrix(product), self.boxes * product.slabs, {}, {}),
            rounds=max(ceil_div(self.grid.boxes, self.boxes), 1),
        )


class _ToMatrix(NamedTuple):
    product: Product

    def generate(self) -> Module:
        staging, slabs = self.product.staging, self.product.slabs
        assert staging
        b = KernelBuilder(Module(staging.layer.target))
        with boxes_of_round(b, slabs) as (number, slab):
            self.product.stage(b, Box.numbered(b, number), slab, patches(b, number, slab, slabs))
        return b.module
