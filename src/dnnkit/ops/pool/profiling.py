"""The subcommands for pooling."""

import functools
from typing import Any

from dnnkit.core.dtypes import as_dtype
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.recipe import BLEND, REQUIRED, Flag, Recipe
from dnnkit.ops.pool import adaptive_api, api
from dnnkit.ops.pool.problem import INDEX_TYPES, MAX_TYPES, PoolProblem

_SLIDING = (
    Flag("window", "per_axis", REQUIRED, "One size for all axes, or one for each."),
    Flag("stride", "per_axis", None, "As the window, which is the default."),
    Flag("padding", "padding", "0", "As the window, with N or BEFORE:AFTER; same; valid."),
    Flag("dilation", "per_axis", "1", "As the window."),
    Flag("ceil_mode", "switch", False, "Let a last window hang over the end."),
    BLEND,
)
_ADAPTIVE = Flag("output_size", "per_axis", "1", "One size for all axes, or one for each."), BLEND
_AVERAGE = (*_SLIDING, Flag("count_padding", "switch", True, "Count the padding, as zeros."))
_INDEX_DTYPE = Flag("index_dtype", "name", "int64", "int64 or int32.")
_MAXIMUM = (
    Flag("propagate_nan", "switch", True, "Let NaN win, or count it as -inf."),
    Flag("return_indices", "switch", False, "Write the indices too."),
    _INDEX_DTYPE,
)


def _backward(x: ArraySpec, flags: dict[str, Any]) -> dict[str, Any]:
    dy = PoolProblem.parse(mode="avg", x=x, **flags | {"blend": None}).pooled
    flags.pop("output_size", None)
    if "index_dtype" in flags:
        dtype = as_dtype("--index-dtype", flags.pop("index_dtype"), INDEX_TYPES)
        flags["indices"] = ArraySpec.dense(dy.shape, x.order, dtype, x.device)
    return {"dy": dy, "x_shape": x.shape, "out": x, **flags}


_recipe = functools.partial(Recipe, input_help="The image's: N,C and 1 to 3 spatial sizes.")
_maximum = functools.partial(_recipe, dtypes=tuple(dtype.name for dtype in MAX_TYPES))
_gradient = functools.partial(_recipe, arguments=_backward)

RECIPES = (
    _maximum(api.MAX_POOL, "One max pooling.", (*_SLIDING, *_MAXIMUM)),
    _gradient(api.MAX_POOL_BACKWARD, "One gradient of a max pooling.", (*_SLIDING, _INDEX_DTYPE)),
    _recipe(api.AVG_POOL, "One average pooling.", _AVERAGE),
    _gradient(api.AVG_POOL_BACKWARD, "One gradient of an average pooling.", _AVERAGE),
    _maximum(adaptive_api.ADAPTIVE_MAX_POOL, "One adaptive or global max pooling.", (*_ADAPTIVE, *_MAXIMUM)),
    _gradient(adaptive_api.ADAPTIVE_MAX_POOL_BACKWARD, "One gradient of that.", (*_ADAPTIVE, _INDEX_DTYPE)),
    _recipe(adaptive_api.ADAPTIVE_AVG_POOL, "One adaptive or global average pooling.", _ADAPTIVE),
    _gradient(adaptive_api.ADAPTIVE_AVG_POOL_BACKWARD, "One gradient of that.", _ADAPTIVE),
)
