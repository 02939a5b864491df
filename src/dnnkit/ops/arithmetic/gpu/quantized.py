"""Adding codes on a GPU: one pass through float32, bound by memory and by the exact division."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import elementwise
from dnnkit.backends.gpu.activation import activate, kernel_activation
from dnnkit.backends.gpu.arguments import Word
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.codes import to_codes
from dnnkit.backends.gpu.program import Program
from dnnkit.core.dtypes import FLOAT32, INT8
from dnnkit.core.settings import Settings
from dnnkit.dispatch.algorithm import Candidate, OpenKernel
from dnnkit.ops import gpu_candidates
from dnnkit.ops.arithmetic.codings import taking_codings
from dnnkit.ops.arithmetic.problem import QuantizedAddProblem


class Numbers(NamedTuple):
    codings: Any  # the words of a, b and out, whose slots follow the arrays'
    activation: Any
    signed: Any  # whether the result is


def _programs(problem: QuantizedAddProblem, card: Card, tiling: elementwise.Tiling) -> Sequence[Program]:
    (*inputs, out), epilogue = problem.arrays, problem.epilogue
    activation = kernel_activation(epilogue.activation, epilogue.power_floor, FLOAT32)
    numbers = Numbers((Word(3), Word(4), Word(5)), activation, out.dtype == INT8)
    return [replace(elementwise.program(card, tiling, _added, numbers, inputs, out), fuses=False)]


variants, why_not = functools.partial(gpu_candidates.tilings, _programs), gpu_candidates.why_not


def candidates(problem: QuantizedAddProblem, settings: Settings) -> list[Candidate]:
    def opened(candidate: Candidate) -> OpenKernel:
        return taking_codings(candidate.build().run, candidate.workspace_bytes)

    closed = gpu_candidates.candidates(variants, problem, settings)
    return [replace(candidate, build=functools.partial(opened, candidate)) for candidate in closed]


@triton.jit
def _added(tiles: tl.tuple, numbers: Numbers) -> tl.tensor:
    total = _dequantized(tiles[0], numbers.codings[0]) + _dequantized(tiles[1], numbers.codings[1])
    scale, zero_point = _coding(numbers.codings[2])
    scaled = tl.div_rn(*tl.broadcast(activate(total, numbers.activation), scale))
    return to_codes(scaled, zero_point, tl.int8 if numbers.signed else tl.uint8, False)


@triton.jit
def _dequantized(codes: tl.tensor, word: tl.tensor) -> tl.tensor:
    scale, zero_point = _coding(word)
    return (codes.to(tl.int32) - zero_point).to(tl.float32) * scale


@triton.jit
def _coding(word: tl.tensor) -> tl.tuple:
    return word.to(tl.uint32).to(tl.float32, bitcast=True), (word >> 32).to(tl.uint32).to(tl.int32, bitcast=True)
