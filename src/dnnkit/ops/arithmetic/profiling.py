"""The subcommands for arithmetic on two arrays."""

from typing import Any

from dnnkit.core import checks
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch import data
from dnnkit.dispatch.recipe import Flag, Recipe
from dnnkit.ops.any_type import X_DTYPE, typed_by_flag
from dnnkit.ops.arithmetic.api import ARITHMETIC
from dnnkit.ops.arithmetic.problem import OPERATIONS
from dnnkit.ops.arithmetic.quantized import QUANTIZED_ADD

_OPERATION = Flag("operation", "name", "add", f"{', '.join(OPERATIONS)}.")
_OTHER = Flag("other", "per_axis", None, "The shape of b, if not that of a.")
_ACTIVATION = Flag("activation", "activation", "identity", "With any parameters after colons: leaky_relu:0.2.")
_CODE_TYPES = tuple(Flag(f"{name}_dtype", "name", "uint8", "uint8 or int8.") for name in "aby")

# They have no effect on the time. With these, few sums of random codes saturate.
_SCALING = {"a_scale": 0.02, "b_scale": 0.03, "y_scale": 0.047, "a_zero_point": 9, "b_zero_point": 5, "y_zero_point": 3}


def _other(a: ArraySpec, sizes: int | tuple[int, ...] | None) -> ArraySpec:
    if sizes is None:
        return a
    shape = checks.shape("--other", sizes if isinstance(sizes, tuple) else (sizes,), 2**63)
    if len(shape) == len(a.shape):
        return ArraySpec.dense(shape, a.order, a.dtype, a.device)
    return data.laid_out(shape, "contiguous", a.dtype, a.device)


def _arithmetic(x: ArraySpec, flags: dict[str, Any]) -> dict[str, Any]:
    a = typed_by_flag(x, "--x-dtype", flags["x_dtype"])
    return {"a": a, "b": _other(a, flags["other"]), **flags}


def _quantized_add(x: ArraySpec, flags: dict[str, Any]) -> dict[str, Any]:
    a = typed_by_flag(x, "--a-dtype", flags["a_dtype"])
    b = typed_by_flag(_other(x, flags["other"]), "--b-dtype", flags["b_dtype"])
    return {"a": a, "b": b, **flags, **_SCALING}


RECIPES = (
    Recipe(ARITHMETIC, "One operation on two arrays.", (_OPERATION, _OTHER, _ACTIVATION, X_DTYPE), _arithmetic),
    Recipe(QUANTIZED_ADD, "One addition of codes.", (_OTHER, _ACTIVATION, *_CODE_TYPES), _quantized_add, ("float32",)),
)
