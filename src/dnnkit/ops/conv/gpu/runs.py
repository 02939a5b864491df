"""What the depthwise kernels share. A thread has a channel or a few of a *run*: neighbouring columns in one plane of an
image. It walks down a strip of rows, and holds in registers the output rows that the present input row can reach.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from dnnkit.backends.gpu import cost, views
from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.grid import Grid, begin, divided, divisor_of
from dnnkit.core.integers import ceil_div, even_share, round_up
from dnnkit.ops.conv.gpu.layer import Layer, cells_reached, layer_arguments
from dnnkit.ops.conv.gpu.strips import open_rows
from dnnkit.ops.conv.problem import ConvProblem

THREADS = tl.constexpr(128)
WARPS = THREADS.value // 32

_MOST_REGISTERS = 232
_ISSUES_PER_NS = 5.6  # of a multiprocessor, each for a warp


class Shape(NamedTuple):
    """What a thread holds."""

    columns: int
    channels: int

    def __str__(self) -> str:
        return f"depthwise {self.columns}x{self.channels}"


_SHAPES = Shape(7, 1), Shape(4, 1), Shape(7, 2), Shape(4, 2)


class Runs(NamedTuple):
    count: Any
    across: Any  # a row, as a divisor
    width: Any  # of x, up to the last cell that a window reads
    strips: Any
    rows: Any  # in each
    COLUMNS: Any
    CHANNELS: Any
    OPEN_ROWS: Any
    PLANES: Any  # of the window
    HEIGHT: Any  # the number of that axis


def shapes(problem: ConvProblem) -> list[Shape]:
    if not (
        len(problem.axes) > 1
        and problem.group_inputs == problem.group_outputs == 1
        and problem.x.is_unit_stride(1)
        and problem.out.is_unit_stride(1)
        and problem.padding_mode == "zeros"
        and problem.dtype.size < 8
        and all(axis.dilation == 1 and axis.stride <= axis.window for axis in problem.axes[-2:])
    ):
        return []
    widest = min(views.vector_length(problem.x), views.vector_length(problem.out), 8 // problem.dtype.size)
    return [each for each in _SHAPES if each.channels <= widest and _registers(problem, each) <= _MOST_REGISTERS]


def heights(problem: ConvProblem) -> list[int]:
    """Of a strip. It is a run-time argument, so choosing it compiles nothing."""
    return sorted({even_share(problem.volume[1].output, most) for most in (1, 2, 4, 7, 10, 14, 20, 28, 64, 128)})


def run_count(problem: ConvProblem, shape: Shape) -> int:
    depth, _, width = problem.volume
    return problem.batch * depth.output * ceil_div(width.output, shape.columns)


def strip_count(problem: ConvProblem, rows: int) -> int:
    return ceil_div(problem.volume[1].output, rows)


def program_count(problem: ConvProblem, shape: Shape, rows: int, at_once: int) -> int:
    """`at_once` is the number of runs that have threads."""
    return strip_count(problem, rows) * ceil_div(at_once * problem.groups // shape.channels, THREADS.value)


def resident(problem: ConvProblem, shape: Shape) -> int:
    return min(512 // round_up(_registers(problem, shape) + 8, 8), 8)


def seconds(problem: ConvProblem, card: Card, shape: Shape, rows: int, at_once: int) -> float:
    accesses = _loads(problem, shape) + shape.columns
    issues = shape.channels * (problem.taps * shape.columns + accesses) + 4 * accesses + 20
    step_ns = issues * WARPS / _ISSUES_PER_NS
    # A step that meets only padding costs little.
    steps = rows + (open_rows(problem) - 1) * (1 - 0.8 / strip_count(problem, rows))
    steps *= ceil_div(run_count(problem, shape), at_once)
    return cost.seconds(
        card,
        programs=program_count(problem, shape, rows, at_once),
        resident=resident(problem, shape),
        busy_ns=steps * step_ns + 4 * problem.taps * shape.channels,
        alone_ns=steps * max(1.5 * step_ns, 700) + 1000,
        memory_bytes=problem.bytes_moved,
    )


def arguments_of(problem: ConvProblem, card: Card, shape: Shape, rows: int, reach: int = 0) -> dict[str, Any]:
    arguments = layer_arguments(problem, card, reach=reach)
    grid, layer, width = arguments["grid"], arguments["layer"], problem.axes[-1]
    for name, spec in (("x", problem.x), ("out", problem.out)):
        if spec.steps[-1] == problem.groups:  # As a constant, it goes into the instructions that load and store.
            view = getattr(layer, name)
            layer = layer._replace(**{name: view._replace(steps=(*view.steps[:-1], problem.groups))})
    runs = Runs(
        count=grid.integer(run_count(problem, shape)),
        across=divisor_of(ceil_div(width.output, shape.columns), grid),
        width=grid.integer(max(min(width.size, cells_reached(width) - width.before), 0)),
        strips=grid.integer(strip_count(problem, rows)),
        rows=grid.integer(rows),
        COLUMNS=shape.columns,
        CHANNELS=shape.channels,
        OPEN_ROWS=open_rows(problem),
        PLANES=problem.volume[0].window,
        HEIGHT=len(problem.axes) - 2,
    )
    return {"grid": grid, "layer": layer, "runs": runs}


def _loads(problem: ConvProblem, shape: Shape) -> int:
    """Of x, in a step."""
    depth, height, width = problem.volume
    return depth.window * height.stride * ((shape.columns - 1) * width.stride + width.window)


def _registers(problem: ConvProblem, shape: Shape) -> int:
    held = problem.taps + open_rows(problem) * shape.columns + _loads(problem, shape)
    return 24 + shape.channels * held + _loads(problem, shape) * ceil_div(shape.channels * problem.dtype.size, 4)


@triton.jit
def begin_strip(grid: Grid, layer: Layer, runs: Runs) -> tl.tuple:
    """Each thread's run and channels; then the strip, its first row and the one past its last."""
    VECTORS: tl.constexpr = layer.groups // runs.CHANNELS
    program = begin(grid)
    strip, thread = program % runs.strips, program // runs.strips * THREADS + tl.arange(0, THREADS)[:, None]
    channel = thread % VECTORS * runs.CHANNELS + tl.arange(0, runs.CHANNELS)[None, :]
    first = strip * runs.rows
    return thread // VECTORS, channel, strip, first, tl.minimum(first + runs.rows, layer.axes[runs.HEIGHT].output)


@triton.jit
def place_of(layer: Layer, runs: Runs, run: tl.tensor, channel: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The image, the plane, the first column, the channels, and whether there is such a run."""
    image, along = divided(run, runs.across)
    plane = image * 0
    if runs.HEIGHT == 1:
        image, plane = image // layer.axes[0].output, image % layer.axes[0].output
    return image, plane, along * runs.COLUMNS, channel, live & (run < runs.count)


@triton.jit
def input_rows(layer: Layer, runs: Runs, place: tl.tuple, step: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The cells of a step: for each plane of the window and each row of a stride, a tuple of those under the run."""
    STRIDE: tl.constexpr = layer.axes[runs.HEIGHT].stride
    ACROSS: tl.constexpr = layer.axes[runs.HEIGHT + 1].stride
    image, plane, column, channel, live = place
    left = column * ACROSS - layer.axes[runs.HEIGHT + 1].before
    corner = image * layer.x.outer_step + left * layer.x.steps[runs.HEIGHT + 1] + channel
    found: tl.tuple = ()
    for index in tl.static_range(runs.PLANES * STRIDE):
        row = step * STRIDE + index % STRIDE
        inside = live & (row < (end - 1) * STRIDE + layer.axes[runs.HEIGHT].window)
        row -= layer.axes[runs.HEIGHT].before
        offsets, inside = corner + row * layer.x.steps[runs.HEIGHT], inside & _within(row, layer.axes[runs.HEIGHT].size)
        if runs.HEIGHT == 1:
            depth = plane * layer.axes[0].stride - layer.axes[0].before + index // STRIDE * layer.axes[0].dilation
            offsets, inside = offsets + depth * layer.x.steps[0], inside & _within(depth, layer.axes[0].size)
        start, size = layer.x.start + offsets, tl.where(inside, runs.width, 0)
        cells: tl.tuple = ()
        for j in tl.static_range((runs.COLUMNS - 1) * ACROSS + layer.axes[runs.HEIGHT + 1].window):
            cells += (tl.load(start + j * layer.x.steps[runs.HEIGHT + 1], mask=_within(left + j, size), other=0.0),)
        found += (cells,)
    return found


@triton.jit
def output_row(layer: Layer, runs: Runs, place: tl.tuple, row: tl.tensor) -> tl.tuple:
    """The run's first cell as `views.offsets_at` takes it, and how many of its columns exist."""
    image, plane, column, channel, live = place
    position = (plane, row, column) if runs.HEIGHT == 1 else (row, column)
    return (image, position, channel), tl.where(live, layer.axes[runs.HEIGHT + 1].output - column, 0)


@triton.jit
def meets_the_image(layer: Layer, runs: Runs, step: tl.tensor) -> tl.tensor:
    row = step * layer.axes[runs.HEIGHT].stride - layer.axes[runs.HEIGHT].before
    return (row + layer.axes[runs.HEIGHT].stride > 0) & (row < layer.axes[runs.HEIGHT].size)


@triton.jit
def aged(rows: tl.tuple, newest: tl.tuple) -> tl.tuple:
    """The open rows one step later, without the oldest."""
    younger: tl.tuple = (newest,)
    for age in tl.static_range(len(rows) - 1):
        younger += (rows[age],)
    return younger


@triton.jit
def widened(rows: tl.tuple) -> tl.tuple:
    found: tl.tuple = ()
    for row in tl.static_range(len(rows)):
        cells: tl.tuple = ()
        for j in tl.static_range(len(rows[row])):
            cells += (rows[row][j].to(tl.float32),)
        found += (cells,)
    return found


@triton.jit
def _within(cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    """In one comparison, since a negative number is a large unsigned one."""
    UNSIGNED: tl.constexpr = tl.uint64 if cell.dtype == tl.int64 else tl.uint32
    return cell.to(UNSIGNED) < size.to(UNSIGNED)
