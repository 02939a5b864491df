"""A convolution as its GPU kernels see it."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

import triton
import triton.language as tl

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.epilogue import kernel_epilogue
from dnnkit.backends.gpu.grid import grid_for
from dnnkit.backends.gpu.steps import in_slots
from dnnkit.backends.gpu.views import offsets_at, reaches, view_of
from dnnkit.backends.gpu.window import flipped, kernel_axes
from dnnkit.core.geometry import Axis
from dnnkit.core.loops import Loop, merged
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.conv.problem import ConvProblem

X, W, BIAS, RESIDUAL, OUT = range(5)  # the slots of a call's addresses
IMAGES = "x", "residual", "out"

Problem = TypeVar("Problem", bound=ConvProblem)


@dataclass(frozen=True, kw_only=True)
class Phase(ConvProblem):
    """A convolution that reads its weights backwards: the window is flipped, and a group's inputs and outputs swap.

    So a gradient of the data can use the forward pass's `w` where it lies.
    """

    @property
    def out_channels(self) -> int:
        return self.w.shape[1] * self.groups

    @property
    def group_inputs(self) -> int:
        return self.w.shape[0] // self.groups


class Layer(NamedTuple):
    """Channels, window and epilogue are compiled in. The batch and the image's size arrive at run time."""

    x: Any
    w: Any
    residual: Any
    out: Any
    epilogue: Any
    axes: Any
    batch: Any
    pixels: Any
    groups: Any
    group_inputs: Any
    group_outputs: Any
    taps: Any
    backwards: Any  # whether it is a Phase


def read_forwards(problem: ConvProblem) -> ConvProblem:
    """A Phase as an ordinary problem, for a caller who then replaces its weights."""
    return ConvProblem(**{field.name: getattr(problem, field.name) for field in fields(ConvProblem)})


def arrays_of(problem: ConvProblem) -> tuple[Any, ...]:
    """An Array or None for each slot."""
    return in_slots(_specs(problem))


def layer_arguments(problem: ConvProblem, card: Card, *, by_group: bool = False, reach: int = 0) -> dict[str, Any]:
    """The arguments `grid` and `layer`.

    `by_group` says that a program takes the channels of a single group. `reach` bounds its offsets into other arrays.
    """
    grid = grid_for(card, [reach, *reaches(*_specs(problem)), *coordinates(problem)])
    inputs, outputs = (problem.group_inputs, problem.group_outputs) if by_group else (0, 0)
    w, backwards = view_of(W, problem.w, grid), isinstance(problem, Phase)
    layer = Layer(
        x=view_of(X, problem.x, grid, inputs),
        w=w._replace(channels_inner=False) if backwards else w,
        residual=problem.residual and view_of(RESIDUAL, problem.residual, grid, outputs),
        out=view_of(OUT, problem.out, grid, outputs),
        epilogue=kernel_epilogue(problem.epilogue, problem.dtype, BIAS, problem.bias, grid),
        axes=kernel_axes(problem.axes, problem.padding_mode, grid),
        batch=grid.integer(problem.batch),
        pixels=grid.integer(problem.pixels),
        groups=problem.groups,
        group_inputs=problem.group_inputs,
        group_outputs=problem.group_outputs,
        taps=problem.taps,
        backwards=backwards,
    )
    return {"grid": grid, "layer": layer}


def coordinates(problem: ConvProblem) -> list[int]:
    """For each axis, a bound on the cells that a kernel names. Tiles overhang the output by up to 256 positions."""
    return [a.size + abs(a.before) + abs(a.after) + a.dilation + 256 * a.stride for a in problem.axes]


def cells_reached(axis: Axis) -> int:
    """From the first tap of the first output to the last tap of the last, padding included."""
    return (axis.output - 1) * axis.stride + axis.extent


def _specs(problem: ConvProblem) -> tuple[ArraySpec | None, ...]:
    return problem.x, problem.w, problem.bias, problem.residual, problem.out


def flattened(problem: Problem, *, keeps_batch: bool = False) -> Problem:
    """A pointwise problem as one row of all its pixels, or a row for each image, where every array allows that.

    Others are unchanged.
    """
    if not problem.is_pointwise:
        return problem
    rows = {name: _as_rows(spec, keeps_batch) for name in IMAGES if (spec := getattr(problem, name))}
    if None in rows.values():
        return problem
    w = replace(problem.w, shape=problem.w.shape[:3], strides=problem.w.strides[:3])
    length = math.prod(problem.x.shape[2:]) if keeps_batch else problem.pixels
    return replace(problem, w=w, axes=(Axis(length),), **rows)  # type: ignore[arg-type]


def _as_rows(spec: ArraySpec, keeps_batch: bool) -> ArraySpec | None:
    joined = [d for d in range(len(spec.shape)) if d > 1 or (d == 0 and not keeps_batch)]
    loops = merged(Loop(spec.shape[d], (spec.strides[d],)) for d in joined)
    if len(loops) > 1:
        return None
    rows, row_stride = (spec.shape[0], spec.strides[0]) if keeps_batch else (1, 0)
    length, stride = math.prod(spec.shape[d] for d in joined), loops[0].strides[0] if loops else 0
    return replace(spec, shape=(rows, spec.shape[1], length), strides=(row_stride, spec.strides[1], stride))


@triton.jit
def weight_offsets(layer: Layer, group: tl.tensor, output: tl.tensor, tap: tl.tuple, depth: tl.tensor) -> tl.tensor:
    """`output` and `depth` count channels within the group."""
    if layer.backwards:
        offsets = offsets_at(layer.w, group * layer.group_inputs + depth, flipped(tap, layer.axes), output)
    else:
        offsets = offsets_at(layer.w, group * layer.group_outputs + output, tap, depth)
    return offsets
