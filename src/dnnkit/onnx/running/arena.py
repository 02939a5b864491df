"""Placing the tensors of a program in one block of memory. A place is used again as soon as its tensor is dead."""

from collections.abc import Sequence

from dnnkit.core.integers import round_up
from dnnkit.onnx.builder import Step
from dnnkit.onnx.tensors import Tensor

ALIGNMENT = 256


def place(inputs: Sequence[Tensor], steps: Sequence[Step], outputs: Sequence[Tensor]) -> tuple[dict[Tensor, int], int]:
    """The first byte of each owner, and the bytes of the whole."""
    moments = [[each.owner for each in tensors] for tensors in (inputs, *(step.tensors for step in steps), outputs)]
    last_uses = {owner: moment for moment, owners in enumerate(moments) for owner in owners}
    starts, live, size = dict[Tensor, int](), set[Tensor](), ALIGNMENT
    for moment, (owners, step) in enumerate(zip(moments, (None, *steps, None))):
        dying = {owner for owner in owners if last_uses[owner] == moment}
        for owner in owners:
            if owner not in starts:
                old = step and _overwritten(step, owner, dying)
                starts[owner] = starts[old] if old else _first_gap(_bytes(owner), live, starts)
                live.add(owner)
                size = max(size, starts[owner] + _bytes(owner))
        live -= dying
    return starts, size


def _bytes(owner: Tensor) -> int:
    return round_up(owner.size * owner.dtype.itemsize, ALIGNMENT)


def _overwritten(step: Step, owner: Tensor, dying: set[Tensor]) -> Tensor | None:
    """An operand whose place the result can take, which is then still in the cache."""
    for operand in step.may_overwrite if owner is step.keywords["out"] else ():
        if not isinstance(operand, Tensor) or operand not in dying:
            continue
        is_alike = (operand.shape, operand.dtype, operand.layout) == (owner.shape, owner.dtype, owner.layout)
        if is_alike and sum(each.owner is operand for each in step.tensors) == 1:
            return operand
    return None


def _first_gap(size: int, live: set[Tensor], starts: dict[Tensor, int]) -> int:
    free = 0
    for start, taken in sorted((starts[owner], _bytes(owner)) for owner in live):
        if start - free >= size:
            break
        free = max(free, start + taken)
    return free
