"""ckProfiler's convolutions, in each direction."""

from collections.abc import Sequence
from dataclasses import replace

from dnnkit.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from dnnkit.profiler.primitives.conv import ConvShape, ConvWorkload
from dnnkit.profiler.primitives.quantized import QuantizedConvWorkload
from dnnkit.profiler.workload import Layer
from dnnkit.replay import building
from dnnkit.replay.ck import arguments, output
from dnnkit.replay.ck.arguments import FILLS, LISTS, USUAL, Sizes, numbered
from dnnkit.replay.job import FP8, INTEGER_GRADIENTS, Job, Overrides, Refusal
from dnnkit.replay.words import chosen, integer

FORWARD, DATA, WEIGHTS = "grouped_conv_fwd", "grouped_conv_bwd_data", "grouped_conv_bwd_weight"
LAYOUTS = {
    FORWARD: ("GNHWC", "NHWGC", "NGCHW"),
    DATA: ("GNHWC", "NHWGC"),
    WEIGHTS: ("GNCHW", "GNHWC", "NHWGC", "NGCHW"),
}
_DTYPES: dict[str, tuple[DType | str, ...]] = {  # or the reason why there is none
    FORWARD: (FLOAT32, FLOAT16, BFLOAT16, INT8, FP8, FP8, FP8, FP8),
    DATA: (FLOAT32, FLOAT16, BFLOAT16),
    WEIGHTS: (FLOAT32, FLOAT16, BFLOAT16, FP8, INTEGER_GRADIENTS, BFLOAT16),
}
_DIRECTIONS = {FORWARD: "forward", DATA: "data", WEIGHTS: "weights"}
_INDEXED = (*USUAL[:2], "index", *USUAL[2:])


def parse(operation: str, words: Sequence[str], text: str, overrides: Overrides) -> Job:
    has_index = operation == FORWARD and (len(words) - len(USUAL) - 5) % len(LISTS)  # Older lines have none.
    given, sizes = arguments.split(
        operation, words, _INDEXED if has_index else USUAL, ("splitk",) * (operation == WEIGHTS)
    )
    dtype = numbered("dtype", given["dtype"], _DTYPES[operation])
    layout = numbered("layout", given["layout"], LAYOUTS[operation])
    fill, switches = chosen("init", given["init"], FILLS), arguments.switches_in(given)
    if isinstance(dtype, str):
        return Job((Refusal(operation, building.primitive_of(_DIRECTIONS[operation]), dtype, text),), output.refused)

    calls = sizes.groups if layout.startswith("G") else 1
    note = f"in {layout} each group is an array of its own, so this is one of {calls} calls" if calls > 1 else None
    wide = [("out", "float32")] * (operation == WEIGHTS and given["dtype"] == "2")
    layer = _convolution(operation, sizes._replace(groups=sizes.groups // calls), dtype, layout, fill, wide, overrides)
    moved = sum(spec.nbytes for spec in layer.arrangement.specs(layer.workload.specs).values())
    split_k = max(integer("splitk", given["splitk"], -(2**31)), 1) if operation == WEIGHTS else None
    native = output.SearchLines(moved, layer.workload.problem.operations, calls, split_k)
    options = output.options(timed=switches["time"])
    return Job((replace(layer, repeats=calls),), native, options, note=note, prints_arrays=switches["log"])


def _convolution(
    operation: str,
    sizes: Sizes,
    dtype: DType,
    layout: str,
    fill: tuple[int, int] | None,
    changes: building.Changes,
    overrides: Overrides,
) -> Layer:
    image = "contiguous" if layout.endswith("CHW") else "channels_last"
    layouts = {"x": image, "w": "contiguous" if layout == "GNCHW" else "channels_last", "y": image}
    fields = sizes.fields(overrides)
    fields["weight"] = sizes.groups * sizes.outputs, sizes.channels, *sizes.window
    forward: ConvShape
    if dtype == INT8:  # Its scales follow from its own codes.
        forward, fill = QuantizedConvWorkload(**fields, pack=False, x_dtype=INT8, x_codes=fill, w_codes=fill), None
    else:
        forward = ConvWorkload(**fields, pack=False, dtype=dtype)
    if fill and dtype == FLOAT16 and operation == WEIGHTS:  # With a mean, long sums would overflow.
        fill = -fill[1], fill[1]
    layer = building.convolution(operation, forward, _DIRECTIONS[operation], layouts, changes, fill)
    return replace(layer, name=operation)
