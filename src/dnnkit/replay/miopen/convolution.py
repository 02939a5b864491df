"""MIOpenDriver conv."""

from typing import Any

from dnnkit.core.dtypes import INT8, INT32
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.primitives.conv import ConvShape, ConvWorkload
from dnnkit.profiler.primitives.conv_transpose import TransposedWorkload
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload, QuantizedConvWorkload
from dnnkit.profiler.workload import Layer
from dnnkit.replay import building
from dnnkit.replay.job import BLOCKED, FP8, INTEGER_GRADIENTS, Job, Refusal
from dnnkit.replay.miopen.command import SHAPE, Command, Flags, layout
from dnnkit.replay.miopen.windows import axes_of, padded

OTHER_SUFFIXES = ("int8", "fp8", "bfp8")

_FLAGS = (
    f"{SHAPE}, k out_channels 32, g group_count 1, _ spatial_dim 2, ! in_d 32, m mode conv, z pad_mode default,"
    " b bias 0, I in_layout, f fil_layout, O out_layout, @ fil_d 3, y fil_h 3, x fil_w 3,"
    " # conv_stride_d 1, u conv_stride_h 1, v conv_stride_w 1, $ pad_d 0, p pad_h 0, q pad_w 0,"
    " ^ dilation_d 1, l dilation_h 1, j dilation_w 1, % trans_output_pad_d 0, Y trans_output_pad_h 0,"
    " X trans_output_pad_w 0, S solution, s search, P printconv, o dump_output, r pad_val, Z tensor_vect 0,"
    " L vector_length 1, G gpualloc, C verification_cache, d in_data, e weights, a in_bias, D dout_data,"
    " U in_cast_type, R wei_cast_type, T out_cast_type, M math_type"
)
_LAYOUTS = {"x": "in_layout", "w": "fil_layout", "y": "out_layout"}
_LABELS = {"forward": "Forward", "data": "Backward Data", "weights": "Backward Weights", "bias": "Backward Bias"}


def parse(command: Command) -> list[Job]:
    flags = command.flags(_FLAGS)
    transposed = flags.chosen("mode", {"conv": False, "trans": True})
    directions = flags.directions("forward", "data", "weights")
    directions += ["bias"] * ("weights" in directions and flags.switch("bias"))
    fields = _fields(flags, transposed=transposed)

    def part(direction: str) -> Layer | Refusal:
        if reason := _why_not(flags, inference=direction == "forward" and not transposed):
            primitive = building.primitive_of(direction, transposed=transposed)
            return Refusal(building.named("conv", direction), primitive, reason, command.text)
        layouts = {
            array: layout(f"--{name}", flags[name], len(fields["input"])) if flags[name] else "contiguous"
            for array, name in _LAYOUTS.items()
        }
        return building.convolution("conv", _forward(flags, fields, transposed=transposed), direction, layouts)

    return [flags.job(part(direction), f"{_LABELS[direction]} Conv.") for direction in directions]


def _why_not(flags: Flags, *, inference: bool) -> str | None:
    if "fp8" in flags.command.suffix or any("8" in flags[f"{name}_cast_type"] for name in ("in", "wei", "out")):
        return FP8
    in_vectors = flags.integer("tensor_vect") or flags.integer("vector_length") > 1
    if in_vectors or any(flags[name].endswith("c") and flags[name][:-1].isupper() for name in _LAYOUTS.values()):
        return BLOCKED
    return INTEGER_GRADIENTS if flags.command.suffix == "int8" and not inference else None


def _fields(flags: Flags, *, transposed: bool) -> dict[str, Any]:
    letters = "dhw"[-flags.integer("spatial_dim", 2, 3) :]
    shape, groups, outputs = flags.shape(letters), flags.integer("group_count", 1), flags.integer("out_channels", 1)
    if transposed and flags.command.logged:
        outputs *= groups
    if shape[1] % groups or outputs % groups:
        raise InvalidArgument(f"--group_count {groups} must divide the {shape[1]} inputs and the {outputs} outputs")
    axes = axes_of(flags, shape[2:], "fil", "conv_stride", "dilation")
    fields = {"input": shape, "groups": groups, "pack": False, "device": flags.command.overrides.device}
    if transposed:
        fields["output_padding"] = tuple(flags.integer(f"trans_output_pad_{letter}") for letter in letters)
    else:
        axes = padded(axes, flags)
    channels = (shape[1], outputs // groups) if transposed else (outputs, shape[1] // groups)
    return fields | building.geometry(axes) | {"weight": (*channels, *(axis.window for axis in axes))}


def _forward(flags: Flags, fields: dict[str, Any], *, transposed: bool) -> ConvShape:
    if flags.command.suffix != "int8":
        kind = TransposedWorkload if transposed else ConvWorkload
        return kind(**fields, dtype=flags.command.dtype, bias=flags.switch("bias"))
    sums = IntegerConvWorkload(**fields, x_dtype=INT8)
    return QuantizedConvWorkload.like(sums, y_dtype=INT32, bias=INT32) if flags.switch("bias") else sums
