"""The arithmetic on each element, and the passes that store y or dx. Memory bounds their speed.

A task first folds its channels' statistics and parameters into a few coefficients:

    y  = (x - center) * gain + offset
    dx = (g - base - (x - center) * inv_std * tilt) * gain, where g is dy times the activation's slope

The mean is subtracted first, because x * gain - mean * gain would cancel when the mean is large.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from dnnkit.backends.cpu.activation import activate, slope
from dnnkit.backends.cpu.runs import Span, spans
from dnnkit.backends.cpu.values import I64, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.ops.batch_norm.cpu.block import Block, Part, Row, Table

AHEAD = 2048  # the bytes by which prefetches lead
COEFFICIENTS = ("center", "inv_std", "gain", "offset", "base", "tilt")

Coefficients = Callable[[str], Value]  # by name, for the lanes of one vector


class Elements:
    """Building one emits the code that fills the block's coefficients."""

    def __init__(self, block: Block, *, with_sums: bool) -> None:
        b = self.b = block.b
        self.block, self.layer = block, block.layer
        self._parameters = self.layer.epilogue.activation_parameters(b, block.vector)
        if "mask" in block.operands:
            self._low, self._high, self._leak = (b.real(f"window.{n}", block.vector) for n in ("low", "high", "leak"))
        self._table = Table(b, b.scratch("coefficients"), block.vector, block.pitch, COEFFICIENTS)
        with b.when_changed("coefficients", 2 * block.number + int(with_sums)):
            self._fill(with_sums)

    def _fill(self, with_sums: bool) -> None:
        b, block = self.b, self.block
        for span in block.channel_spans():
            center, low, inv_std = statistics_of(block, span)
            gain = inv_std * block.load("scale", span, 1)
            values = {
                "center": center,
                "inv_std": inv_std,
                "gain": gain,
                "offset": block.load("shift", span) - low * gain,
            }
            if with_sums:
                share = b.real("share", block.wide)
                tilt = block.load("dscale", span) * share
                values |= {"tilt": tilt, "base": block.load("dshift", span) * share - low * inv_std * tilt}
            for name, value in values.items():
                self._table.store(name, span.first, value)

    def of_channels(self, span: Span) -> Coefficients:
        return {name: self._table.load(name, span.first) for name in COEFFICIENTS}.__getitem__

    def of_channel(self, channel: Value) -> Coefficients:
        return {name: self._table.spread(name, channel) for name in COEFFICIENTS}.__getitem__

    def centred(self, row: Row, span: Span, coefficients: Coefficients) -> Value:
        return row.runs["x"].load(self.b, span) - coefficients("center")

    def gradient(self, row: Row, span: Span, coefficients: Coefficients, centred: Value) -> Value:
        """dy, taken back through the activation."""
        b, dy, name = self.b, row.runs["dy"].load(self.b, span), self.layer.epilogue.activation
        if row.bits:
            return b.select(row.bits.load(b, span), dy, dy * self._leak if name == "leaky_relu" else 0)
        if self.layer.recomputes:
            return dy * slope(b, name, self._total(row, span, coefficients, centred), self._parameters)
        return dy

    def forward(self, part: Part) -> None:
        b, name = self.b, self.layer.epilogue.activation

        def results(row: Row, span: Span, coefficients: Coefficients) -> list[Value]:
            total = self._total(row, span, coefficients, self.centred(row, span, coefficients))
            if row.bits:
                above = total > self._low
                row.bits.store(b, span, above & ~(total >= self._high) if "clip" in name else above)
            return [activate(b, name, total, self._parameters)]

        self._store(part, ["y"], results)

    def backward(self, part: Part) -> None:
        def results(row: Row, span: Span, coefficients: Coefficients) -> list[Value]:
            centred = self.centred(row, span, coefficients)
            gradient = rest = self.gradient(row, span, coefficients, centred)
            if not self.layer.constant:
                normalized = centred * coefficients("inv_std")
                rest = self.b.fma(-normalized, coefficients("tilt"), rest - coefficients("base"))
            return [rest * coefficients("gain"), gradient]

        self._store(part, [role for role in ("dx", "dresidual") if role in self.layer.operands], results)

    def _total(self, row: Row, span: Span, coefficients: Coefficients, centred: Value) -> Value:
        total = self.b.fma(centred, coefficients("gain"), coefficients("offset"))
        return total + row.runs["residual"].load(self.b, span) if "residual" in row.runs else total

    def _store(
        self, part: Part, outputs: Sequence[str], results: Callable[[Row, Span, Coefficients], list[Value]]
    ) -> None:
        """Large results go past the caches, which saves reading their lines first. They go a whole line at a time."""
        b, block, across = self.b, self.block, self.layer.across
        length, may_stream = block.channels if across else part.length, b.argument("streams").differs(0)
        with b.loop(part.rows) as number, b.loop(1 if across else block.channels) as channel:
            row, spread = block.row(part, number, channel), None if across else self.of_channel(channel)
            starts = functools.reduce(operator.or_, (b.reinterpret(row.runs[role].start, I64) for role in outputs))
            dense = all(block.operands[role].dense for role in outputs)
            for streams in b.either(may_stream & (starts & CACHE_LINE - 1).equals(0)) if dense else [False]:
                singly = ([span] for span in spans(b, length, self.layer.lanes))
                for line in block.lines(length) if streams else singly:
                    for role in row.runs if streams else ():
                        if role not in outputs:
                            b.prefetch(row.runs[role].at(line[0].first) + AHEAD)
                    values = [results(row, span, spread or self.of_channels(span)) for span in line]
                    for role, of_role in zip(outputs, zip(*values)):
                        for span, value in zip(line, of_role):
                            row.runs[role].store(b, span, value, streams=streams)


def statistics_of(block: Block, span: Span) -> tuple[Value, Value, Value]:
    """In float64: the mean as the arithmetic can hold it, the rest of the mean, and the inverse deviation."""
    mean = block.load("mean", span)
    center = block.rounded(mean)
    if "inv_std" in block.operands:
        inv_std = block.load("inv_std", span)
    else:
        inv_std = inverse_deviation(block, block.load("variance", span))
    return center, mean - center + block.load("mean_low", span), inv_std


def inverse_deviation(block: Block, variance: Value) -> Value:
    return 1 / block.b.math("sqrt", variance + block.b.real("eps", block.wide))
