"""Threads that go through the phases of one kernel together, each phase the same number of units of work.

A thread has a seat, with a stretch of the units that is the same in every phase, so their weights stay in its cache. It
takes from other stretches only after a wait. Nobody waits for a thread that has not begun a unit, so one that is late,
busy or missing delays nobody, as with the scheduler's tasks.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from dnnkit.backends.cpu import code
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.scheduler import SPINS
from dnnkit.backends.cpu.values import I32, POINTER, Value

SEAT_BYTES = 256  # of counters, which start at 0: the units claimed from its stretch, and the units that it finished

_FINISHED = SEAT_BYTES // 2
_PATIENCE = 40  # pauses


def team_arguments(seats: int, units: int) -> dict[str, float]:
    return {"seats": seats, "units": units, "give_way": ctypes.cast(code.libc.sched_yield, ctypes.c_void_p).value or 0}


class Team:
    def __init__(self, b: KernelBuilder, counters: Value, seat: Value) -> None:
        self._b, self._counters, self._seat = b, counters, seat
        self._phases, self._finished, self._patience = b.variable(0), b.variable(0), b.variable(_PATIENCE)

    @contextmanager
    def phase(self, backwards: Value) -> Iterator[Value]:
        """A loop over the units that fall to this thread. It ends when every thread's are done."""
        b, seats, units = self._b, self._b.argument("seats"), self._b.argument("units")
        owner, waited, patience = b.variable(self._seat), b.variable(0), self._patience.get()
        self._patience.set(_PATIENCE)
        with b.repeat() as leave_if:
            first, claims = owner.get() * units // seats, self._counters + owner.get() * SEAT_BYTES
            count, ticket = (owner.get() + 1) * units // seats - first, b.atomic_load(claims)
            taken = ticket - self._phases.get() * count
            for any_left in b.either(taken < count):
                if any_left:
                    with b.when(b.atomic_replace(claims, ticket, ticket + 1)):
                        yield first + b.select(backwards, count - 1 - taken, taken)
                        self._finished.set(self._finished.get() + 1)
                        b.atomic_store(self._finished.get(), self._counters + (self._seat * SEAT_BYTES + _FINISHED))
                        self._patience.set(b.select(owner.get().equals(self._seat), _PATIENCE, 0))
                else:
                    leave_if(self._all_finished() >= (self._phases.get() + 1) * units)
                    b.pause()
                    waited.set(waited.get() + 1)
                    owner.set(b.select(waited.get() > patience, (owner.get() + 1) % seats, owner.get()))
                    with b.when(waited.get() > SPINS):  # The other thread may be waiting for this very core.
                        b.call(I32, b.argument("give_way", POINTER))
        self._phases.set(self._phases.get() + 1)

    def _all_finished(self) -> Value:
        b, total = self._b, self._b.variable(0)
        with b.loop(b.argument("seats")) as seat:
            total.set(total.get() + b.atomic_load(self._counters + (seat * SEAT_BYTES + _FINISHED)))
        return total.get()
