"""From a Program to a function that queues it on the caller's current stream, and reports faults."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from dnnkit.backends.gpu import grid, modules
from dnnkit.backends.gpu.arguments import Pointer, Scalar, map_leaves
from dnnkit.backends.gpu.capture import is_capturing
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.cuda import CudaLauncher
from dnnkit.backends.gpu.program import Program
from dnnkit.core.errors import DeviceError

Launch = Callable[[Sequence[int]], None]  # takes the addresses and numbers that the program's slots refer to
Rounds = Callable[[Sequence[list[int]], int], None]  # takes those of each program, and the number of rounds

_defers: ContextVar[bool] = ContextVar("dnnkit.gpu.defers", default=False)


@contextmanager
def deferred() -> Iterator[None]:
    """Within it, `prepare` leaves programs to compile side by side, and each one's first launch waits for it."""
    token = _defers.set(True)
    try:
        yield
    finally:
        _defers.reset(token)


def _launcher(program: Program, card: Card, call: str) -> Any:
    try:
        return CudaLauncher(program, card) if card.backend == "cuda" else TritonLauncher(program, card)
    except DeviceError as error:
        raise DeviceError(f"{error}, while loading the kernel of `{call}`") from None


def prepare(program: Program, card: Card, *, call: str, debug: bool) -> Launch:
    """Compile and load `program`. `call` describes it in errors."""
    launcher: Any

    def load_and_launch(addresses: Sequence[int], stream: int) -> None:
        nonlocal launcher
        launcher = _launcher(program, card, call)
        launcher(addresses, stream)

    if _defers.get():
        launcher = load_and_launch
        program.compile_ahead(card)
    else:
        launcher = _launcher(program, card, call)
    current_stream, index = torch._C._cuda_getCurrentRawStream, card.index

    def launch(addresses: Sequence[int]) -> None:
        try:
            launcher(addresses, current_stream(index))
        except RuntimeError as error:
            raise fault(error, call) from None

    def launch_and_wait(addresses: Sequence[int]) -> None:
        _wait(index, f"before `{call}`, in earlier work")
        launch(addresses)
        _wait(index, f"in `{call}`")

    return launch_and_wait if debug else launch


def prepare_rounds(programs: Sequence[Program], card: Card, place: int, *, call: str, debug: bool) -> Rounds:
    """For programs that run in turn, round after round. The number at `place` goes up by one on each."""
    if len(programs) == 1 and not debug and hasattr(launcher := _launcher(programs[0], card, call), "repeat"):

        def repeat(addresses: Sequence[list[int]], count: int) -> None:
            try:
                if count:
                    launcher.repeat(addresses[0], torch._C._cuda_getCurrentRawStream(card.index), place, count)
            except RuntimeError as error:
                raise fault(error, call) from None

        return repeat

    launches = [prepare(program, card, call=call, debug=debug) for program in programs]

    def alternate(addresses: Sequence[list[int]], count: int) -> None:
        for _ in range(count):
            for launch, own in zip(launches, addresses):
                launch(own)
                own[place] += 1

    return alternate


def fault(error: RuntimeError, call: str) -> DeviceError:
    """A device reports a fault to whatever is launched next."""
    reason = str(error).splitlines()[0]
    if "previous error during capture" in reason:
        hint = (
            "Make the call once before the capture. If other threads use CUDA, as JAX's do, capture with"
            ' capture_error_mode="thread_local". CUDA_LOG_FILE=stderr shows what the driver refused'
        )
    else:
        hint = "An earlier call may be at fault; DNNKIT_DEBUG=1 finds which"
    return DeviceError(f"{reason}, on launching `{call}`. {hint}")


class TritonLauncher:
    """Queues one program through Triton's runtime, which serves any vendor at a higher cost a call."""

    def __init__(self, program: Program, card: Card) -> None:
        self._arguments, self._index = program.ordered, card.index
        with torch.cuda.device(card.index):
            self._launch = program.compile(card)[grid.dimensions(program.count)]

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        def value(argument: Any) -> Any:
            if isinstance(argument, Pointer):
                return addresses[argument.slot]
            return argument.value if isinstance(argument, Scalar) else argument

        with torch.cuda.device(self._index):
            if stream:
                modules.keep_if_captured(self)  # Later releases of Triton unload a kernel that is freed.
            self._launch(*map_leaves(value, self._arguments), stream=stream)


def _wait(index: int, where: str) -> None:
    try:
        if not is_capturing(index):  # Waiting would break the capture, and nothing runs yet.
            torch.cuda.current_stream(index).synchronize()
    except RuntimeError as error:
        raise DeviceError(f"{str(error).splitlines()[0]}, {where}") from error
