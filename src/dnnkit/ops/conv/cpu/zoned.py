"""The tiled kernel for windows that lie largely in the padding, as under a wide dilation or on a tiny image.

No box crosses from one zone into another, so its tiles pass over the taps inside the image alone, and read them in
place. The multipliers bound the speed, or in small zones the reading of the weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dnnkit.backends.cpu.gemm_tile import Lookahead, Stream, tile_count
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.ops.conv.cpu import costs
from dnnkit.ops.conv.cpu.blocking import blockings
from dnnkit.ops.conv.cpu.boxes import Box, Grid
from dnnkit.ops.conv.cpu.destination import Destination
from dnnkit.ops.conv.cpu.layer import ARRAYS, Layer, output_cells
from dnnkit.ops.conv.cpu.phases import PhaseTaps
from dnnkit.ops.conv.cpu.tiled import Tiled, grid_of, unfolding
from dnnkit.ops.conv.cpu.zones import Zone, numbered_box, taps_inside, zoned_work, zones_of
from dnnkit.ops.conv.problem import ConvProblem


@dataclass(frozen=True, kw_only=True)
class Zoned(Tiled):
    padded: tuple[bool, ...]  # for each axis. The others have all their taps.
    most_taps: int  # of any zone

    @property
    def _taps_in_a_sum(self) -> int:
        return self.most_taps

    def _box(self, b: KernelBuilder, number: Value) -> Box:
        return numbered_box(b, number)

    def _phases(self, b: KernelBuilder, box: Box, whole: Destination) -> Iterator[tuple[Destination, list[PhaseTaps]]]:
        yield whole, self._taps_inside(b, box)

    def _taps_inside(self, b: KernelBuilder, box: Box) -> list[PhaseTaps]:
        return [
            taps_inside(b, self.layer, box, axis) if padded else PhaseTaps(taps, 0, 0)
            for axis, (taps, padded) in enumerate(zip(self.layer.window, self.padded))
        ]

    def _lookahead(self, b: KernelBuilder, box: Box, panel: Value) -> Lookahead:
        """The next panel of weights, from the first tap that is used to the last."""
        first, last, count = b.index(0), b.index(0), b.index(1)
        for size, taps in zip(self.layer.window, self._taps_inside(b, box)):
            first, last = first * size + taps.first, last * size + (taps.first + taps.length - 1)
            count *= taps.length
        tap_bytes, following = self.panel_bytes // self.outer_taps, (panel + 1) % (self.blocking.blocks * self.segments)
        start = b.array(ARRAYS.index("w")) + (following * self.panel_bytes + first * tap_bytes)
        streams = [Stream(start + offset, b.at_least(last + 1 - first, 0) * tap_bytes) for offset in (0, CACHE_LINE)]
        turns = tile_count(b.index(box.pixels), self.blocking.rows) * count * (self.segment // self.turn_inputs)
        return Lookahead(b, (streams[0], streams[1]), b.at_least(turns * self._fetches, 1))

    # Planning

    @property
    def variant(self) -> str:
        return f"{super().variant} zoned"

    @property
    def large_box_bytes(self) -> int:
        """Taps that lie far apart share no inputs, so those overflow the core's cache anyway."""
        return 2 * self.layer.target.cache_bytes

    def _grids(self, problem: ConvProblem, zones: list[Zone], threads: int) -> list[Grid]:
        """Each zone is cut for its share of the threads."""
        products = max(sum(zone.pixels * zone.taps for zone in zones), 1)
        shares = (math.ceil(threads * zone.pixels * zone.taps / products) for zone in zones)
        return [grid_of(self, zone.size, output_cells(problem), share) for zone, share in zip(zones, shares)]

    def work(self, problem: ConvProblem, threads: int) -> Work:
        zones = zones_of(problem)
        grids = self._grids(problem, zones, threads)
        works = [Work(self, grid.boxes * self.blocking.blocks, {}, self._scratch(problem, grid)) for grid in grids]
        return zoned_work(zones, grids, works)

    def cycles(self, problem: ConvProblem) -> float:
        zones = zones_of(problem)
        return costs.WORTH_A_KERNEL + sum(
            self._box_cycles(grid, zone.taps / self.layer.taps) * zone.pixels / grid.pixels
            for zone, grid in zip(zones, self._grids(problem, zones, 1))
        )


def kernels(problem: ConvProblem, layer: Layer, *, patches: bool) -> Iterator[Zoned]:
    padded = tuple(axis.before > 0 or axis.after > 0 for axis in problem.volume)
    for blocking in blockings(layer, transformed=False):
        unfolded = unfolding(layer._replace(padding_mode=None), blocking, patches=patches)
        yield Zoned(layer, blocking, unfolded, padded=padded, most_taps=max(zones_of(problem)[0].taps, 1))
