"""Integer weights in the order in which tiles read them, followed by what the zero points need.

The blocks of output channels are [block][segment][outer tap][step][lane][input]. Then comes a block of ones, whose
sums are the row offsets; then the outliers' blocks, if they are split off; then each output channel's sum of weights.
For a bounded tile, the limits of each chunk of the blocks come last.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from dnnkit.core.arrays import to_numpy
from dnnkit.core.integers import round_up
from dnnkit.core.settings import Settings
from dnnkit.ops.conv.cpu.binding import Packer
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.group_tile import GroupDotTile
from dnnkit.ops.quantized.cpu import bounded_tile
from dnnkit.ops.quantized.cpu.bounded_tile import BoundedTile


class IntegerWeights(NamedTuple):
    """Packing only moves bytes, so NumPy does it. uint8 weights become int8 on the way, lower by 128."""

    blocking: Blocking
    outer_taps: int
    segments: int
    segment: int
    outlier_bits: int | None

    @property
    def block_bytes(self) -> int:
        return self.segments * self.outer_taps * self.segment * self.blocking.input_bytes

    @property
    def ones(self) -> int:
        """Where that part starts, as for the next two."""
        return self.blocking.blocks * self.block_bytes

    @property
    def outliers(self) -> int:
        return self.ones + self.block_bytes

    @property
    def column_sums(self) -> int:
        return self.outliers + (self.ones if self.outlier_bits else 0)

    @property
    def limits(self) -> int:
        return self.column_sums + 4 * (self.blocking.groups * self.blocking.group_outputs + self.blocking.width)

    @property
    def nbytes(self) -> int:
        chunks = self.ones // (bounded_tile.CHUNK * self.blocking.width)
        return self.limits + isinstance(self.blocking.tile, BoundedTile) * chunks * bounded_tile.MEASURE_BYTES

    @property
    def scratch_bytes(self) -> int:
        return 0

    @property
    def cycles(self) -> float:
        return 3.0 * self.nbytes

    def packer(self, arguments: dict[str, float], threads: int, settings: Settings) -> Packer:
        return Packer(self._pack, 0)

    def _pack(self, w: Any, address: int, packed: int, scratch: int) -> None:
        codes = np.moveaxis(to_numpy(w), 1, -1)
        signed = codes if codes.dtype == np.int8 else (codes ^ 128).view(np.int8)
        matrix = self._by_tap(signed)
        memory = np.asarray((ctypes.c_int8 * self.nbytes).from_address(packed))
        memory[self.column_sums :].view(np.int32)[: len(matrix)] = signed.sum(tuple(range(1, signed.ndim)), np.int32)
        ones = self._by_tap(np.ones((self.blocking.width, *signed.shape[1:]), np.int8))
        self._arrange(ones, memory[self.ones : self.outliers])
        if self.outlier_bits:
            fits = np.isin(matrix >> self.outlier_bits - 1, (0, -1))
            self._arrange(self._in_blocks(matrix * ~fits), memory[self.outliers : self.column_sums])
            matrix = matrix * fits
        self._arrange(self._in_blocks(matrix), memory[: self.ones])
        if isinstance(self.blocking.tile, BoundedTile):
            quads = bounded_tile.CHUNK // bounded_tile.QUAD
            chunks = memory[: self.ones].reshape(-1, quads, bounded_tile.QUAD * self.blocking.width)
            memory[self.limits :].view(np.int16)[:] = bounded_tile.limits(chunks).ravel()

    def _by_tap(self, signed: np.ndarray) -> np.ndarray:
        return signed.reshape(len(signed), self.outer_taps, -1)

    def _in_blocks(self, matrix: np.ndarray) -> np.ndarray:
        """With zeros for the output channels that a block lacks."""
        blocking, outputs = self.blocking, self.blocking.bundle_groups * self.blocking.group_outputs
        bundles = _padded(matrix, 0, blocking.bundles * outputs).reshape(blocking.bundles, outputs, *matrix.shape[1:])
        return _padded(bundles, 1, round_up(outputs, blocking.width)).reshape(-1, *matrix.shape[1:])

    def _arrange(self, matrix: np.ndarray, target: np.ndarray) -> None:
        """From [output, outer tap, input], in whole blocks."""
        tile, width = self.blocking.tile, self.blocking.width
        if isinstance(tile, GroupDotTile):
            per_lane, group = self.blocking.vectors, self.blocking.group_inputs
            swap, v, lane, part = np.ix_(
                range(tile.swaps), range(per_lane), range(self.blocking.lanes), range(per_lane)
            )
            output, input = per_lane * lane + v, per_lane * (lane ^ swap) + part
            by_tap = matrix.reshape(-1, width, self.outer_taps, group).swapaxes(1, 2)
            arranged = by_tap[:, :, output, input % group] * (output // group == input // group)
        else:
            per_lane = min(tile.step_inputs, 4)
            shape = -1, width, self.outer_taps, self.segments, self.segment // per_lane, per_lane
            arranged = _padded(matrix, 2, self.segments * self.segment).reshape(shape).transpose(0, 3, 2, 4, 1, 5)
        target.view(f"i{tile.operand.size}").reshape(arranged.shape)[...] = arranged


def _padded(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    missing = [(0, size - length if each == axis else 0) for each, length in enumerate(array.shape)]
    return np.pad(array, missing) if size > array.shape[axis] else array
