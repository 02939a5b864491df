"""What a primitive tells the dispatcher: its problem, and the algorithms that can solve it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dnnkit.core.forking import import_module
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec


class Problem(Protocol):
    """A checked, frozen description of a call, without its data.

    If the primitive has parameters, it also has a method `parameters`, which takes them by name and checks them.
    If its result is not laid out like the first array, it has `out_order`: the dimensions, outermost first.
    """

    @property
    def out(self) -> ArraySpec:
        """The caller's `out`, or the array to allocate."""

    @property
    def operations(self) -> int:
        """Floating-point operations by the plain method."""

    @property
    def bytes_moved(self) -> int:
        """Each input read once and the output written once."""

    def command_line(self) -> str:
        """The arguments of `dnnkit profile` that reproduce it."""


# Takes the primitive's arrays, with `out` filled in, and their addresses (0 for None and for packed weights).
Run = Callable[[Sequence[Any], list[int]], None]


@dataclass(frozen=True, slots=True)
class Kernel:
    """A compiled solution. Any number of threads may run it at once."""

    run: Run
    workspace_bytes: int


@dataclass(frozen=True, slots=True)
class OpenKernel:
    """That of a primitive with parameters, such as scales. Their values never cause a compilation."""

    bind: Callable[[Any], Run]  # takes what the problem's `parameters` method makes of them
    workspace_bytes: int


@dataclass(frozen=True, slots=True)
class Candidate:
    """One tile variant of an algorithm, costed but not yet compiled."""

    variant: str
    seconds: float  # a model's estimate, which never depends on the thread count
    workspace_bytes: int  # the least that it can run in
    build: Callable[[], Any]  # gives a Kernel or an OpenKernel


@dataclass(frozen=True, slots=True)
class Algorithm:
    """A method on one kind of device.

    Its module is imported on first use. It has `candidates(problem, settings)`, which gives the variants that fit,
    and may have `why_not(problem, settings)`, which gives the reason to decline a problem, or None.
    """

    name: str
    device: str
    module: str
    transforms: bool = False  # whether config(transforms=False) keeps "auto" from it
    # Whether the cost model should consider it. If not, it runs only by name or as a search's winner, and no other
    # first call waits for its module.
    may_win: Callable[[Any], bool] = lambda problem: True
    only_by_name: bool = False  # for one that is wrong on some inputs, which neither "auto" nor a search may pick

    def why_not(self, problem: Problem, settings: Settings) -> str | None:
        why_not = getattr(import_module(self.module), "why_not", None)
        return why_not(problem, settings) if why_not else None

    def candidates(self, problem: Problem, settings: Settings) -> list[Candidate]:
        return list(import_module(self.module).candidates(problem, settings))
