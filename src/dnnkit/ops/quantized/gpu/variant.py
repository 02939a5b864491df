"""A tile variant of an integer kernel, and the launches that make up one call of it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dnnkit.backends.gpu import cost, launch
from dnnkit.backends.gpu.capture import is_capturing
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.table import Table
from dnnkit.core.arrays import unpacked
from dnnkit.core.dtypes import UINT8
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel, Run
from dnnkit.ops.conv.gpu.layer import W
from dnnkit.ops.quantized.gpu.epilogue import table_of
from dnnkit.ops.quantized.gpu.filters import FilterMatrix, arranging_program
from dnnkit.ops.quantized.gpu.layer import FILTER_SUMS, FILTERS, PATCHES
from dnnkit.ops.quantized.problem import Quantization, QuantizedProblem


@dataclass(frozen=True, slots=True)
class Variant:
    name: str
    seconds: float
    program: Callable[[bool], Program]  # takes whether the weights are asymmetric
    filters: FilterMatrix | None = None  # None for a kernel that reads `w` itself
    patches: Callable[[], Program] | None = None  # for a kernel that reads the im2col matrix, what builds that
    patch_bytes: int = 0


def as_candidate(variant: Variant, problem: QuantizedProblem, card: Card, settings: Settings) -> Candidate:
    seconds, workspace = variant.seconds, variant.patch_bytes
    if variant.filters and not problem.w.packed:
        seconds, workspace = seconds + cost.copy_seconds(card, problem.w), workspace + variant.filters.nbytes

    def build() -> OpenKernel:
        return OpenKernel(_Launches(variant, problem, card, settings).bind, workspace)

    return Candidate(variant.name, seconds, workspace, build)


class _Launches:
    """Both kinds of weights are compiled for at once, so that no zero point ever waits for the compiler."""

    def __init__(self, variant: Variant, problem: QuantizedProblem, card: Card, settings: Settings) -> None:
        prepare = functools.partial(launch.prepare, card=card, call=problem.command_line(), debug=settings.debug)
        self._variant, self._w, self._card = variant, problem.w, card
        self._multiply = {asymmetric: prepare(variant.program(asymmetric)) for asymmetric in (False, True)}
        if variant.filters:
            self._arrange_filters = prepare(arranging_program(problem, card, variant.filters))
        if variant.patches:
            self._build_patches = prepare(variant.patches())

    def bind(self, quantization: Quantization) -> Run:
        variant, table = self._variant, Table(table_of(quantization), self._card)
        middle = 128 if self._w.dtype == UINT8 else 0
        multiply = self._multiply[bool((quantization.w_zero_points != middle).any())]

        def run(arrays: Sequence[Any], addresses: list[int]) -> None:
            addresses = [*addresses, table.address(), 0, 0, 0]
            w = arrays[W]
            addresses[W] = unpacked(w).data_ptr()
            workspace = []  # held until the last launch is queued
            if variant.filters:
                workspace.append(self._filters(variant.filters, w, addresses))
            if variant.patches:
                workspace.append(_bytes_beside(w, variant.patch_bytes))
                addresses[PATCHES] = workspace[-1].data_ptr()
                self._build_patches(addresses)
            multiply(addresses)

        return run

    def _filters(self, matrix: FilterMatrix, w: Any, addresses: list[int]) -> Any:
        """The memory that holds them, whose addresses are filled in."""
        kept = w.form(matrix, lambda snapshot: []) if self._w.packed else []
        is_new = not kept
        memory = _bytes_beside(w, matrix.nbytes) if is_new else kept[0]
        addresses[FILTERS] = memory.data_ptr()
        addresses[FILTER_SUMS] = addresses[FILTERS] + matrix.rows * matrix.length
        if is_new:
            self._arrange_filters(addresses)
            # Later calls may be on any stream, so only a finished matrix is kept. During a capture nothing runs.
            if self._w.packed and not is_capturing(self._card.index):
                torch.cuda.current_stream(self._card.index).synchronize()
                kept.append(memory)
        return memory


def _bytes_beside(w: Any, size: int) -> Any:
    return torch.empty(size, dtype=torch.int8, device=unpacked(w).device)
