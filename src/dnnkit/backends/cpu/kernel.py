"""What every CPU kernel is given: arrays, run-time arguments, scratch memory, and a queue of tasks."""

from collections.abc import Iterator
from contextlib import contextmanager

from dnnkit.backends.cpu.builder import Builder, Module
from dnnkit.backends.cpu.values import F64, I64, POINTER, Type, Value


class KernelBuilder(Builder):
    """The function that each thread of a call runs once. `Launch` supplies what it asks for by name."""

    def __init__(self, module: Module) -> None:
        super().__init__(module, "kernel", [POINTER] * 4)
        self._arguments, self._arrays, self._scratch, self._queue = self.parameters
        self._keys: dict[str, Value] = {}  # where `when_changed` keeps each

    def array(self, position: int) -> Value:
        return self.load(POINTER, self._arrays + 8 * position)

    def word(self, position: int) -> Value:
        """A number that is given in the place of an array, since it changes from launch to launch."""
        return self.load(I64, self._arrays + 8 * position)

    def argument(self, name: str, type: Type = I64) -> Value:
        """A number that may change without a new compilation."""
        names = self.module.arguments
        if name not in names:
            names.append(name)
        return self.load(type, self._arguments + 8 * names.index(name))

    def real(self, name: str, type: Type) -> Value:
        """A floating argument, in every lane of a vector."""
        return self.broadcast(self.convert(self.argument(name, F64), type.times(0)), type.lanes)

    def scratch(self, name: str) -> Value:
        """A region of this thread's own memory. It starts on a cache line and lasts from task to task."""
        return self._scratch + self.argument(f"scratch.{name}")

    def shared(self) -> Value:
        """Memory that every thread and every stage of the call sees."""
        return self.load(POINTER, self._arrays + -8)

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        """A loop over the tasks that fall to this thread. Most follow the one before."""
        with self.repeat() as leave_if:
            task = self.call(I64, self.load(POINTER, self._queue), self._queue)
            leave_if(task < 0)
            yield task

    @contextmanager
    def when_changed(self, what: str, key: Value) -> Iterator[None]:
        """Work that fills `what`, unless this thread last filled it for the same key, which is never negative.

        Generators may emit a body twice, as for whole blocks and for the last one. Such copies share the name's key.
        """
        if what not in self._keys:
            self._keys[what] = self.stack(8)
            self._slots.append(f"store i64 -1, {self._keys[what]}")
        with self.when(key.differs(self.load(I64, self._keys[what]))):
            self.store(key, self._keys[what])
            yield
