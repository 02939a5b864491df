"""A call that takes several launches, and the memory between them.

Everything is described by slots and offsets, so the steps are laid out once and a call only fills in the addresses.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from dnnkit.backends.gpu import launch
from dnnkit.backends.gpu.arguments import VECTOR_BYTES
from dnnkit.backends.gpu.capture import allowing_setup, is_capturing
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.core.spec import ArraySpec

# Two slots follow those of a call's arrays: its workspace, and what is kept with packed weights.
SCRATCH, FORM = -2, -1


@dataclass(frozen=True, slots=True)
class Array:
    """A view of the memory in a slot."""

    spec: ArraySpec
    slot: int
    offset: int = 0  # in bytes

    def sliced(self, *ranges: range | None) -> Self:
        """One range for each leading dimension. None takes the whole of it."""
        shape, strides, skipped = list(self.spec.shape), list(self.spec.strides), 0
        for dimension, taken in enumerate(ranges):
            if taken is not None:
                skipped += taken.start * strides[dimension]
                shape[dimension] = len(taken)
                strides[dimension] *= taken.step if len(taken) > 1 else 0
        aligned = self.spec.aligned and skipped % VECTOR_BYTES == 0
        spec = replace(self.spec, shape=tuple(shape), strides=tuple(strides), aligned=aligned)
        return replace(self, spec=spec, offset=self.offset + skipped)

    def seen_as(self, shape: Sequence[int], steps: Sequence[int]) -> Self:
        """The same memory with another shape, and these strides in elements."""
        strides = tuple(step * self.spec.dtype.size if size > 1 else 0 for size, step in zip(shape, steps))
        return replace(self, spec=replace(self.spec, shape=tuple(shape), strides=strides))


def in_slots(specs: Iterable[ArraySpec | None]) -> tuple[Any, ...]:
    """For each, the whole Array in the slot of its place, or None."""
    return tuple(spec and Array(spec, slot) for slot, spec in enumerate(specs))


@dataclass(frozen=True, slots=True)
class Step:
    # A kernel, or a function of tensors, which may lie only in SCRATCH and FORM.
    work: Program | Callable[..., object]
    arrays: tuple[Array | None, ...]  # for the program's slots, or the function's arguments
    makes_form: bool = False  # whether it is needed only until the form has been kept


# Takes the address in each slot, and then SCRATCH and FORM as tensors of bytes.
Queue = Callable[[Sequence[int], Sequence[Any]], None]


def prepare(step: Step, card: Card, *, call: str, debug: bool) -> Queue:
    if isinstance(step.work, Program):
        queue = launch.prepare(step.work, card, call=call, debug=debug)
        places = [(array.slot, array.offset) if array else (0, 0) for array in step.arrays]
        return lambda addresses, memory: queue([addresses[slot] + offset for slot, offset in places])

    function, arrays = step.work, [array for array in step.arrays if array]

    def run(addresses: Sequence[int], memory: Sequence[Any]) -> None:
        try:
            with allowing_setup(card) if is_capturing(card.index) else nullcontext():  # for cuFFT's first use
                function(*(_tensor(array, memory[array.slot]) for array in arrays))
        except torch.OutOfMemoryError:  # which is no fault of the device's
            raise
        except RuntimeError as error:
            raise launch.fault(error, call) from None

    return run


def _tensor(array: Array, memory: Any) -> Any:
    spec = array.spec
    return memory[array.offset : array.offset + spec.span[1]].view(spec.dtype.torch).as_strided(spec.shape, spec.steps)
