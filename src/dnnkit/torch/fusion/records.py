"""What `explain` hears of a run. Outside one, all of this does nothing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_NOTHING = nullcontext()


class Record(NamedTuple):
    module: str
    operations: tuple[str, ...]  # several, if they were fused
    runs_on: str  # "dnnkit" or "PyTorch"
    reason: str = ""  # why it stays with PyTorch


@dataclass
class Log:
    names: dict[int, str]  # of the modules, by their ids
    records: list[Record] = field(default_factory=list)
    module: str = ""
    is_transparent: bool = False  # whether that module's code runs on Values
    hushed: bool = False  # within a call that has its record


log: ContextVar[Log | None] = ContextVar("dnnkit.torch.log", default=None)


def present_module() -> str:
    return current.module if (current := log.get()) else ""


def ours(steps: Sequence[Any]) -> AbstractContextManager[None]:
    if (current := log.get()) is None:
        return _NOTHING
    return _recording(current, Record(steps[0].where, tuple(step.name for step in steps), "dnnkit"))


def declined(name: str, reason: str) -> AbstractContextManager[None]:
    current = log.get()
    return _recording(current, Record(current.module, (name,), "PyTorch", reason)) if current else _NOTHING


def hushed() -> AbstractContextManager[None]:
    current = log.get()
    return _recording(current, None) if current else _NOTHING


def within(module: Any, *, is_transparent: bool) -> AbstractContextManager[None]:
    current = log.get()
    return _within(current, current.names.get(id(module), current.module), is_transparent) if current else _NOTHING


@contextmanager
def _recording(current: Log, record: Record | None) -> Iterator[None]:
    before, current.hushed = current.hushed, True
    try:
        yield
    finally:
        current.hushed = before
    current.records += [record] if record else []


@contextmanager
def _within(current: Log, *state: Any) -> Iterator[None]:
    before = current.module, current.is_transparent
    current.module, current.is_transparent = state
    try:
        yield
    finally:
        current.module, current.is_transparent = before
