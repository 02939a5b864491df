"""The subcommand for resampling."""

from typing import Any

from dnnkit.core import checks
from dnnkit.core.dtypes import as_dtype
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch import data
from dnnkit.dispatch.recipe import REQUIRED, Flag, Recipe
from dnnkit.ops.any_type import X_DTYPE, typed_by_flag
from dnnkit.ops.resample.api import RESAMPLE
from dnnkit.ops.resample.problem import INDEX_TYPES

_FLAGS = (
    Flag("axis", "integer", REQUIRED, "The one to resample."),
    Flag("outputs", "integer", REQUIRED, "The result's size along it."),
    Flag("taps", "integer", None, "The weighted terms of each output. Without this, elements are only taken."),
    Flag("index_dtype", "name", "int64", "int64 or int32."),
    X_DTYPE,
)


def _arguments(x: ArraySpec, flags: dict[str, Any]) -> dict[str, Any]:
    sizes = [name for name in ("outputs", "taps") if flags[name] is not None]
    shape = tuple(checks.integer(f"--{name}", flags[name], 0) for name in sizes)
    index_dtype = as_dtype("--index-dtype", flags["index_dtype"], INDEX_TYPES)
    return {
        "x": typed_by_flag(x, "--x-dtype", flags["x_dtype"]),
        "indices": data.laid_out(shape, "contiguous", index_dtype, x.device),
        "weights": data.laid_out(shape, "contiguous", x.dtype.accumulator, x.device) if "taps" in sizes else None,
        "axis": flags["axis"],
    }


RECIPES = (Recipe(RESAMPLE, "One resampling along an axis, with the indices of a resize.", _FLAGS, _arguments),)
