"""AMX's instructions in plain vector code, so that its kernels run on any processor. A row of sums is one vector."""

from contextlib import contextmanager

from dnnkit.backends.cpu import amx
from dnnkit.backends.cpu.values import F32, I8, I16, I32

REGISTER_BYTES = amx.ROWS * amx.ROW_BYTES


class EmulatedUnit(amx.Unit):
    @contextmanager
    def configured(self):
        assert all(0 < rows <= amx.ROWS and 0 < size <= amx.ROW_BYTES and size % 4 == 0 for rows, size in self.shapes)
        self.b.registers = self.b.stack(len(self.shapes) * REGISTER_BYTES)
        yield

    def _row(self, register, row):
        return self.b.registers + (register * REGISTER_BYTES + row * amx.ROW_BYTES)

    def _rows(self, register):
        rows, size = self.shapes[register]
        with self.b.loop(rows) as row:
            yield row, self._row(register, row), I8.times(size)

    def clear(self, register):
        for _, address, type in self._rows(register):
            self.b.store(self.b.constant(type, 0), address)

    def load(self, register, start, stride, *, once=False):
        for row, address, type in self._rows(register):
            self.b.store(self.b.load(type, start + row * stride), address)

    def store(self, register, start, stride):
        for row, address, type in self._rows(register):
            self.b.store(self.b.load(type, address), start + row * stride)

    def multiply(self, sums, inputs, weights):
        b, (rows, size), depth = self.b, self.shapes[sums], self.shapes[weights].rows
        assert self.shapes[inputs] == (rows, 4 * depth)
        assert self.shapes[weights].row_bytes == size
        words = I32.times(size // 4)
        type, element = (words, I8) if self.operand.is_integer else (words.of(F32), I16)
        count = 32 // element.bits

        def part(vector, index, signed):
            narrow = b.convert(vector >> index * element.bits, words.of(element))
            wide = b.convert(narrow, words, signed=signed)
            return wide if type == words else b.reinterpret(wide << 16, type)

        for row, k in b.nest([rows, depth]):
            x = b.broadcast(b.load(I32, self._row(inputs, row) + 4 * k), words.lanes)
            w, total = b.load(words, self._row(weights, k)), b.load(type, self._row(sums, row))
            for index in range(count):
                total += part(x, index, signed=False) * part(w, index, signed=True)
            b.store(total, self._row(sums, row))
