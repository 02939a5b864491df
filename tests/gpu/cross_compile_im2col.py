"""Compile im2col and col2im for a card that is not here: python -m tests.gpu.cross_compile_im2col sm_90 [CASE ...]"""

import sys

import numpy as np

import dnnkit as dk
from dnnkit.core.dtypes import ALL_DTYPES
from dnnkit.ops.im2col.gpu import expand, gather
from dnnkit.ops.im2col.gpu.layer import layer_arguments
from tests.gpu.cross_compile import CARDS, check_program
from tests.im2col_cases import CASES, on_cpu


def programs(case, card):
    x = on_cpu(np.zeros(case.shape, ALL_DTYPES[case.dtype].numpy), case.image)[0]
    options = case.options | {"algorithm": "reference"}
    columns = on_cpu(dk.im2col(x, case.window, **options), case.columns)[0]
    forward = dk.plan(dk.im2col, x, case.window, **options, out=columns).problem
    backward = dk.plan(dk.col2im, columns, x.shape, case.window, **options, out=x).problem
    yield expand.program(forward, layer_arguments(forward, card))
    yield gather.program(backward, layer_arguments(backward, card))


if __name__ == "__main__":
    target = CARDS[sys.argv[1]]
    for name in sys.argv[2:] or CASES:
        for variant, program in programs(CASES[name], target):
            print(name, variant, flush=True)
            check_program(program, target)
