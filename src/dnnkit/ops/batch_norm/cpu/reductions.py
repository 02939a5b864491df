"""The passes that sum over a channel, for the statistics and for the parameters' gradients. Memory bounds their speed.

Both sum some u, and its product with some v, over each part. The parts' sums are then added in order, in float64.
For the statistics u and v are x less the part's first value, in float64, so neither a large mean nor a wide range
spoils them.
"""

from collections.abc import Callable

from dnnkit.backends.cpu.builder import Builder, Variable
from dnnkit.backends.cpu.lanes import folded
from dnnkit.backends.cpu.runs import Span, spans
from dnnkit.backends.cpu.values import Type, Value
from dnnkit.ops.batch_norm.cpu.block import Block, Part, Row, Table
from dnnkit.ops.batch_norm.cpu.elements import AHEAD, Coefficients, Elements, inverse_deviation, statistics_of

_SUMS = ("sum", "product")
PARTIALS = (*_SUMS, "pivot")
_STRIP = 8  # rows that are summed in registers

Terms = Callable[[Row, Span], tuple[Value, Value]]
TermsOf = Callable[[Span | Value], Terms]  # takes some channels, or one


class Reductions:
    def __init__(self, block: Block, partials: Value) -> None:
        """`partials` has room for a table for each of the block's parts."""
        self.b, self.block, self._partials = block.b, block, partials

    def moments(self, part: Part) -> None:
        b, block, table = self.b, self.block, self._table(part)

        def load(row: Row, span: Span) -> Value:
            return b.convert(row.runs["x"].load(b, span), block.wide)

        def terms(where: Span | Value) -> Terms:
            pivot = table.load("pivot", where.first) if isinstance(where, Span) else table.spread("pivot", where)

            def deviations(row: Row, span: Span) -> tuple[Value, Value]:
                deviation = load(row, span) - pivot
                return deviation, deviation

            return deviations

        first = block.row(part, 0).runs["x"]
        if not block.layer.across:
            first = first._replace(stride=block.channel_stride("x"))
        for span in block.channel_spans():
            table.store("pivot", span.first, first.load(b, span))
        self._reduce(part, block.wide, terms, ["x"])

    def gradient_sums(self, part: Part, elements: Elements) -> None:
        def terms(where: Span | Value) -> Terms:
            coefficients: Coefficients = (
                elements.of_channels(where) if isinstance(where, Span) else elements.of_channel(where)
            )

            def gradient_and_normalized(row: Row, span: Span) -> tuple[Value, Value]:
                centred = elements.centred(row, span, coefficients)
                return elements.gradient(row, span, coefficients, centred), centred * coefficients("inv_std")

            return gradient_and_normalized

        self._reduce(part, self.block.vector, terms, ["x", "dy"])

    def finish_statistics(self) -> None:
        """Stores them, from the parts' moments or from those that were given."""
        b, block = self.b, self.block
        for span in block.channel_spans():
            if block.layer.measures:
                near, rest, variance = self._merged_moments(span)
            else:
                near, rest = block.load("given_mean", span), b.constant(block.wide, 0)
                variance = block.load("given_variance", span)
            mean = block.rounded(near + rest)
            block.store("mean", span, mean)
            block.store("mean_low", span, near - mean + rest)
            block.store("variance", span, variance)
            block.store("inv_std", span, inverse_deviation(block, variance))
            with b.when(b.argument("population") > 0):
                momentum, unbiased = b.real("momentum", block.wide), variance * b.real("correction", block.wide)
                for role, new in (("running_mean", near + rest), ("running_variance", unbiased)):
                    block.store(role, span, (1 - momentum) * block.load(role, span) + momentum * new)

    def finish_sums(self) -> None:
        b, block = self.b, self.block
        for span in block.channel_spans():
            total, product = (b.variable(b.constant(block.wide, 0)) for _ in range(2))
            for part in block.parts():
                total.set(total.get() + self._table(part).load("sum", span.first))
                product.set(product.get() + self._table(part).load("product", span.first))
            _, low, inv_std = statistics_of(block, span)
            block.store("dshift", span, total.get())
            block.store(
                "dscale", span, product.get() - b.select(b.argument("rows") > 0, low * inv_std * total.get(), 0)
            )

    def _merged_moments(self, span: Span) -> tuple[Value, Value, Value]:
        """The mean as the sum of the first part's pivot and the rest, and the variance."""
        b, block = self.b, self.block
        near, rest, squares = (b.variable(b.constant(block.wide, 0)) for _ in range(3))
        with b.when(b.argument("rows") > 0):
            near.set(self._table(block.part(b.index(0))).load("pivot", span.first))

        def moments(part: Part) -> tuple[Value, ...]:
            count = b.broadcast(b.convert(part.rows * part.length, block.wide.times(0)), span.lanes)
            total, product, pivot = (self._table(part).load(name, span.first) for name in PARTIALS)
            return count, total, product, pivot - near.get()

        for part in block.parts():
            count, total, _, pivot = moments(part)
            rest.set(rest.get() + b.fma(count, pivot, total))
        rest.set(rest.get() * b.real("own_share", block.wide))
        for part in block.parts():
            count, total, product, pivot = moments(part)
            distance = rest.get() - pivot
            squares.set(squares.get() + b.fma(b.fma(count, distance, -2 * total), distance, product))
        return near.get(), rest.get(), b.at_least(squares.get() * b.real("own_share", block.wide), 0)

    def _table(self, part: Part) -> Table:
        start = self._partials + part.number * self.block.pitch * (8 * len(PARTIALS))
        return Table(self.b, start, self.block.wide, self.block.pitch, PARTIALS)

    def _reduce(self, part: Part, type: Type, terms: TermsOf, read: list[str]) -> None:
        """Short stretches are summed in `type`. The arrays that `terms` will `read` are fetched ahead."""
        b, block, table = self.b, self.block, self._table(part)
        with b.loop(block.channels, block.layer.lanes) as first:
            for name in _SUMS:
                table.store(name, first, b.constant(block.wide, 0))
        (self._across if block.layer.across else self._along)(part, table, type, terms, read)

    def _across(self, part: Part, table: Table, type: Type, terms: TermsOf, read: list[str]) -> None:
        b, block = self.b, self.block
        with b.loop(part.rows, _STRIP) as top:
            ahead = block.row(part, top + _STRIP)
            for line in block.lines(block.channels):
                each = [(span, terms(span), [b.variable(b.constant(type, 0)) for _ in _SUMS]) for span in line]
                with b.loop(b.at_most(part.rows - top, _STRIP)) as number:
                    row = block.row(part, top + number)
                    place = line[0].first * _STRIP + number * (len(line) * line[0].lanes)
                    for role in read:  # The next strip, in the order of memory if its rows lie end to end.
                        b.prefetch(ahead.runs[role].at(place) + AHEAD)
                    for span, of_span, sums in each:
                        _add(b, sums, *of_span(row, span))
                for span, _, sums in each:
                    for name, total in zip(_SUMS, sums):
                        table.store(name, span.first, table.load(name, span.first) + b.convert(total.get(), block.wide))

    def _along(self, part: Part, table: Table, type: Type, terms: TermsOf, read: list[str]) -> None:
        b, block = self.b, self.block
        with b.loop(block.channels) as channel:
            of_channel, totals = terms(channel), [b.variable(b.constant(block.wide, 0)) for _ in _SUMS]
            with b.loop(part.rows) as number:
                row, sums = block.row(part, number, channel), [b.variable(b.constant(type, 0)) for _ in _SUMS]
                for span in spans(b, part.length, block.layer.lanes):
                    for role in read:
                        b.prefetch(row.runs[role].at(span.first) + AHEAD)
                    _add(b, sums, *(span.zeroed(b, term) for term in of_channel(row, span)))
                for total, stretch in zip(totals, sums):
                    total.set(total.get() + b.convert(stretch.get(), block.wide))
            for name, total in zip(_SUMS, totals):
                table.store(name, channel, b.lane(folded(b, total.get(), Value.__add__, block.wide.lanes), 0))


def _add(b: Builder, sums: list[Variable], u: Value, v: Value) -> None:
    sums[0].set(sums[0].get() + u)
    sums[1].set(b.fma(u, v, sums[1].get()))
