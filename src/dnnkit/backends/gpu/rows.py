"""Tiles for kernels that reduce rows, and the estimate of how well each serves.

A row is the columns of a matrix in nest.py. Its elements may be neighbours in memory, or lie *down* a strided axis,
where the neighbours are the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton

from dnnkit.backends.gpu import nest
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid
from dnnkit.core.integers import ceil_div
from dnnkit.core.loops import Loop
from dnnkit.core.spec import ArraySpec

_LINE_BYTES = 128
_MOST_THREADS = 1024  # in a program


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}, {self.warps} warps"


@dataclass(frozen=True)
class Rows:
    specs: Sequence[ArraySpec]
    across: Sequence[Loop]  # from one row to the next
    along: Sequence[Loop]  # within a row
    card: Card

    @property
    def count(self) -> int:
        return nest.count_of(self.across)

    @property
    def size(self) -> int:
        return nest.count_of(self.along)

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.specs[0].dtype.size

    @property
    def down(self) -> bool:
        across, along = (
            min((e.strides[0] or math.inf for e in n), default=math.inf) for n in (self.across, self.along)
        )
        return across < along

    def tile(self, warps: int, vectors: int, columns: int) -> Tile:
        """With so many vectors for each thread, and up to so many columns."""
        warps = min(warps, _MOST_THREADS // self.card.warp_size)
        cells = warps * self.card.warp_size * vectors * self.vector
        columns = min(triton.next_power_of_2(max(min(columns, self.size), 1)), cells)
        return Tile(cells // columns, columns, warps)

    def streaming_tile(self, warps: int, lines: float = 1) -> Tile:
        """One vector for each thread. Down a strided axis, its rows span so many cache lines."""
        rows = int(lines * _LINE_BYTES) // self.specs[0].dtype.size if self.down else 1
        whole = self.tile(warps, 1, self.size)
        cells = whole.rows * whole.columns
        return self.tile(warps, 1, max(cells // min(rows, triton.next_power_of_2(max(self.count, 1))), 1))

    def programs(self, tile: Tile) -> int:
        return ceil_div(self.count, tile.rows)

    def idleness(self, tile: Tile, parts: int = 1) -> float:
        """How many times slower the tile is for leaving multiprocessors, or cache lines, partly unused."""
        programs, multiprocessors = max(self.programs(tile), 1) * parts, self.card.multiprocessors
        waves = max(ceil_div(programs, multiprocessors) * multiprocessors / programs / 1.2, 1)
        threads = max(8 * multiprocessors / (programs * tile.warps), 1)
        width = tile.rows * self.specs[0].dtype.size if self.down and tile.rows < self.count else _LINE_BYTES
        return max(waves, threads) * (1 + max(_LINE_BYTES / width - 1, 0) / 8)

    def arguments(self, tile: Tile, grid: Grid) -> tuple[dict[str, Any], list[nest.Matrix]]:
        """The two nests by name, and a matrix for each array."""
        nests = {
            "rows": nest.nest_of(self.across, tile.rows, self.vector, grid),
            "columns": nest.nest_of(self.along, tile.columns, self.vector, grid),
        }
        return nests, [nest.matrix_of(n, spec, n, self.across, self.along, grid) for n, spec in enumerate(self.specs)]
