"""What the kernels whose lanes run along the rows share: boxes of a single plane, copied with their padding."""

from dnnkit.backends.cpu.runs import Run
from dnnkit.backends.cpu.values import Index
from dnnkit.ops.conv.cpu.boxes import Grid
from dnnkit.ops.conv.cpu.layer import Layer, Tensor
from dnnkit.ops.conv.cpu.staging import Staging

MOST_TERMS = 1024  # in a chain of roundings


def staging(layer: Layer) -> Staging:
    return Staging(layer, layer.dtype.accumulator, 1, (False,) * 3)


def row(plane: Tensor, index: Index) -> Run:
    return Run(plane.moved([0, 0, index]).start, plane.dtype, plane.strides[3])


def grid(layer: Layer, outputs: tuple[int, ...], room: int, most_pixels: float) -> Grid:
    """Copies take up to `room` bytes, unless the windows' overlap would fill that. A tall window takes several rows."""
    (*_, rows, columns), nbytes = outputs, staging(layer).nbytes
    room, least = max(room, 8 * nbytes((1, 1, 1, 1))), min(rows, 3 * layer.windows[1].extent - 2)
    (width,) = Grid.cut([columns], lambda box: nbytes((1, 1, least, *box)) <= room and box[0] <= most_pixels).box
    (height,) = Grid.cut([rows], lambda box: nbytes((1, 1, *box, width)) <= room and box[0] * width <= most_pixels).box
    return Grid(outputs, (1, 1, height, width))


def copy_cycles(layer: Layer, box: tuple[int, ...]) -> float:
    each = 1.5 / layer.lanes if layer.x.column_stride == layer.dtype.size else 1.5
    return staging(layer).cells(box) * (each + 20 / pitch(layer, box))


def pitch(layer: Layer, box: tuple[int, ...]) -> int:
    """The cells in a row of the copy."""
    return box[3] + layer.windows[2].extent - 1
