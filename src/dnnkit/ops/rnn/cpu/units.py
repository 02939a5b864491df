"""A unit of a step's work: some hidden units of some sequences, and their product with the recurrent weights."""

from collections.abc import Iterator
from typing import NamedTuple

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Index, Operand, Value
from dnnkit.ops.matmul.cpu.blocking import WIDEST, Block, Blocking
from dnnkit.ops.rnn.cpu.reserve import KEPT
from dnnkit.ops.rnn.cpu.schedule import StepRows

# The gates in each of a step's products with w_hh. Only one cell must finish a product before it can start another.
PARTS = {"relu": (1,), "tanh": (1,), "lstm": (4,), "peephole_lstm": (4,), "gru": (3,), "reset_first": (2, 1)}


class Soon(NamedTuple):
    """What the gates will read of each row, from the first hidden unit on."""

    start: Value
    pitch: Index
    step: Index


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
        with self._b.loop(self.rows(live)) as row:
            yield Spot(self._b, self, self.first_rank + row, within)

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
            panel, following = (
                start + first_term * blocking.term_bytes,
                start + b.select(back, -panel_bytes, panel_bytes),
            )
            sums, is_first = b.scratch("sums") + index * (blocking.width * self.size), first_term.equals(0)
            hidden = self.first + index * blocking.width // sections
            block = Block(
                inputs=inputs + (self.first_rank * pitch + first_term * blocking.operand.size),
                panel=panel,
                earlier=b.select(is_first, b.scratch("zeros"), sums),
                sums=sums,
                next_panel=b.select(first_term + terms < all_terms, panel + terms * blocking.term_bytes, following),
                soon=soon.start + (self.first_rank * soon.pitch + hidden * self.size),
                rows=rows,
                terms=terms,
                panels=count - index,
                panel_bytes=panel_bytes,
                input_pitch=pitch,
                input_step=self.size,
                earlier_pitch=b.select(is_first, 0, b.argument("sum_pitch")),
                sum_pitch=b.argument("sum_pitch"),
                soon_pitch=soon.pitch,
                soon_step=soon.step,
            )
            blocking.multiply(b, block)


class Spot(NamedTuple):
    """A vector of a unit's hidden units, of one sequence."""

    b: KernelBuilder
    unit: Unit
    rank: Value
    within: Value  # counted from the unit's first hidden unit

    def address(self, rows: Value, row: Value | int | None = None, pitch: str = "pitch") -> Value:
        """In its sequence's row, unless another is given. `pitch` names an argument."""
        start = rows + (self.rank if row is None else row) * self.b.argument(pitch)
        return start + (self.unit.first + self.within) * self.unit.size

    def load(self, rows: Value, row: Value | int | None = None, pitch: str = "pitch") -> Value:
        return self.b.load(self.unit.type, self.address(rows, row, pitch))

    def store(self, value: Operand, rows: Value, row: Value | int | None = None, pitch: str = "pitch") -> None:
        self.b.store(self.b.constant(self.unit.type, value), self.address(rows, row, pitch))

    def sums(self, sections: int) -> list[Value]:
        """Of the unit's last product, a vector for each section."""
        b, unit, column = self.b, self.unit, self.within // WIDEST * (sections * WIDEST) + self.within % WIDEST
        start = b.scratch("sums") + ((self.rank - unit.first_rank) * b.argument("sum_pitch") + column * unit.size)
        return [b.load(unit.type, start + section * WIDEST * unit.size) for section in range(sections)]

    def kept(self, cell: str, gates: Value, step: StepRows) -> list[Value]:
        """The addresses of its values in the reserve."""
        hidden, chunks = self.unit.first + self.within, (self.b.argument("hidden") + (WIDEST - 1)) // WIDEST
        place = step.first * chunks + hidden // WIDEST * step.live + self.rank
        start = gates + (place * (KEPT[cell] * WIDEST) + hidden % WIDEST) * self.unit.size
        return [start + value * WIDEST * self.unit.size for value in range(KEPT[cell])]


def clear_zeros(b: KernelBuilder, blocking: Blocking) -> None:
    """What the first segment of a sum is added to."""
    zeros = b.constant(floats.sum_type(b, blocking.operand), 0)
    for vector in range(blocking.abreast * blocking.vectors):
        b.store(zeros, b.scratch("zeros") + vector * blocking.target.vector_bytes)
