"""What comes before and after the integer sums of a block, all of it in registers.

The tiles multiply raw codes. With zero points a and b, and n terms, the true sum is
    sum(x * w) - a * sum(w) - b * sum(x) + n * a * b.
All but the third term is known for each channel, and starts the sums along with the bias. The third takes one more,
narrower pass, which only a call with asymmetric weights makes. Sums may wrap on the way, since the result fits.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dnnkit.backends.cpu import codes, floats
from dnnkit.backends.cpu.activation import activate
from dnnkit.backends.cpu.gemm_tile import Sums
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import F32, F64, I32, POINTER, Type, Value
from dnnkit.core.arrays import numpy_address
from dnnkit.core.dtypes import INT8, INT32, UINT8, DType
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.destination import Destination, Place
from dnnkit.ops.conv.cpu.group_tile import GroupDotTile
from dnnkit.ops.conv.cpu.layer import ARRAYS
from dnnkit.ops.conv.cpu.sweeps import Sweep
from dnnkit.ops.quantized.cpu.bounded_tile import BoundedTile
from dnnkit.ops.quantized.cpu.saturating_tile import SaturatingTile, exact_step
from dnnkit.ops.quantized.cpu.weights import IntegerWeights
from dnnkit.ops.quantized.problem import Quantization, QuantizedProblem

_PER_CHANNEL = ("w_zero_points", "sum_scales", "multipliers")
_SLACK = 64  # channels past the last, which a short block loads and drops

# The arguments that `arguments` gives. A kernel is built before their values are known.
UNBOUND = dict.fromkeys(
    (*_PER_CHANNEL, "x_zero_point", "asymmetric", "bias_room", "y_zero_point", "residual_zero_point"), 0
) | {"inverse_y_scale": 0.0, "residual_scale": 0.0}


def arguments(problem: QuantizedProblem, operand: DType, q: Quantization) -> tuple[dict[str, float], np.ndarray]:
    """With the table that they point into. Codes that the kernel moves by 128 have their zero points moved too."""
    w_zero_points = q.w_zero_points - 128 * (problem.w.dtype == UINT8)
    x_shift = {(INT8, UINT8): 128, (UINT8, INT8): -128}.get((problem.x.dtype, operand), 0)
    table = np.zeros((len(_PER_CHANNEL), problem.out_channels + _SLACK), np.int32)
    table[:, : problem.out_channels] = w_zero_points, q.sum_scales.view(np.int32), q.multipliers.view(np.int32)
    named: dict[str, float] = {name: numpy_address(row) for name, row in zip(_PER_CHANNEL, table)}
    named |= {
        name: getattr(q, name) for name in ("y_zero_point", "residual_zero_point", "inverse_y_scale", "residual_scale")
    }
    named |= {"x_zero_point": q.x_zero_point + x_shift, "asymmetric": int(w_zero_points.any())}
    return named | {"bias_room": INT32.limits[1] - q.largest_sum}, table


class IntegerEnds:
    """`result` is "sums", "rounded once" or "real", as `QuantizedProblem` tells them apart."""

    def __init__(
        self,
        b: KernelBuilder,
        blocking: Blocking,
        weights: IntegerWeights,
        destination: Destination,
        block: Value,
        outputs: int,
        result: str,
    ) -> None:
        self._b, self._blocking, self._weights, self._destination = b, blocking, weights, destination
        self._layer, self._block, self._outputs, self._result = destination.layer, block, outputs, result
        self._integers, self._floats = I32.times(blocking.lanes), F32.times(blocking.lanes)
        self._permuted = isinstance(blocking.tile, GroupDotTile)
        self._counts = blocking.lane_counts(outputs)
        self._vectors = blocking.vectors if self._permuted else len(self._counts)
        # On their way to bytes, the channels return to their order in one shuffle at the very end.
        self._stays_permuted = self._permuted and result == "rounded once" and destination.out.dtype.size == 1

        x_zero_point, terms = self._integer("x_zero_point"), self._layer.taps * self._layer.group_inputs
        w_zero_points = self._channels(b.argument("w_zero_points", POINTER), self._integers)
        column_sums = self._channels(b.array(ARRAYS.index("w")) + weights.column_sums, self._integers)
        bias, late_bias = self._bias()
        initial = [
            own + x_zero_point * (zero * terms - total) for own, zero, total in zip(bias, w_zero_points, column_sums)
        ]
        self._initial, self._w_zero_points = self._in_tile_order(initial), self._in_tile_order(w_zero_points)
        scales = self._channels(
            b.argument("multipliers" if result == "rounded once" else "sum_scales", POINTER), self._floats
        )
        self._scales, self._late_bias = (
            self._in_tile_order(v) if self._stays_permuted else v for v in (scales, late_bias)
        )
        self._has_late_bias = b.any(b.concatenate(late_bias).differs(0))
        self._asymmetric = b.argument("asymmetric") > 0
        self._y_zero_point = codes.ZeroPoint.of(b, self._integer("y_zero_point"))

    def _integer(self, name: str) -> Value:
        return self._b.broadcast(self._b.argument(name, I32), self._blocking.lanes)

    def _channels(self, start: Value, type: Type) -> list[Value]:
        first = start + self._destination.first_channel * 4
        return [self._b.load(type, first + v * 4 * type.lanes) for v in range(self._vectors)]

    def _bias(self) -> tuple[list[Value], list[Value]]:
        """The part that joins the integer sums, and the rest: a float bias, or what might make a sum overflow."""
        b, layer, first = self._b, self._layer, self._destination.first_channel
        given = [layer.load_bias(b, first + v * layer.lanes, count) for v, count in enumerate(self._counts)]
        given += [b.constant(given[0].type, 0)] * (self._vectors - len(given))
        if given[0].type.is_float:
            sum_scales = self._channels(b.argument("sum_scales", POINTER), self._floats)
            return [b.constant(self._integers, 0)] * len(given), [
                each / scale for each, scale in zip(given, sum_scales)
            ]
        early = [b.clamp(each, -self._integer("bias_room"), self._integer("bias_room")) for each in given]
        return early, [each - part for each, part in zip(given, early)]

    def _in_tile_order(self, vectors: list[Value]) -> list[Value]:
        if not self._permuted:
            return vectors
        whole = self._b.concatenate(vectors)
        return [self._b.shuffle(whole, range(v, whole.type.lanes, len(vectors))) for v in range(len(vectors))]

    def _in_order(self, whole: Value, channels: Sequence[int]) -> Value:
        """Some channels of vectors in the tile's order, which lie end to end in `whole`."""
        count, lanes = self._vectors, self._blocking.lanes
        return self._b.shuffle(whole, [channel % count * lanes + channel // count for channel in channels])

    # Before

    def start(self, segment: Value, rows: int, sweep: Sweep) -> Sums:
        b, weights, blocking = self._b, self._weights, self._blocking
        sums = [[b.variable(b.select(segment.equals(0), value, 0)) for value in self._initial] for _ in range(rows)]
        panels = b.array(ARRAYS.index("w")) + segment * (weights.block_bytes // weights.segments)
        with b.when(self._asymmetric):
            # Channels of one group have the same row offset, so one vector serves unless a lane holds several groups.
            needed = self._vectors if self._permuted and blocking.group_inputs < blocking.vectors else 1
            offsets = [[b.variable(b.constant(self._integers, 0)) for _ in range(needed)] for _ in range(rows)]
            self._add_exactly(offsets, sweep, panels + weights.ones)
            for row, offset in zip(sums, offsets):
                for v, total in enumerate(row):
                    total.set(total.get() - self._w_zero_points[v] * offset[v % needed].get())
        if weights.outlier_bits:
            self._add_exactly(sums, sweep, panels + (self._block * weights.block_bytes + weights.outliers))
        return [blocking.tile.start(b, [total.get() for total in row]) for row in sums]

    def ones(self) -> tuple[Value, Value]:
        return self._asymmetric, self._b.array(ARRAYS.index("w")) + self._weights.ones

    def completed(self, sums: list[Value], input_sums: Value) -> list[Value]:
        totals = [self._b.variable(total + initial) for total, initial in zip(sums, self._initial)]
        with self._b.when(self._asymmetric):
            for total, zero_point in zip(totals, self._w_zero_points):
                total.set(total.get() - zero_point * self._b.load(self._integers, input_sums))
        return [total.get() for total in totals]

    def _add_exactly(self, sums: Sums, sweep: Sweep, panel: Value) -> None:
        step: Callable[..., None] = self._blocking.turn
        if isinstance(self._blocking.tile, SaturatingTile):
            step = exact_step
        elif isinstance(self._blocking.tile, BoundedTile):
            step = functools.partial(self._blocking.tile.safe_step, vectors=self._blocking.vectors)
        for sources, weights in sweep(panel):
            step(self._b, sums, sources, weights)

    # After

    def finish(self, totals: list[Value], places: list[Place]) -> None:
        """All reads come before any store, because the last pixel of a box may come twice."""
        b, lanes, out = self._b, self._blocking.lanes, self._destination.out
        rows = [totals[start : start + self._vectors] for start in range(0, len(totals), self._vectors)]
        if self._permuted and not self._stays_permuted:
            wholes, starts = map(b.concatenate, rows), range(0, self._outputs, lanes)
            rows = [[self._in_order(whole, range(start, start + lanes)) for start in starts] for whole in wholes]
        if self._result != "sums":
            rows = [self._stored(self._scaled(row, place)) for row, place in zip(self._biased(rows), places)]
        for row, place in zip(rows, places):
            for v, value in enumerate(row):
                b.store(
                    b.resize(value, min(value.type.lanes, self._outputs - v * lanes)),
                    out.start + place.out + v * lanes * out.dtype.size,
                )

    def _biased(self, rows: list[list[Value]]) -> list[list[Value]]:
        b, double = self._b, F64.times(self._blocking.lanes)
        biased = [[b.variable(b.convert(total, self._floats)) for total in row] for row in rows]
        if self._layer.bias:
            with b.when(self._has_late_bias):
                for row, totals in zip(biased, rows):
                    for value, total, bias in zip(row, totals, self._late_bias):
                        if bias.type.is_float:
                            value.set(value.get() + bias)
                        else:
                            value.set(b.convert(b.convert(total, double) + b.convert(bias, double), self._floats))
        return [[total.get() for total in row] for row in biased]

    def _scaled(self, row: list[Value], place: Place) -> list[Value]:
        """In steps of the output. Nothing here may be fused, or the bits would differ from device to device."""
        b, epilogue = self._b, self._layer.epilogue
        values = [value * scale for value, scale in zip(row, self._scales)]
        if self._result == "rounded once":
            return values
        if self._destination.residual:
            values = [value + self._residual(place, v) for v, value in enumerate(values)]
        parameters = epilogue.activation_parameters(b, self._floats)
        inverse = b.real("inverse_y_scale", self._floats)
        return [activate(b, epilogue.activation, value, parameters) * inverse for value in values]

    def _residual(self, place: Place, v: int) -> Value:
        b, residual, lanes = self._b, self._destination.residual, self._blocking.lanes
        assert residual
        address = residual.start + place.residual + v * lanes * residual.dtype.size
        stored = b.resize(b.load(floats.stored_type(residual.dtype).times(self._counts[v]), address), lanes)
        if residual.dtype == INT32:
            value = b.convert(stored, F64.times(lanes)) - b.convert(
                self._integer("residual_zero_point"), F64.times(lanes)
            )
        elif residual.dtype.is_integer:
            value = codes.from_codes(b, stored, residual.dtype) - self._integer("residual_zero_point")
        else:
            value = floats.widen(b, residual.dtype, stored)
        return b.convert(value, self._floats) * b.real("residual_scale", self._floats)

    def _stored(self, scaled: list[Value]) -> list[Value]:
        """A vector for each, or for bytes one for all."""
        b, dtype, zero_point = self._b, self._destination.out.dtype, self._y_zero_point
        relu = self._result == "rounded once" and self._layer.epilogue.activation == "relu"
        if dtype.size == 1:
            return [codes.to_bytes(b, scaled, zero_point, dtype, relu=relu, interleave=self._stays_permuted)]
        if dtype == INT32:
            return [
                codes.to_codes(b, b.select(each > 0, each, 0) if relu else each, zero_point.integers, dtype)
                for each in scaled
            ]
        return [
            b.convert(each, each.type.of(F64)) if dtype.size == 8 else floats.narrow(b, dtype, each) for each in scaled
        ]
