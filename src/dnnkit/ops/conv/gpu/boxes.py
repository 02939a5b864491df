"""Images as Hopper's copy engine moves them: in boxes of images, rows and columns."""

import itertools
import math

from dnnkit.backends.gpu.arguments import TRITON_TYPES, VECTOR_BYTES, TensorMap
from dnnkit.backends.gpu.views import vector_length
from dnnkit.core.integers import ceil_div
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.problem import ConvProblem

DEPTH = 64  # channels in one copy: a row of 128 bytes, which is the widest swizzle

# The copy engine's limits.
_LONGEST_BOX = 256
WIDEST_SPACING = 8
_STRIDE_LIMIT = 1 << 40


def can_be_mapped(spec: ArraySpec) -> bool:
    strides = [stride for size, stride in zip(spec.shape, spec.strides) if size > 1]
    return vector_length(spec) == 8 and all(0 < stride < _STRIDE_LIMIT for stride in strides)


def best_box(problem: ConvProblem, pixels: int) -> tuple[int, ...]:
    """The images and the extents, all powers of two, that cover the output in the fewest tiles of that many pixels."""
    sizes = (problem.batch, *(axis.output for axis in problem.axes))
    powers = [1 << bit for bit in range(pixels.bit_length())]
    choices = [[side for side in powers if side * axis.stride <= _LONGEST_BOX] for axis in problem.axes]
    boxes = [(pixels // area, *sides) for sides in itertools.product(*choices) if (area := math.prod(sides)) <= pixels]
    # Among equals, wide boxes make the longest runs in memory.
    return min(boxes, key=lambda box: (math.prod(map(ceil_div, sizes, box)), [-side for side in reversed(box)]))


def box_count(problem: ConvProblem, box: tuple[int, ...]) -> int:
    return math.prod(map(ceil_div, (problem.batch, *problem.out.shape[2:]), box))


def tensor_map(slot: int, spec: ArraySpec, box: tuple[int, ...], channels: int, spacing: tuple[int, ...]) -> TensorMap:
    """For a block of `channels`, which Triton moves in pieces of DEPTH."""
    order = (0, *range(2, len(spec.shape)))
    block = [1] * (len(box) - 1) + [math.prod(box), channels]
    layout = f"NVMMASharedLayout(128, 16, rank={len(block)})"
    return TensorMap(
        slot=slot,
        dtype=spec.dtype,
        shape=(*(spec.shape[d] for d in order), spec.shape[1]),
        strides=(*(spec.strides[d] or VECTOR_BYTES for d in order), spec.dtype.size),
        box=(*box, DEPTH),
        spacing=(*spacing, 1),
        type=f"tensordesc<{TRITON_TYPES[spec.dtype.name]}{block},{layout}>",
    )
