"""A kernel with its arguments, and its compilation for a card, which needs no card."""

import contextlib
import functools
import threading
from dataclasses import dataclass
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dnnkit.backends.gpu import cached_code
from dnnkit.backends.gpu.arguments import Runtime, leaves, map_leaves
from dnnkit.backends.gpu.card import Card
from dnnkit.core import cores, forking
from dnnkit.core.errors import Unsupported

MOST_COMPILED = 512  # kernels kept in memory
MOST_COMPILERS = 8  # threads; a quarter of a compilation holds the GIL, so more would gain nothing
_REGISTERS = 1 << 16  # of a multiprocessor

_compilers = threading.Semaphore(min(cores.available(), MOST_COMPILERS))
_tracing = forking.new_lock()


@dataclass(frozen=True, kw_only=True)
class Program:
    kernel: Any  # a Triton or Gluon function
    arguments: dict[str, Any]  # by name; see arguments.py
    count: int  # of instances to run
    warps: int
    stages: int = 1  # of Triton's software pipeline
    fuses: bool = True  # whether a product and the addition of it may be rounded as one
    resident: int | None = None  # instances that must fit in the registers of an NVIDIA multiprocessor
    # Whether the instances wait for each other. The driver then starts all of them together, or refuses the launch.
    cooperates: bool = False

    @property
    def ordered(self) -> tuple[Any, ...]:
        return tuple(self.arguments[name] for name in self.kernel.arg_names)

    @property
    def specialisation(self) -> tuple[Any, ...]:
        """All that the machine code depends on: programs that agree in it share one compiled kernel."""
        return self.kernel, map_leaves(_without_value, self.ordered), self.warps, self.stages, self.fuses, self.resident

    def compile(self, card: Card) -> Any:
        """Triton's CompiledKernel."""
        compiled = _compilation(card, *self.specialisation).finish()
        if compiled.metadata.shared > card.shared_bytes:
            raise Unsupported(
                f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory,"
                f" and the card has {card.shared_bytes}"
            )
        return compiled

    def compile_ahead(self, card: Card) -> None:
        """In another thread. `compile` waits for it, or takes it over if it has not begun, and reports any error."""
        _compilation(card, *self.specialisation).begin()


class _Compilation:
    def __init__(self, *specialisation: Any) -> None:
        self._specialisation, self._lock = specialisation, threading.Lock()
        self._compiled: Any = None
        self._is_queued = False

    def begin(self) -> None:
        if self._compiled is None and not self._is_queued:
            self._is_queued = True
            threading.Thread(target=self._in_turn, name="dnnkit compiler").start()

    def _in_turn(self) -> None:
        with _compilers, contextlib.suppress(Exception):
            if threading.main_thread().is_alive():  # An exit does not wait for the queue.
                self.finish()

    def finish(self) -> Any:
        with self._lock:
            if self._compiled is None:
                self._compiled = _compile(*self._specialisation)
            return self._compiled


_compilation = functools.lru_cache(maxsize=MOST_COMPILED)(_Compilation)


@dataclass(frozen=True, slots=True)
class _Parameter:
    """What the compiler knows of a run-time argument."""

    type: str
    multiple: int


def _without_value(argument: Any) -> Any:
    return _Parameter(argument.type, argument.multiple) if isinstance(argument, Runtime) else argument


@functools.cache
def _tracing_in_turn(source: Any) -> Any:
    """Tracing holds the GIL, so one kernel at a time loses nothing, and lets each start its passes sooner.

    Triton 3.6 also saves and restores Python's warning filters as it traces, which two threads would leave changed.
    """

    class InTurn(source):
        def make_ir(self, *arguments: Any) -> Any:
            with _tracing:
                return super().make_ir(*arguments)

    return InTurn


def _compile(
    card: Card, kernel: Any, arguments: tuple[Any, ...], warps: int, stages: int, fuses: bool, resident: int | None
) -> Any:
    types = map_leaves(lambda leaf: leaf.type if isinstance(leaf, _Parameter) else "constexpr", arguments)
    constants, hints = {}, {}
    for path, leaf in leaves(arguments):
        if not isinstance(leaf, _Parameter):
            constants[path] = leaf
        elif leaf.multiple > 1:
            hints[path] = [["tt.divisibility", leaf.multiple]]

    source = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source = GluonASTSource
    # Triton builds a check for every integer sum and product, only to delete it outside its debug mode.
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": fuses, "sanitize_overflow": False}
    if resident and card.backend == "cuda":
        options["maxnreg"] = min(_REGISTERS // (resident * warps * card.warp_size) // 8 * 8, 255)
    return cached_code.compiled(
        _tracing_in_turn(source)(kernel, dict(zip(kernel.arg_names, types)), constants, hints),
        target=GPUTarget(card.backend, card.architecture, card.warp_size),
        options=options,
    )
