"""A unit of a step's work: some hidden units of some sequences, and their product with the recurrent weights."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.lanes import pieces
from dnnkit.backends.cpu.values import Index, Operand, Value
from dnnkit.core.arrays import CACHE_LINE
from dnnkit.ops.matmul.cpu.blocking import WIDEST, Block, Blocking
from dnnkit.ops.matmul.cpu.fetching import Region, listed
from dnnkit.ops.rnn.cpu.reserve import KEPT
from dnnkit.ops.rnn.cpu.schedule import StepRows

# The gates in each of a step's products with w_hh. Only one cell must finish a product before it can start another.
PARTS = {"relu": (1,), "tanh": (1,), "lstm": (4,), "peephole_lstm": (4,), "gru": (3,), "reset_first": (2, 1)}

_TOGETHER = 2  # sequences in a Spot


class Soon(NamedTuple):
    """What the cells will touch, to be fetched while the product runs."""

    live: Value
    lines: Callable[["Spot"], list[tuple[Value, Index]]]  # for one sequence, each with the distance to the next one's


class Unit:
    def __init__(self, b: KernelBuilder, blocking: Blocking, number: Value) -> None:
        self._b, self._blocking, self.size = b, blocking, blocking.operand.accumulator.size
        self.type = floats.sum_type(b, blocking.operand)
        width, blocks = b.argument("unit_hidden"), b.argument("blocks")
        self.first, self.first_rank = number // blocks * width, number % blocks * b.argument("unit_rows")
        self.count = b.at_most(b.argument("hidden") - self.first, width)

    def rows(self, live: Value) -> Value:
        """Those of its sequences that are among the `live` ones."""
        return self._b.clamp(live - self.first_rank, 0, self._b.argument("unit_rows"))

    def spots(self, live: Value, within: Value) -> Iterator["Spot"]:
        """A loop over those sequences."""
        b, rows = self._b, self.rows(live)
        together = min(self._blocking.rows, _TOGETHER)
        with b.loop(rows, together) as row:
            yield Spot(b, self, [self.first_rank + b.at_most(row + n, rows - 1) for n in range(together)], within)

    def multiply(
        self, part: int, sections: int, inputs: Value, pitch: Value, live: Value, panels: Value, soon: Soon, back: Value
    ) -> None:
        """Its sums become `inputs` times its columns of the panels. Going `back` meets those last used first."""
        b, blocking = self._b, self._blocking
        all_terms, segment = b.argument(f"terms{part}"), b.argument(f"segment{part}")
        panel_bytes, first_panel = b.argument(f"panel_bytes{part}"), self.first * sections // blocking.width
        count = b.at_most(
            b.argument(f"panels{part}") - first_panel, b.argument("unit_hidden") * sections // blocking.width
        )
        last, rows = (count - 1) // blocking.abreast * blocking.abreast, self.rows(live)
        with b.when(rows > 0), b.loop(count, blocking.abreast) as done, b.loop(all_terms, segment) as first_term:
            index = b.select(back, last - done, done)
            terms, start = b.at_most(all_terms - first_term, segment), panels + (first_panel + index) * panel_bytes
            panel = start + first_term * blocking.term_bytes
            following = start + b.select(back, -panel_bytes, panel_bytes)
            sums, is_first = b.scratch("sums") + index * (blocking.width * self.size), first_term.equals(0)
            is_last = first_term + terms >= all_terms
            next_panel = b.select(is_last, following, panel + terms * blocking.term_bytes)
            regions: list[Region] = []
            for line in range(0, blocking.span // sections * self.size, CACHE_LINE):
                spot = Spot(b, self, [self.first_rank], index * blocking.width // sections + line // self.size)
                regions += [Region(*each, b.select(is_last, self.rows(soon.live), 0)) for each in soon.lines(spot)]
            fetched, fetched_regions = listed(b, regions * blocking.fetches)
            block = Block(
                inputs=inputs + (self.first_rank * pitch + first_term * blocking.operand.size),
                panel=panel,
                earlier=b.select(is_first, b.scratch("zeros"), sums),
                sums=sums,
                next_panel=next_panel,
                soon=fetched,
                next_bytes=terms * blocking.term_bytes * b.argument("looks_ahead"),
                soon_regions=fetched_regions,
                rows=rows,
                terms=terms,
                panels=count - index,
                panel_bytes=panel_bytes,
                input_pitch=pitch,
                input_step=self.size,
                earlier_pitch=b.select(is_first, 0, b.argument("sum_pitch")),
                sum_pitch=b.argument("sum_pitch"),
            )
            blocking.multiply(b, block)


class Spot(NamedTuple):
    """A vector of a unit's hidden units for each of a few sequences, joined into one wide value.

    A cell is a long chain of operations, and several side by side hide each other's latency. A sequence may be among
    them twice, so a value must not be stored and then updated again.
    """

    b: KernelBuilder
    unit: Unit
    ranks: list[Value]
    within: Value  # counted from the unit's first hidden unit

    @property
    def hidden(self) -> Value:
        return self.unit.first + self.within

    def addresses(self, rows: Value, first: Index = 0, pitch: str = "pitch") -> list[Value]:
        """In the rows from `first` on. `pitch` names an argument."""
        return [rows + ((first + rank) * self.b.argument(pitch) + self.hidden * self.unit.size) for rank in self.ranks]

    def read(self, addresses: list[Value]) -> Value:
        return self.b.concatenate([self.b.load(self.unit.type, address) for address in addresses])

    def write(self, value: Operand, addresses: list[Value]) -> None:
        for part, address in zip(self.parts(value), addresses):
            self.b.store(part, address)

    def parts(self, value: Operand) -> list[Value]:
        lanes = self.unit.type.lanes
        whole = self.b.constant(self.unit.type.times(lanes * len(self.ranks)), value)
        return pieces(self.b, whole, lanes)

    def load(self, rows: Value, first: Index = 0, pitch: str = "pitch") -> Value:
        return self.read(self.addresses(rows, first, pitch))

    def store(self, value: Operand, rows: Value, first: Index = 0, pitch: str = "pitch") -> None:
        self.write(value, self.addresses(rows, first, pitch))

    def shared(self, rows: Value, row: int) -> Value:
        """One row for every sequence, such as a bias."""
        return self.read([rows + (row * self.b.argument("pitch") + self.hidden * self.unit.size)] * len(self.ranks))

    def sums(self, sections: int) -> list[Value]:
        """Of the unit's last product, a value for each section."""
        b, unit, column = self.b, self.unit, self.within // WIDEST * (sections * WIDEST) + self.within % WIDEST
        offsets = [(rank - unit.first_rank) * b.argument("sum_pitch") + column * unit.size for rank in self.ranks]
        starts = [b.scratch("sums") + offset for offset in offsets]
        return [self.read([start + section * WIDEST * unit.size for start in starts]) for section in range(sections)]

    def kept(self, cell: str, gates: Value, step: StepRows) -> list[list[Value]]:
        """The addresses of each of its values in the reserve."""
        chunks, size = (self.b.argument("hidden") + (WIDEST - 1)) // WIDEST, self.unit.size
        first = step.first * chunks + self.hidden // WIDEST * step.live
        starts = [gates + ((first + rank) * (KEPT[cell] * WIDEST) + self.hidden % WIDEST) * size for rank in self.ranks]
        return [[start + value * WIDEST * size for start in starts] for value in range(KEPT[cell])]

    def line(self, rows: Value, first: Index = 0, pitch: str = "pitch") -> tuple[Value, Index]:
        return self.addresses(rows, first, pitch)[0], self.b.argument(pitch)

    def kept_lines(self, cell: str, gates: Value, step: StepRows) -> list[tuple[Value, Index]]:
        return [(addresses[0], KEPT[cell] * WIDEST * self.unit.size) for addresses in self.kept(cell, gates, step)]


def clear_zeros(b: KernelBuilder, blocking: Blocking) -> None:
    """What the first segment of a sum is added to."""
    zeros = b.constant(floats.sum_type(b, blocking.operand), 0)
    for vector in range(blocking.abreast * blocking.vectors):
        b.store(zeros, b.scratch("zeros") + vector * blocking.target.vector_bytes)
