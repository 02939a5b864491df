"""ckProfiler's conv_tensor_rearrange, and the examples image_to_column and column_to_image, which do the same."""

import math
from collections.abc import Sequence
from typing import Any

from dnnkit.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, DType
from dnnkit.profiler.primitives.im2col import Col2imWorkload, Im2colWorkload
from dnnkit.profiler.workload import Layer
from dnnkit.replay import building
from dnnkit.replay.ck import arguments, output
from dnnkit.replay.ck.arguments import FILLS, USUAL, Sizes, numbered
from dnnkit.replay.job import Job, Overrides
from dnnkit.replay.words import chosen

OPERATION = "conv_tensor_rearrange"
_EXAMPLE = "1 1 0 2 1 32 1 1 4 4 64 64 1 1 1 1 0 0 0 0"


def parse(operation: str, words: Sequence[str], text: str, overrides: Overrides) -> Job:
    given, sizes = arguments.split(operation, words, (*USUAL, "op"))
    dtype = numbered("dtype", given["dtype"], (FLOAT32, FLOAT16, BFLOAT16, INT8))
    layout = numbered("layout", given["layout"], ("GNHWC", "NHWGC"))
    fill, switches = chosen("init", given["init"], FILLS), arguments.switches_in(given)
    layer = _layer(operation, sizes, dtype, layout, fill, overrides, inverse=switches["op"])
    options = output.options(timed=switches["time"])
    return Job((layer,), output.SearchLines(_bytes_moved(layer)), options, prints_arrays=switches["log"])


def parse_example(program: str, words: Sequence[str], overrides: Overrides) -> Job:
    if len(words) in (0, 3):
        words = [*words, *_EXAMPLE.split()[len(words) :]]
    given, sizes = arguments.split(program, words, ("verify", "init", "time"))
    fill, switches = chosen("init", given["init"], FILLS), arguments.switches_in(given)
    layer = _layer(program, sizes, FLOAT32, "GNHWC", fill, overrides, inverse=program == "column_to_image")
    return Job((layer,), output.ExampleLines(_bytes_moved(layer)), (("no_time", not switches["time"]),))


def _layer(
    name: str,
    sizes: Sizes,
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


def _bytes_moved(layer: Layer) -> int:
    workload: Any = layer.workload
    return int(2 * math.prod(workload.patches.columns_shape) * workload.dtype.size)
