"""The algorithms of the integer matrix product are those of integer convolution, run on views of its arrays."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnkit.core.arrays import Packed, addresses, allocator, is_tensor
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Algorithm, Candidate, OpenKernel, Run
from dnnkit.ops.layout import pack
from dnnkit.ops.quantized import algorithms
from dnnkit.ops.quantized.matmul_problem import BIAS, OUT, QuantizedMatmulProblem, filter_strides
from dnnkit.ops.quantized.problem import Quantization


class _ByConvolution(Algorithm):
    def why_not(self, problem: Any, settings: Settings) -> str | None:
        return super().why_not(problem.conv, settings)

    def candidates(self, problem: Any, settings: Settings) -> list[Candidate]:
        return [
            replace(each, seconds=each.seconds * problem.convolutions, build=functools.partial(_build, problem, each))
            for each in super().candidates(problem.conv, settings)
        ]


ALGORITHMS = tuple(_ByConvolution(each.name, each.device, each.module) for each in algorithms.ON_EVERY_DEVICE)


def _build(problem: QuantizedMatmulProblem, candidate: Candidate) -> OpenKernel:
    kernel, conv, every_offsets = candidate.build(), problem.conv, problem.offsets
    # Of a packed b, the view is that of its snapshot, before it is packed again.
    filters = replace(conv.w, strides=filter_strides(problem.b, len(conv.axes))) if conv.w.packed else conv.w
    specs = conv.x, filters, conv.bias, conv.residual, conv.out

    def bind(quantization: Quantization) -> Run:
        convolve = kernel.bind(quantization)

        def run(arrays: Sequence[Any], at: list[int]) -> None:
            for offsets in every_offsets:
                convolve(_Views(arrays, specs, offsets), [start and start + by for start, by in zip(at, offsets)])

        def run_empty_sums(arrays: Sequence[Any], at: list[int]) -> None:
            """Each is the sum of one term, whose input is the zero point."""
            zeros = _one(arrays[OUT], conv.x, quantization.x_zero_point), _one(arrays[OUT], conv.w, 0)
            run((*zeros, *arrays[BIAS:]), addresses(zeros) + at[BIAS:])

        return run if problem.terms else run_empty_sums

    return OpenKernel(bind, kernel.workspace_bytes)


class _Views(Sequence[Any]):
    """The arrays of one convolution. Kernels mostly need only addresses, so a view is made when it is asked for."""

    def __init__(self, arrays: Sequence[Any], specs: Sequence[Any], offsets: Sequence[int]) -> None:
        self._arrays, self._specs, self._offsets = arrays, specs, offsets

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        array, spec, offset = self._arrays[place], self._specs[place], self._offsets[place]
        if type(array) is Packed:
            key = "filters", len(spec.shape), offset
            return array.form(key, lambda whole: pack(_view(whole, spec, offset), outlier_bits=array.outlier_bits))
        return None if array is None else _view(array, spec, offset)


def _view(array: Any, spec: ArraySpec, offset: int) -> Any:
    if is_tensor(array):
        return array.as_strided(spec.shape, spec.steps, array.storage_offset() + offset // spec.dtype.size)
    # NumPy takes no offset, so the view is the second of two.
    return np.lib.stride_tricks.as_strided(array, (2, *spec.shape), (offset, *spec.strides))[1]


def _one(like: Any, spec: ArraySpec, value: int) -> Any:
    array = allocator(like, replace(spec, shape=()), ())()
    array[...] = value
    return array
