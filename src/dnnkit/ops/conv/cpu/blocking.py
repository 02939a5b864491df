"""Cutting the output channels into blocks, each as wide as a register tile, and the tiles that can serve a layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.gemm_tile import BroadcastTile, DotTile, Sums, Tile, most_rows
from dnnkit.backends.cpu.values import Value
from dnnkit.core.dtypes import BFLOAT16
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.ops.conv.cpu.group_tile import GroupDotTile, SpreadTile, SwapTile
from dnnkit.ops.conv.cpu.layer import Layer


class Blocking(NamedTuple):
    """A bundle is the groups that share a vector, or one wider group. A slab is the bundles that are read together."""

    tile: Tile
    vectors: int
    rows: int
    lanes: int
    groups: int
    group_inputs: int
    group_outputs: int
    bundle_groups: int = 1
    slab_vectors: int = 4  # of inputs, so that a strided walk over the pixels takes whole cache lines

    @property
    def width(self) -> int:
        """The lanes of a block."""
        return self.vectors * self.lanes

    @property
    def input_bytes(self) -> int:
        """Of the packed weights, for one input channel and tap of a block."""
        return (self.tile.outputs if isinstance(self.tile, DotTile) else self.width) * self.tile.operand.size

    @property
    def padded_inputs(self) -> int:
        """Those of a group, up to whole steps. The weights beyond them are zeros."""
        return round_up(self.group_inputs, self.tile.step_inputs)

    @property
    def bundles(self) -> int:
        return ceil_div(self.groups, self.bundle_groups)

    @property
    def bundle_inputs(self) -> int:
        return self.bundle_groups * self.group_inputs

    @property
    def bundle_blocks(self) -> int:
        return ceil_div(self.bundle_groups * self.group_outputs, self.width)

    @property
    def blocks(self) -> int:
        return self.bundles * self.bundle_blocks

    @property
    def _vector_inputs(self) -> int:
        return self.lanes * BroadcastTile(self.tile.operand).step_inputs

    @property
    def slab_bundles(self) -> int:
        return even_share(self.bundles, self.slab_vectors * self._vector_inputs // self.bundle_inputs)

    @property
    def slab_inputs(self) -> int:
        return min(self.slab_bundles * self.bundle_inputs, self.groups * self.group_inputs)

    @property
    def slab_blocks(self) -> int:
        return self.slab_bundles * self.bundle_blocks

    @property
    def slabs(self) -> int:
        return ceil_div(self.bundles, self.slab_bundles)

    @property
    def reads_past_inputs(self) -> bool:
        """Whether a step can reach past the last input channel."""
        if isinstance(self.tile, SpreadTile | SwapTile | GroupDotTile):
            return self.bundle_inputs != self._vector_inputs or self.groups % self.bundle_groups > 0
        return self.padded_inputs > self.group_inputs

    @property
    def name(self) -> str:
        kind = type(self.tile).__name__.removesuffix("Tile").lower()
        return f"{self.rows}x{self.width}" + (f" {kind}" if kind != "broadcast" else "")

    @property
    def turn_inputs(self) -> int:
        """The input channels in one turn of the innermost loop. A small tile takes several steps in it."""
        steps, sums = self.padded_inputs // self.tile.step_inputs, self.rows * self.vectors
        most = 1 if sums > 16 or not isinstance(self.tile, BroadcastTile) else 2 if sums > 12 else 4
        return self.tile.step_inputs * max(n for n in range(1, most + 1) if steps % n == 0)

    def turn(self, b: Builder, sums: Sums, inputs: Sequence[Value], weights: Value) -> None:
        for input in range(0, self.turn_inputs, self.tile.step_inputs):
            moved = [address + input * self.tile.operand.size for address in inputs]
            self.tile.step(b, sums, moved, weights + input * self.input_bytes, self.vectors)

    def first_output(self, block: Value) -> Value:
        bundle_outputs = self.bundle_groups * self.group_outputs
        return block // self.bundle_blocks * bundle_outputs + block % self.bundle_blocks * self.width

    def input_in_slab(self, block: Value) -> Value:
        return block % self.slab_blocks // self.bundle_blocks * self.bundle_inputs

    def outputs(self, b: Builder, block: Value) -> Iterator[int]:
        """The block's output channels. The body is emitted once more if some blocks have fewer."""
        if self.bundle_groups > 1:
            return b.piece_length(block, self.groups * self.group_outputs, self.bundle_groups * self.group_outputs)
        return b.piece_length(block % self.bundle_blocks, self.group_outputs, self.width)

    def lane_counts(self, outputs: int) -> list[int]:
        """How many of those each vector holds."""
        return [min(self.lanes, outputs - start) for start in range(0, outputs, self.lanes)]


def blockings(layer: Layer, *, transformed: bool) -> Iterator[Blocking]:
    """`transformed` is for Winograd, whose sums run over a single tap and whose operands are never bfloat16."""
    target, lanes, inputs, outputs = layer.target, layer.lanes, layer.group_inputs, layer.group_outputs
    shape, wide = (lanes, layer.groups, inputs, outputs), layer.dtype.accumulator
    taps = 1 if transformed else layer.taps

    def divides(step: int) -> bool:
        return not transformed and inputs > step // 2 and (inputs % step == 0 or layer.groups == 1)

    operand = BFLOAT16 if target.bfloat16_dot and divides(2) else wide
    needed = ceil_div(outputs, lanes)
    for vectors in sorted({min(needed, each) for each in ((2, 3, 4) if target.registers > 16 else (2,))}):
        yield Blocking(BroadcastTile(operand), vectors, most_rows(target, vectors), *shape)

    if outputs <= min(lanes // 2, target.registers // 4) and divides(lanes):
        yield Blocking(DotTile(wide, lanes, outputs), 1, max(most_rows(target, outputs), 2), *shape)

    sharing = layer.groups_in_a_vector
    if layer.groups > 1 and inputs == outputs and lanes % inputs == 0:
        choices = [copies for copies in (1, 2, 4) if copies <= min(inputs, target.registers // 8)]
        copies = min(choices, key=lambda copies: taps * (inputs // copies - 1) + 2 * (copies - 1))
        yield Blocking(SwapTile(wide, inputs, copies), 1, most_rows(target, copies), *shape, sharing)
    elif sharing > 1:
        yield Blocking(SpreadTile(wide, inputs, outputs), 1, min(8, target.registers // 2 - 2), *shape, sharing)
