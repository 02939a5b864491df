"""What the parsers make of a tool's text."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import CPU, Device
from dnnkit.profiler.rows import Row
from dnnkit.profiler.workload import Layer

MOST_PROBLEMS = 1_000_000

BLOCKED = "blocked layouts are not supported: an array has one stride for each dimension"
FP8 = "8-bit floating types are not supported"
INTEGER_GRADIENTS = "integer types have no gradients and no transposed convolution"


class UnknownCommand(InvalidArgument):
    """The words after a program's name are no command of it. In a log, that may be mere prose."""


@dataclass(frozen=True)
class Overrides:
    """What the options of `dnnkit replay` change in every problem."""

    device: Device = CPU
    batch_size: int | None = None
    has_peers: bool = False

    def batched(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (self.batch_size or shape[0], *shape[1:])


class Refusal(NamedTuple):
    """A problem that is right in its own tool, and that no primitive computes."""

    name: str
    primitive: str
    reason: str
    text: str


class Dump(NamedTuple):
    stem: str  # of the file's name
    array: str  # an input, "out", or another result
    algorithm: str | None = None  # if not the fastest


@dataclass(frozen=True)
class Job:
    """The calls behind one of a tool's results. Equal jobs are run once."""

    parts: tuple[Layer | Refusal, ...]
    native: Callable[["Job", Sequence[Row], int], Iterable[str]]  # the tool's lines, from the rows and a running number
    options: tuple[tuple[str, Any], ...] = ()  # those of `dnnkit profile` that the text sets
    closing: Callable[[Counter[str]], str] | None = None  # the tool's last line, from the statuses of its jobs
    repeats: int = 1  # that the text itself states
    transforms: bool = True  # whether Winograd and FFT may serve
    note: str | None = None  # how the calls differ from what the text asks for
    dumps: tuple[Dump, ...] = ()
    prints_arrays: bool = False
    serial: int = 0  # keeps apart those that their tool would run twice
    text: str = field(default="", compare=False)
    source: str | None = field(default=None, compare=False)  # "file:line", if that is not the command's

    @property
    def layers(self) -> list[Layer]:
        return [part for part in self.parts if isinstance(part, Layer)]


class Remark(NamedTuple):
    """On text that gave no job."""

    message: str
    is_error: bool = True
    source: str | None = None
