"""ckProfiler's convolutions and conv_tensor_rearrange, and the examples image_to_column and column_to_image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dnnkit.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import Axis
from dnnkit.profiler.primitives.conv import ConvShape, ConvWorkload
from dnnkit.profiler.primitives.im2col import Col2imWorkload, Im2colWorkload
from dnnkit.profiler.primitives.quantized import QuantizedConvWorkload
from dnnkit.profiler.workload import Layer
from dnnkit.replay import building
from dnnkit.replay.ck import output
from dnnkit.replay.job import FP8, INTEGER_GRADIENTS, Job, Overrides, Refusal
from dnnkit.replay.words import chosen, integer, switch

REARRANGE, FORWARD, DATA, WEIGHTS = (
    "conv_tensor_rearrange",
    *(f"grouped_conv_{name}" for name in ("fwd", "bwd_data", "bwd_weight")),
)
LAYOUTS = {
    REARRANGE: ("GNHWC", "NHWGC"),
    FORWARD: ("GNHWC", "NHWGC", "NGCHW"),
    DATA: ("GNHWC", "NHWGC"),
    WEIGHTS: ("GNCHW", "GNHWC", "NHWGC", "NGCHW"),
}
_DTYPES: dict[str, tuple[DType | str, ...]] = {  # or the reason why there is none
    REARRANGE: (FLOAT32, FLOAT16, BFLOAT16, INT8),
    FORWARD: (FLOAT32, FLOAT16, BFLOAT16, INT8, FP8, FP8, FP8, FP8),
    DATA: (FLOAT32, FLOAT16, BFLOAT16),
    WEIGHTS: (FLOAT32, FLOAT16, BFLOAT16, FP8, INTEGER_GRADIENTS, BFLOAT16),
}
_DIRECTIONS = {FORWARD: "forward", DATA: "data", WEIGHTS: "weights"}
_FILLS = {"0": None, "1": (-5, 4), "2": None}
_USUAL = ("dtype", "layout", "verify", "init", "log", "time")
_INDEXED = (*_USUAL[:2], "index", *_USUAL[2:])
_LISTS = {"filter": 1, "input": 1, "stride": 1, "dilation": 1, "left pad": 0, "right pad": 0}  # with their least values
_EXAMPLE = "1 1 0 2 1 32 1 1 4 4 64 64 1 1 1 1 0 0 0 0"


class _Sizes(NamedTuple):
    groups: int
    batch: int
    outputs: int  # of a group
    channels: int  # likewise
    axes: tuple[Axis, ...]

    def fields(self, overrides: Overrides) -> dict[str, Any]:
        shape = overrides.batched((self.batch, self.groups * self.channels, *(axis.size for axis in self.axes)))
        return building.geometry(self.axes) | {"input": shape, "groups": self.groups, "device": overrides.device}

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(axis.window for axis in self.axes)


def parse(operation: str, words: Sequence[str], text: str, overrides: Overrides) -> Job:
    names: tuple[str, ...] = (*_USUAL, "op") if operation == REARRANGE else _USUAL
    if operation == FORWARD and (len(words) - len(_USUAL) - 5) % len(_LISTS):  # Older lines have no index.
        names = _INDEXED
    given, sizes = _arguments(operation, words, names, ("splitk",) * (operation == WEIGHTS))
    dtype = _numbered("dtype", given["dtype"], _DTYPES[operation])
    layout = _numbered("layout", given["layout"], LAYOUTS[operation])
    fill, splits = chosen("init", given["init"], _FILLS), given.pop("splitk", None)
    switches = {name: switch(name, word) for name, word in given.items() if name not in ("dtype", "layout", "init")}
    options, note = output.options(timed=switches["time"]), None
    if isinstance(dtype, str):
        return Job((Refusal(operation, building.primitive_of(_DIRECTIONS[operation]), dtype, text),), output.refused)
    if operation == REARRANGE:
        layer = _rearrangement(operation, sizes, dtype, layout, fill, overrides, inverse=switches["op"])
        return Job((layer,), output.SearchLines(_rearranged_bytes(layer)), options, prints_arrays=switches["log"])

    calls = sizes.groups if layout.startswith("G") else 1
    if calls > 1:
        note = f"in {layout} each group is an array of its own, so this is one of {calls} calls"
    wide = [("out", "float32")] * (operation == WEIGHTS and given["dtype"] == "2")
    layer = _convolution(operation, sizes._replace(groups=sizes.groups // calls), dtype, layout, fill, wide, overrides)
    moved = sum(spec.nbytes for spec in layer.arrangement.specs(layer.workload.specs).values())
    split_k = None if splits is None else max(integer("splitk", splits, -(2**31)), 1)
    native = output.SearchLines(moved, layer.workload.problem.operations, calls, split_k)
    return Job((replace(layer, repeats=calls),), native, options, note=note, prints_arrays=switches["log"])


def parse_example(program: str, words: Sequence[str], overrides: Overrides) -> Job:
    if len(words) in (0, 3):
        words = [*words, *_EXAMPLE.split()[len(words) :]]
    given, sizes = _arguments(program, words, ("verify", "init", "time"), ())
    switch("verify", given["verify"])
    fill, inverse = chosen("init", given["init"], _FILLS), program == "column_to_image"
    layer = _rearrangement(program, sizes, FLOAT32, "GNHWC", fill, overrides, inverse=inverse)
    options = (("no_time", not switch("time", given["time"])),)
    return Job((layer,), output.ExampleLines(_rearranged_bytes(layer)), options)


def _numbered(name: str, word: str, choices: Sequence[Any]) -> Any:
    return choices[integer(name, word, 0, len(choices) - 1)]


def _arguments(
    operation: str, words: Sequence[str], before: Sequence[str], after: Sequence[str]
) -> tuple[dict[str, str], _Sizes]:
    """Those before and after the sizes by name, and the sizes."""
    middle = words[len(before) : len(words) - len(after)]
    rank, extra = divmod(len(middle) - 5, len(_LISTS))
    if extra or not 1 <= rank <= 3 or middle[0] != str(rank):
        lists = ", then ".join([", ".join(f"{name}s" for name in _LISTS), *after])
        raise InvalidArgument(
            f"{operation} takes {' '.join(before)} ndim G N K C, then ndim each of {lists};"
            f" got {len(words)} arguments" + (f" with ndim {middle[0]}" if middle else "")
        )
    groups, batch, outputs, channels = (integer(name, word, 1) for name, word in zip("GNKC", middle[1:]))
    windows, sizes, *others = (
        [integer(f"each {name}", word, least) for word in middle[5 + place * rank :][:rank]]
        for place, (name, least) in enumerate(_LISTS.items())
    )
    given = dict(zip(before, words)) | dict(zip(after, words[-1:]))
    return given, _Sizes(groups, batch, outputs, channels, tuple(map(Axis, sizes, windows, *others)))


def _convolution(
    operation: str,
    sizes: _Sizes,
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


def _rearrangement(
    name: str,
    sizes: _Sizes,
    dtype: DType,
    layout: str,
    fill: tuple[int, int] | None,
    overrides: Overrides,
    *,
    inverse: bool,
) -> Layer:
    image = "group_first" if layout == "GNHWC" and sizes.groups > 1 else "channels_last"
    kind = Col2imWorkload if inverse else Im2colWorkload
    workload = kind(**sizes.fields(overrides), window=sizes.window, dtype=dtype, layout=image)
    return building.arranged(name, workload, [("columns" if inverse else "out", "bac")] * (layout == "NHWGC"), fill)


def _rearranged_bytes(layer: Layer) -> int:
    workload: Any = layer.workload
    return int(2 * math.prod(workload.patches.columns_shape) * workload.dtype.size)
