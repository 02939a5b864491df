"""Offering a variant to the dispatcher: its workspace on each call, and the form that it keeps with packed weights."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dnnkit.backends.gpu import launch, steps
from dnnkit.backends.gpu.capture import is_capturing
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.core.arrays import unpacked
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, Kernel, Problem, Run
from dnnkit.ops.conv.gpu.layer import W
from dnnkit.ops.conv.gpu.variant import Variant


def as_candidate(variant: Variant, problem: Problem, card: Card, settings: Settings) -> Candidate:
    """The variant's slots are those of the call."""

    def build() -> Kernel:
        packed = (w := getattr(problem, "w", None)) is not None and w.packed
        return Kernel(_run(variant, card, packed, call=problem.command_line(), debug=settings.debug), workspace)

    workspace = variant.workspace_bytes
    return Candidate(variant.name, variant.seconds, workspace, build)


def _run(variant: Variant, card: Card, packed: bool, *, call: str, debug: bool) -> Run:
    needed = variant.steps()
    first = needed[0]
    in_place = all(array is None or (array.slot, array.offset) == (n, 0) for n, array in enumerate(first.arrays))
    if len(needed) == 1 and in_place and isinstance(first.work, Program):
        return _single_launch(launch.prepare(first.work, card, call=call, debug=debug), packed)

    prepare = functools.partial(steps.prepare, card=card, call=call, debug=debug)
    for step in needed:
        if isinstance(step.work, Program):
            step.work.compile_ahead(card)
    making_form = [prepare(step) for step in needed if step.makes_form]
    queues = [prepare(step) for step in needed if not step.makes_form]

    def run(arrays: Sequence[Any], addresses: list[int]) -> None:
        scratch = form = None
        addresses = [*addresses, 0, 0]
        if packed:
            addresses[W] = unpacked(arrays[W]).data_ptr()
        if variant.scratch_bytes:
            scratch = arrays[0].new_empty(variant.scratch_bytes, dtype=torch.uint8)
            addresses[steps.SCRATCH] = scratch.data_ptr()
        if variant.form_bytes:
            kept = arrays[W].form(variant.form_key, lambda snapshot: [])
            is_new = not kept
            form = arrays[0].new_empty(variant.form_bytes, dtype=torch.uint8) if is_new else kept[0]
            addresses[steps.FORM] = form.data_ptr()
            if is_new:
                for queue in making_form:
                    queue(addresses, (scratch, form))
                # Later calls may be on any stream, so only a finished form is kept. During a capture nothing runs.
                if not is_capturing(card.index):
                    torch.cuda.current_stream(card.index).synchronize()
                    kept.append(form)
        memory = scratch, form
        for queue in queues:
            queue(addresses, memory)

    return run


def _single_launch(queue: launch.Launch, packed: bool) -> Run:
    def run_packed(arrays: Sequence[Any], addresses: list[int]) -> None:
        addresses[W] = unpacked(arrays[W]).data_ptr()
        queue(addresses)

    return run_packed if packed else lambda arrays, addresses: queue(addresses)
