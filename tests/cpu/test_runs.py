"""The partial last vector of a run."""

from typing import NamedTuple

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.backends.cpu import targets
from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work
from dnnkit.backends.cpu.runs import Run, Span, partial_span
from dnnkit.core import settings
from dnnkit.core.dtypes import ARRAY_DTYPES, FLOAT32, DType
from tests.conv_cases import BASE, check
from tests.cpu.variants import check_variants, each_isa, ending_in

ROW = 40  # elements


class Staircase(NamedTuple):
    """Row n takes n elements. The compiler sees each length."""

    target: targets.Target
    dtype: DType
    lanes: int

    def generate(self):
        b, size = KernelBuilder(Module(self.target)), self.dtype.size
        with b.tasks():
            for length in range(self.lanes + 1):
                x = Run(b.array(0) + length * ROW * 4, FLOAT32, 4).load(b, Span(b.index(0), self.lanes))
                out = Run(b.array(1) + length * ROW * size, self.dtype, size)
                out.store(b, partial_span(b, b.index(0), self.lanes, b.index(length)), x)
        return b.module


@each_isa
@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "int8", "uint8"])
def test_a_constant_length_writes_its_own_elements_and_no_others(name, isa):
    with dk.config(max_isa=isa):
        target, dtype = targets.current(FLOAT32), ARRAY_DTYPES[name]
    lanes = target.lanes(FLOAT32)
    x, out = np.full((lanes + 1, ROW), 3, np.float32), np.full((lanes + 1, ROW), 7, dtype.numpy)
    launch = Launch(Work(Staircase(target, dtype, lanes), 1, {}, {}), 2, 1, settings.current())
    launch.run(0, x.ctypes.data, out.ctypes.data)
    assert (out == np.where(np.tri(lanes + 1, ROW, -1), 3, 7)).all()


@each_isa
def test_the_lone_last_pixel_of_a_bfloat16_plane(isa):
    case = BASE.but(x=(1, 20, 7, 7), w=(24, 20, 1, 1), padding=0, dtype="bfloat16", layout="contiguous")
    with dk.config(max_isa=isa):
        assert check_variants(case, ending_in("planar"), check)
