"""Short rows that lie down a strided axis, as the channels of a planar image do. Memory bounds the speed.

A thread holds a few whole rows side by side, so nothing passes between threads and no lane is padding.
"""

import triton
import triton.language as tl

from dnnkit.backends.gpu import patches
from dnnkit.backends.gpu.blend import Blend, blend_of
from dnnkit.backends.gpu.blocks import Blocks, Lanes, Layout, Patch
from dnnkit.backends.gpu.grid import Grid
from dnnkit.backends.gpu.program import Program
from dnnkit.ops.softmax.gpu import summary
from dnnkit.ops.softmax.gpu.summary import Method
from dnnkit.ops.softmax.problem import SoftmaxProblem

LONGEST = 64


def programs(problem: SoftmaxProblem, layout: Layout, method: Method, grid: Grid, width: int) -> list[Program]:
    blocks = Blocks(layout, [problem.out.shape[axis] for axis in layout.axes], width, grid)
    *inputs, out = (blocks.patch(slot, slot, blocks.own) for slot in range(len(layout.specs)))
    blend = blend_of(problem.epilogue, problem.out.dtype)
    return [blocks.program(_columns, inputs=tuple(inputs), out=out, blend=blend, method=method)]


@triton.jit
def _columns(grid: Grid, lanes: Lanes, inputs: tl.tuple, out: Patch, blend: Blend, method: Method) -> None:
    place = patches.begin_blocks(grid, lanes)
    first = patches.load(inputs[0], place)
    last = patches.load(inputs[len(inputs) - 1], place) if method.backward else first
    summaries: tl.tuple = ()
    for cell in tl.static_range(len(first)):
        summaries += (summary.of_terms(summary.term_of((first[cell], last[cell]), method), method),)
    factors = summary.factors_of(summary.joined(summaries, method), method)
    results: tl.tuple = ()
    for cell in tl.static_range(len(first)):
        results += (summary.result((first[cell], last[cell]), factors, method),)
    patches.store(out, place, results, blend)
